"""A DIMSE request as a handler receives it, and the statuses of its responses.

The status codes are those of PS3.4 B.2.3 and C.4, and PS3.7 annex C.
"""

import logging
from dataclasses import dataclass
from enum import IntEnum
from io import BytesIO

from pydicom import Dataset
from pynetdicom.presentation import PresentationContext
from pynetdicom.status import code_to_category

from dicomnode.network.admission import AssociationRequest
from dicomnode.network.association import BlockingAssociation, DimseMessage
from dicomnode.settings.sections import Peer
from dicomnode.util.errors import describe_disk_error
from dicomnode.util.logs import format_error_location
from retrieval.errors import ReportableError

logger = logging.getLogger(__name__)


class StatusCode(IntEnum):
    SUCCESS = 0x0000
    NO_SUCH_INSTANCE = 0x0112
    INVALID_ARGUMENT = 0x0115
    NO_SUCH_ACTION = 0x0123
    NOT_AUTHORISED = 0x0124
    UNRECOGNISED_OPERATION = 0x0211
    OUT_OF_RESOURCES = 0xA700
    ALL_SUBOPERATIONS_FAILED = 0xA702
    UNKNOWN_DESTINATION = 0xA801
    SOME_SUBOPERATIONS_FAILED = 0xB000
    ELEMENTS_DISCARDED = 0xB006
    CANNOT_PROCESS = 0xC000
    INTERNAL_ERROR = 0xC001
    CANCELLED = 0xFE00
    PENDING = 0xFF00
    PENDING_KEYS_IGNORED = 0xFF01


@dataclass(frozen=True)
class DimseStatus:
    code: int
    error_message: str = ""

    def __str__(self) -> str:
        return f"status {self.code:04X}" + (f", {self.error_comment}" if self.error_comment else "")

    @property
    def is_failure(self) -> bool:
        return code_to_category(self.code) not in ("Success", "Pending", "Warning")

    @property
    def error_comment(self) -> str | None:
        """`error_message` as an Error Comment: one value of at most 64 ASCII characters."""
        text = self.error_message[:64]
        return "".join(c if " " <= c <= "~" and c != "\\" else "?" for c in text) or None

    def to_dataset(self) -> Dataset:
        """Return the form that a pynetdicom event handler returns."""
        status = Dataset()
        status.Status = int(self.code)
        if self.error_comment:
            status.ErrorComment = self.error_comment
        return status


class DimseError(ReportableError):
    """A request fails with the status `code`."""

    def __init__(self, code: StatusCode, error_message: str) -> None:
        super().__init__(error_message)
        self.code = code


def report_failure(error: Exception, caller: str) -> DimseStatus:
    """Log `error`, and return the status for the AE title `caller`."""
    if isinstance(error, ReportableError):
        logger.warning("A request from %s failed: %s", caller, error)
        code = error.code if isinstance(error, DimseError) else StatusCode.CANNOT_PROCESS
        return DimseStatus(code, str(error))
    if isinstance(error, OSError):
        logger.error("A request from %s failed: %s", caller, describe_disk_error(error))
        return DimseStatus(StatusCode.OUT_OF_RESOURCES, describe_disk_error(error))
    logger.error("A request from %s raised %s", caller, format_error_location(error))
    return DimseStatus(StatusCode.INTERNAL_ERROR, "internal error: see the node's log")


@dataclass(frozen=True)
class DimseRequest:
    caller: AssociationRequest
    association: BlockingAssociation
    context: PresentationContext
    message: DimseMessage
    peer: Peer

    @property
    def calling_ae_title(self) -> str:
        return self.caller.calling_ae_title

    @property
    def sop_class(self) -> str:
        return self.context.abstract_syntax or ""

    @property
    def is_implicit(self) -> bool:
        return self.context.transfer_syntax[0].is_implicit_VR

    @property
    def identifier(self) -> BytesIO:
        """The encoded keys of a query or a retrieve."""
        return BytesIO(self.message.Identifier.getvalue() if self.message.Identifier else b"")

    def is_cancelled(self) -> bool:
        """Return whether the caller has sent a C-CANCEL, or has disconnected."""
        return self.association.is_cancelled(self.message.MessageID)

    def send_response(self, status: DimseStatus, /, *datasets: bytes, **fields: object) -> None:
        """Send a response, or one with each dataset. `fields` go into its command, by keyword."""
        response = type(self.message)()
        response.MessageIDBeingRespondedTo = self.message.MessageID or 0
        response.AffectedSOPClassUID = self.context.abstract_syntax
        for keyword in ("AffectedSOPInstanceUID", "RequestedSOPInstanceUID"):
            if instance := getattr(self.message, keyword, None):
                response.AffectedSOPInstanceUID = instance
        response.Status = int(status.code)
        response.ErrorComment = status.error_comment
        for keyword, value in fields.items():
            setattr(response, keyword, value)
        self.association.send_message(self.context.context_id or 0, response, *datasets)
