"""The supported SOP classes and transfer syntaxes, and presentation context negotiation."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from pydicom import uid
from pynetdicom import AllStoragePresentationContexts
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import (
    A_ASSOCIATE,
    ImplementationClassUIDNotification,
    ImplementationVersionNameNotification,
    MaximumLengthNotification,
    SCP_SCU_RoleSelectionNegotiation,
)
from pynetdicom.presentation import PresentationContext, build_context, negotiate_as_acceptor

from dicomnode.dicom.sop_classes import CT_FOR_PROCESSING_CLASSES
from dicomnode.dicom.transfer_syntaxes import LOSSLESS_SYNTAXES, LOSSY_SYNTAXES
from dicomnode.network.pdu import MAX_PDU_BYTES

IMPLEMENTATION_UID = uid.UID("2.25.209376112849402135907385460917243856113")
IMPLEMENTATION_NAME = "DICOMNODE"

VERIFICATION = "1.2.840.10008.1.1"
PATIENT_ROOT = PATIENT_FIND, PATIENT_MOVE, PATIENT_GET = (
    "1.2.840.10008.5.1.4.1.2.1.1",
    "1.2.840.10008.5.1.4.1.2.1.2",
    "1.2.840.10008.5.1.4.1.2.1.3",
)
STUDY_FIND = "1.2.840.10008.5.1.4.1.2.2.1"
STUDY_MOVE = "1.2.840.10008.5.1.4.1.2.2.2"
STUDY_GET = "1.2.840.10008.5.1.4.1.2.2.3"
WORKLIST_FIND = "1.2.840.10008.5.1.4.31"
COMMITMENT = "1.2.840.10008.1.20.1"

STORAGE_CLASSES = frozenset(
    {str(context.abstract_syntax) for context in AllStoragePresentationContexts}
    | {  # retired ones, which old studies still hold
        sop_class
        for sop_class, (name, *_) in uid.UID_dictionary.items()  # type: ignore[attr-defined]
        if sop_class.startswith("1.2.840.10008.5.1.4.1.1.") and "Storage" in name
    }
    | CT_FOR_PROCESSING_CLASSES  # newer than pynetdicom's list
    | {"1.3.12.2.1107.5.9.1"}  # Siemens CSA Non-Image, which comes with their PET-CTs
)

UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
STORAGE_SYNTAXES = (
    *UNCOMPRESSED_SYNTAXES,
    uid.ExplicitVRBigEndian,
    *LOSSLESS_SYNTAXES,
    *LOSSY_SYNTAXES,
)


@dataclass(frozen=True)
class NegotiationResult:
    accept_pdu: bytes  # A-ASSOCIATE-AC
    accepted_contexts: Mapping[int, PresentationContext]
    max_pdu_bytes: int  # the caller's Maximum Length; 0 for unlimited


@lru_cache(maxsize=32)  # peers repeat their proposals, and 128 contexts take 30 ms to parse
def negotiate_contexts(request_pdu: bytes, supported_classes: Collection[str]) -> NegotiationResult:
    """Negotiate the A-ASSOCIATE-RQ `request_pdu`, accepting the SOP classes `supported_classes`."""
    pdu = A_ASSOCIATE_RQ()
    pdu.decode(request_pdu)
    proposal = pdu.to_primitive()
    roles = {
        item.sop_class_uid: (item.scu_role, item.scp_role)
        for item in proposal.user_information
        if isinstance(item, SCP_SCU_RoleSelectionNegotiation) and item.sop_class_uid
    }
    proposed = proposal.presentation_context_definition_list
    proposes_get = any(context.abstract_syntax in (STUDY_GET, PATIENT_GET) for context in proposed)
    results: list[PresentationContext] = []
    role_replies: dict[uid.UID | None, SCP_SCU_RoleSelectionNegotiation] = {}
    for context in proposed:  # one by one, since pynetdicom would pick one syntax for each class
        sop_class = context.abstract_syntax or uid.UID("")
        supported = []
        if sop_class in supported_classes:
            node_sends = bool(roles[sop_class][1]) if sop_class in roles else proposes_get
            syntax = _select_syntax(sop_class, context.transfer_syntax, node_sends)
            supported = [build_context(sop_class, syntax)]
            supported[0].scu_role, supported[0].scp_role = True, sop_class in STORAGE_CLASSES
        result, replies = negotiate_as_acceptor([context], supported, roles)
        results += result
        role_replies |= {reply.sop_class_uid: reply for reply in replies}
    return NegotiationResult(
        _encode_accept_pdu(proposal, results, list(role_replies.values())),
        {context.context_id or 0: context for context in results if context.result == 0},
        proposal.maximum_length_received or 0,
    )


def _select_syntax(sop_class: str, offered: Sequence[uid.UID], node_sends: bool) -> uid.UID:
    """Return the transfer syntax to accept. A lossy one is taken only if nothing else is offered.

    A sender's first lossless choice wins if it is compressed, since that is likely how its object
    is encoded. Otherwise an uncompressed syntax wins, in which any object can be sent.
    """
    supported = STORAGE_SYNTAXES if sop_class in STORAGE_CLASSES else UNCOMPRESSED_SYNTAXES
    usable = [syntax for syntax in offered if syntax in supported]
    if not node_sends:
        usable = [syntax for syntax in usable if syntax not in LOSSY_SYNTAXES] or usable
        if usable and usable[0].is_compressed:
            return usable[0]
    compressed = [syntax for syntax in usable if syntax.is_compressed]
    preferred = (*UNCOMPRESSED_SYNTAXES, *compressed, *usable)
    return next((syntax for syntax in preferred if syntax in usable), UNCOMPRESSED_SYNTAXES[0])


def _encode_accept_pdu(
    proposal: A_ASSOCIATE,
    results: list[PresentationContext],
    roles: list[SCP_SCU_RoleSelectionNegotiation],
) -> bytes:
    length_item = MaximumLengthNotification()
    length_item.maximum_length_received = MAX_PDU_BYTES
    class_item = ImplementationClassUIDNotification()
    class_item.implementation_class_uid = IMPLEMENTATION_UID
    version_item = ImplementationVersionNameNotification()
    version_item.implementation_version_name = IMPLEMENTATION_NAME
    reply = A_ASSOCIATE()
    reply.application_context_name = uid.UID("1.2.840.10008.3.1.1.1")
    reply.calling_ae_title = proposal.calling_ae_title
    reply.called_ae_title = proposal.called_ae_title
    reply.presentation_context_definition_results_list = results
    reply.user_information = [length_item, class_item, *roles, version_item]
    return A_ASSOCIATE_AC(reply).encode()
