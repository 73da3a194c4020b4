"""Sends and receives C-STORE requests without parsing their datasets."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import product

from pynetdicom import evt
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.presentation import PresentationContext, build_context

from dicomnode.dicom.header import split_transfer_syntax
from dicomnode.dicom.transfer_syntaxes import ENCAPSULATED_SYNTAXES, LOSSLESS_SYNTAXES
from dicomnode.network import negotiation
from dicomnode.network.association import BlockingAssociation, DimseMessage
from dicomnode.network.codec import FlatElement, encode_group
from dicomnode.network.dimse import DimseError, DimseStatus, StatusCode, report_failure
from dicomnode.network.negotiation import STORAGE_SYNTAXES, UNCOMPRESSED_SYNTAXES
from dicomnode.search.outgoing import OutgoingInstance
from retrieval.errors import InputError

MAX_CONTEXTS = 128

type StorageEncoding = tuple[str, str]  # a SOP Class UID and a Transfer Syntax UID

type Transcoder = Callable[[bytes, str], bytes]
"""Converts a DICOM file to another transfer syntax."""


def receive_suboperation(
    on_instance: Callable[[bytes], object], sender: str, event: evt.Event
) -> object:
    """Handle the EVT_C_STORE of a C-GET: pass its instance to `on_instance` as a DICOM file."""
    try:
        on_instance(extract_file(event.request, event.context.transfer_syntax, sender))
    except Exception as error:
        return report_failure(error, sender).to_dataset()
    return int(StatusCode.SUCCESS)


def extract_file(request: DimseMessage, syntax: str, sender: str) -> bytes:
    """Move the dataset out of the C-STORE `request` into a DICOM file, or raise DimseError."""
    if request.DataSet is None:
        message = "the object is larger than dicom.max_object_mb"
        raise DimseError(StatusCode.OUT_OF_RESOURCES, message)
    meta: list[FlatElement] = [
        (0x00020001, "OB", b"\0\1"),
        (0x00020002, "UI", request.AffectedSOPClassUID or ""),
        (0x00020003, "UI", request.AffectedSOPInstanceUID or ""),
        (0x00020010, "UI", syntax),
        (0x00020012, "UI", negotiation.IMPLEMENTATION_UID),
        (0x00020013, "SH", negotiation.IMPLEMENTATION_NAME),
        (0x00020016, "AE", sender),
    ]
    header = bytes(128) + b"DICM" + encode_group(2, meta, implicit=False)
    content: bytes = header + request.DataSet.getvalue()
    request.DataSet = None  # so that a large object is held once, not twice
    return content


def build_send_contexts(instances: Iterable[OutgoingInstance]) -> list[PresentationContext]:
    """Propose each SOP class uncompressed and, up to MAX_CONTEXTS, as `instances` are stored."""
    encodings = sorted({(item.sop_class_uid, item.transfer_syntax_uid) for item in instances})
    classes = [sop_class for sop_class in dict(encodings) if len(sop_class) <= 64]
    uncompressed = [build_context(sop_class, list(UNCOMPRESSED_SYNTAXES)) for sop_class in classes]
    as_stored = [
        build_context(sop_class, syntax)
        for sop_class, syntax in encodings
        if sop_class in classes and syntax in STORAGE_SYNTAXES
    ]
    return (uncompressed + as_stored)[:MAX_CONTEXTS]


def build_receive_contexts(
    sop_classes: Sequence[str], encodings: Sequence[StorageEncoding]
) -> list[PresentationContext]:
    """Return the storage contexts of a C-GET: the uncompressed ones first, then `encodings`.

    Each has one transfer syntax, because the peer accepts only one for each context, and may be
    unable to transcode what it holds.
    """
    uncompressed = product(sop_classes, UNCOMPRESSED_SYNTAXES)
    return [build_context(sop_class, syntax) for sop_class, syntax in (*uncompressed, *encodings)]


def batch_receive_encodings(
    sop_classes: Sequence[str], pixel_classes: Collection[str], service_count: int
) -> list[list[StorageEncoding]]:
    """Return the other encodings that the node stores, in batches that fit one association each.

    The first batch has the lossless ones, so that no peer is invited to compress with loss. The
    others have every encoding of some classes. Only `pixel_classes` can be encapsulated, and
    `service_count` contexts are left for the services.
    """
    batch_size = MAX_CONTEXTS - service_count - len(sop_classes) * len(UNCOMPRESSED_SYNTAXES)
    lossless: list[StorageEncoding] = []
    batches: list[list[StorageEncoding]] = [[]]
    for sop_class in sop_classes:
        encodings = [
            (sop_class, syntax)
            for syntax in STORAGE_SYNTAXES
            if syntax not in UNCOMPRESSED_SYNTAXES
            and (sop_class in pixel_classes or syntax not in ENCAPSULATED_SYNTAXES)
        ]
        lossless += [encoding for encoding in encodings if encoding[1] in LOSSLESS_SYNTAXES]
        if len(batches[-1]) + len(encodings) > batch_size:
            batches.append([])
        batches[-1] += encodings
    return [lossless[:batch_size], *batches]


def encode_request(
    association: BlockingAssociation,
    outgoing: OutgoingInstance,
    transcode: Transcoder,
    message_id: int,
    originator: tuple[str, int] | None,
) -> Iterator[bytes]:
    """Read `outgoing`, and return the PDUs of its C-STORE request. Any thread may call this.

    Roles are not checked, since some viewers request a C-GET without proposing them.
    `originator` is the AE title and message ID of the C-MOVE that this serves.
    """
    context_ids = association.get_context_ids(outgoing.sop_class_uid)
    usable = (outgoing.transfer_syntax_uid, *UNCOMPRESSED_SYNTAXES)
    syntax = next((syntax for syntax in usable if syntax in context_ids), None)
    if syntax is None:
        raise InputError(f"no presentation context for {outgoing.sop_class_name}")
    if len(outgoing.uid) > 64:
        raise InputError("an object's UID is too long to be sent")
    content = outgoing.read_file()
    if syntax != outgoing.transfer_syntax_uid:
        content = transcode(content, syntax)
    request: DimseMessage = C_STORE()
    request.MessageID = message_id % 0x10000
    request.AffectedSOPClassUID = outgoing.sop_class_uid
    request.AffectedSOPInstanceUID = outgoing.uid
    if originator:
        request.MoveOriginatorApplicationEntityTitle, request.MoveOriginatorMessageID = originator
    _, dataset = split_transfer_syntax(content)
    return association.encode_message(context_ids[syntax], request, dataset)


def receive_status(association: BlockingAssociation) -> DimseStatus | None:
    """Return the status of the C-STORE that was sent last; None if the connection was lost."""
    response = association.receive_response()
    if not isinstance(response, C_STORE) or response.Status is None:
        association.abort()
        return None
    return DimseStatus(response.Status, response.ErrorComment or "")
