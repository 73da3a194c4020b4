"""A Query/Retrieve SCP that supports as much or as little of C-FIND as a test says."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from pynetdicom import AE, evt

from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.matching import build_matcher
from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES, IMAGE_CLASSES
from dicomnode.dicom.values import get_string
from dicomnode.network.negotiation import STUDY_FIND, STUDY_GET, VERIFICATION

PENDING = 0xFF00
UID_KEYWORDS = {
    "STUDY": "StudyInstanceUID",
    "SERIES": "SeriesInstanceUID",
    "IMAGE": "SOPInstanceUID",
}
PARENT_KEYWORDS = {"SERIES": "StudyInstanceUID", "IMAGE": "SeriesInstanceUID"}


@dataclass
class QueryArchive:
    """`relational` is "match", "refuse", "abort", or "empty" for Success without matches."""

    datasets: list
    relational: str = "match"
    unsupported_keywords: tuple = ()  # neither matched nor returned
    unmatched_keywords: tuple = ()  # returned, and not matched
    matches_empty_values: bool = False
    find_limit: int | None = None
    limit_status: int = 0
    withheld_uids: set = field(default_factory=set)  # that a C-GET fails to send
    queries: list = field(default_factory=list)
    sent_uids: list = field(default_factory=list)

    @contextmanager
    def serve(self, port):
        entity = AE("PACS")
        entity.maximum_associations = 100  # those that it aborts stay counted for a while
        for service in (VERIFICATION, STUDY_FIND, STUDY_GET):
            entity.add_supported_context(service)
        for sop_class in IMAGE_CLASSES | ANNOTATION_CLASSES:
            entity.add_supported_context(sop_class, scu_role=True, scp_role=True)
        handlers = [(evt.EVT_C_FIND, self._find), (evt.EVT_C_GET, self._get)]
        server = entity.start_server(("127.0.0.1", port), False, evt_handlers=handlers)
        try:
            yield self
        finally:
            server.shutdown()

    def _select(self, identifier):
        ignored = {"QueryRetrieveLevel", *self.unsupported_keywords, *self.unmatched_keywords}
        keys = {
            e.keyword: get_string(identifier, e.tag) for e in identifier if e.keyword not in ignored
        }

        def is_match(instance):
            values = {keyword: get_string(instance, keyword) for keyword in keys}
            compared = {k: v for k, v in keys.items() if values[k] or not self.matches_empty_values}
            return build_matcher(compared)(values)

        return list(filter(is_match, self.datasets))

    def _find(self, event):
        identifier, level = event.identifier, event.identifier.QueryRetrieveLevel
        self.queries.append(identifier)
        if level != "STUDY" and not identifier.get(PARENT_KEYWORDS[level]):
            is_proposed = event.assoc.requestor.sop_class_extended.get(STUDY_FIND) == b"\x01"
            if self.relational == "refuse" or not is_proposed:
                yield 0xA900, None
            elif self.relational == "abort":
                event.assoc.abort()
            if self.relational != "match" or not is_proposed:
                return
        matches = list({d.get(UID_KEYWORDS[level]): d for d in self._select(identifier)}.values())
        keywords = [e.keyword for e in identifier if e.keyword not in self.unsupported_keywords]
        for match in matches[: self.find_limit]:
            yield PENDING, build_dataset(**{keyword: match.get(keyword) for keyword in keywords})
        if self.limit_status and len(matches) > self.find_limit:
            yield self.limit_status, None

    def _get(self, event):
        matches = self._select(event.identifier)
        yield len(matches)
        for match in matches:
            if match.SOPInstanceUID in self.withheld_uids:
                yield 0xA702, build_dataset(FailedSOPInstanceUIDList=[match.SOPInstanceUID])
                return
            self.sent_uids.append(match.SOPInstanceUID)
            yield PENDING, match
