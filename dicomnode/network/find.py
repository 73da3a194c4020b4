"""C-FIND SCP: catalogue queries and similarity queries.

A similarity query has private keys, or is a stock viewer's study query to the second AE title.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from dicomnode.dicom.matching import build_matcher, is_universal
from dicomnode.models import Hit
from dicomnode.network import codec
from dicomnode.network.codec import FlatElement, QueryIdentifier
from dicomnode.network.dimse import DimseRequest, DimseStatus, StatusCode
from dicomnode.network.similarity_keys import SimilarityBlock, find_similarity_block
from dicomnode.node import Node
from dicomnode.search import browse
from dicomnode.search.engine import search_similar
from dicomnode.search.query import SimilarityQuery
from dicomnode.storage import job_queue
from dicomnode.storage.cases import get_study_case_ids
from dicomnode.storage.catalogue import PATIENT_KEYWORDS, Attributes
from dicomnode.storage.patients import PatientIdentity, list_aliases, may_be_same
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from retrieval.errors import InputError

_IDENTIFYING_KEYWORDS = ("StudyInstanceUID", "AccessionNumber", "PatientID")
_QUERY_STUDY_KEYWORDS = (*_IDENTIFYING_KEYWORDS, *PATIENT_KEYWORDS, "StudyID")  # others filter hits
_DATE_KEYWORDS = ("StudyDate", "StudyTime")
_MAX_CANDIDATES = 1000
_MAX_AUDITED_STUDIES = 100  # named in the audit log for one query; all matches are counted
_BATCH_SECONDS = 0.001
_RETURNED_AT_EVERY_LEVEL = ("RetrieveAETitle", browse.AVAILABILITY)

type FindMatch = tuple[Attributes, Sequence[FlatElement]]
"""The standard attributes of a response, and its private elements."""


def handle_find(node: Node, request: DimseRequest) -> None:
    identifier = codec.parse_identifier(request.identifier, request.is_implicit)
    block = find_similarity_block(identifier.private)
    called_ae_title, settings = request.caller.called_ae_title, node.settings.dicom
    is_similar_ae = called_ae_title == settings.similar_ae_title
    if block and block.has_query:
        matches = _find_similar(node, request, identifier, block)
    elif is_similar_ae and identifier.level == "STUDY":
        matches = _find_similar(node, request, identifier, None)
    else:
        matches = _find_in_catalogue(node.store, request.calling_ae_title, identifier)
    supported = {*browse.KEYWORDS_BY_LEVEL.get(identifier.level, ()), *_RETURNED_AT_EVERY_LEVEL}
    pending = DimseStatus(StatusCode.PENDING)
    if _has_ignored_keys(identifier, supported) or (identifier.private and not block):
        pending = DimseStatus(StatusCode.PENDING_KEYS_IGNORED)
    location = {"RetrieveAETitle": called_ae_title if is_similar_ae else settings.ae_title}
    encode_match = codec.create_match_encoder(identifier, request.is_implicit, supported)
    responses = (encode_match(attributes | location, private) for attributes, private in matches)
    for batch in _batch_responses(responses):
        if request.is_cancelled():
            request.send_response(DimseStatus(StatusCode.CANCELLED))
            return
        request.send_response(pending, *batch)
    request.send_response(DimseStatus(StatusCode.SUCCESS))


def _has_ignored_keys(identifier: QueryIdentifier, supported: Set[str]) -> bool:
    """Return whether a key is unsupported for existence or for matching (PS3.4 table C.4-1)."""
    keys = _normalize_keys(identifier)
    keys.pop("TimezoneOffsetFromUTC", None)  # it qualifies the request, and is no key
    return_only = (*browse.COUNT_KEYWORDS, *_RETURNED_AT_EVERY_LEVEL)
    return any(
        keyword not in supported or (keyword in return_only and not is_universal(key))
        for keyword, key in keys.items()
    )


def _batch_responses(responses: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Group the responses of each _BATCH_SECONDS, since a socket write costs more than a match."""
    batch: list[bytes] = []
    deadline = time.monotonic() + _BATCH_SECONDS
    for response in responses:
        batch.append(response)
        if time.monotonic() >= deadline:
            yield batch
            batch, deadline = [], time.monotonic() + _BATCH_SECONDS
    if batch:
        yield batch


def _normalize_keys(identifier: QueryIdentifier) -> dict[str, str]:
    """Map Modality to ModalitiesInStudy: viewers send this series key in study queries too."""
    keys = dict(identifier.keys)
    if identifier.level == "STUDY" and is_universal(keys.get("ModalitiesInStudy", "")):
        keys["ModalitiesInStudy"] = keys.pop("Modality", "")
    return keys


def _find_in_catalogue(store: Store, actor: str, query: QueryIdentifier) -> Iterator[FindMatch]:
    studies: dict[str, None] = {}
    count = 0
    try:
        for attributes in browse.find_matches(store, query.level, _normalize_keys(query)):
            count += 1
            if len(studies) < _MAX_AUDITED_STUDIES and query.level != "PATIENT":
                studies[attributes["StudyInstanceUID"]] = None
            yield attributes, ()
    finally:
        if query.level in browse.KEYWORDS_BY_LEVEL:
            store.audit.record(actor, "query", level=query.level, matches=count, studies=[*studies])


def _find_similar(
    node: Node, request: DimseRequest, identifier: QueryIdentifier, block: SimilarityBlock | None
) -> Iterator[FindMatch]:
    if identifier.level != "STUDY":
        raise InputError("SimilarTo needs QueryRetrieveLevel STUDY")
    filters = browse.select_matching_keys("STUDY", _normalize_keys(identifier))
    query = block.build_query(filters) if block else build_viewer_query(node.store, filters)
    if query.words and "reports" not in request.peer.may:
        raise InputError('Words needs "reports" in the `may` of this peer')
    answer = search_similar(
        node, query, actor=request.calling_ae_title, is_cancelled=request.is_cancelled
    )
    hits = {hit.case.study_uid: hit for hit in answer.hits}
    matches = []
    for attributes in browse.read_studies(node.store, hits, identifier.keys):
        hit = hits[attributes["StudyInstanceUID"]]
        if not block:
            attributes["StudyDescription"] = format_ranked_description(hit, attributes)
        matches.append((attributes, block.build_elements(answer, hit) if block else ()))
    return iter(matches)


def build_viewer_query(store: Store, filters: Mapping[str, str]) -> SimilarityQuery:
    """Return the similarity query for a viewer's `filters`, or raise InputError.

    The query study is the patient's newest one with a mark or a PET-CT. A date or time that it
    matches only served to select it (viewers default to today), and does not filter the hits.
    """
    if all(is_universal(filters.get(keyword, "")) for keyword in _IDENTIFYING_KEYWORDS):
        raise InputError("give an AccessionNumber, PatientID or StudyInstanceUID")
    keys = {keyword: key for keyword, key in filters.items() if keyword in _QUERY_STUDY_KEYWORDS}
    # Many viewers put stars around whatever was typed.
    literal_keys = keys | {k: keys[k].strip("*") for k in _IDENTIFYING_KEYWORDS if k in keys}
    studies = _find_candidate_studies(store, literal_keys) or _find_candidate_studies(store, keys)
    if not studies:
        raise InputError("no stored study matches: send it to the node first")
    with store.read() as txn:
        _require_single_patient(txn, studies)
        queryable = (study for study in studies if _is_queryable(txn, study["StudyInstanceUID"]))
        query_study = next(queryable, studies[0])
    hit_filters = {
        keyword: key
        for keyword, key in filters.items()
        if keyword not in keys
        and not (keyword in _DATE_KEYWORDS and build_matcher({keyword: key})(query_study))
    }
    return SimilarityQuery(query_study["StudyInstanceUID"], keys=hit_filters)


def format_ranked_description(hit: Hit, attributes: Attributes) -> str:
    """Return a StudyDescription that sorts by rank, such as "01 Hamartoma | CT chest"."""
    label = hit.label.text if hit.label else ""
    caution = {True: "", False: "(not close)", None: "(closeness unknown)"}[hit.is_close]
    words = [f"{hit.rank:02}", label, caution]
    parts = [" ".join(filter(None, words)), attributes.get("StudyDescription")]
    return " | ".join(filter(None, parts)).replace("\\", "/")[:64]


def _require_single_patient(txn: Txn, studies: Sequence[Attributes]) -> None:
    """Raise InputError unless every two of the studies may be of one patient."""
    identities = {PatientIdentity.from_attributes(study) for study in studies}
    for identity in identities if len(studies) > 1 else ():
        aliases = list_aliases(txn, identity)
        if not all(any(may_be_same(alias, other) for alias in aliases) for other in identities):
            is_same_id = len({other.patient_id for other in identities}) == 1
            if is_same_id and identity.patient_id:  # an ErrorComment holds 64 characters
                raise InputError("more than one patient has that ID: give an AccessionNumber")
            raise InputError("more than one patient matches: give the whole number")


def _find_candidate_studies(store: Store, keys: Mapping[str, str]) -> list[Attributes]:
    return list(browse.find_matches(store, "STUDY", keys, limit=_MAX_CANDIDATES))


def _is_queryable(txn: Txn, study_uid: str) -> bool:
    cases = get_study_case_ids(txn, study_uid)
    return bool(cases.lesions or cases.petct or job_queue.find_job(txn, "study", study_uid))
