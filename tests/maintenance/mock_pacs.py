"""A mock PACS on stock pynetdicom that accepts every called AE title and records its requests."""

from copy import deepcopy

from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian
from pynetdicom import AE, StoragePresentationContexts, build_context, evt, sop_class

from dicomnode.dicom.values import get_strings

SUCCESS, PENDING = 0x0000, 0xFF00
UID_KEYWORD_BY_LEVEL = {
    "STUDY": "StudyInstanceUID",
    "SERIES": "SeriesInstanceUID",
    "IMAGE": "SOPInstanceUID",
}


def get_called_ae_title(event):
    return event.assoc.requestor.primitive.called_ae_title


def matches_identifier(dataset, identifier):
    """Apply single value and UID list matching, and range matching to StudyDate."""
    keywords = (*UID_KEYWORD_BY_LEVEL.values(), "PatientID", "Modality")
    start, separator, end = str(identifier.get("StudyDate") or "-").partition("-")
    end = (end or "99991231") if separator else start
    return start <= dataset.StudyDate <= end and all(
        not identifier.get(keyword) or dataset.get(keyword) in get_strings(identifier, keyword)
        for keyword in keywords
    )


def disable_reactor_polling(event):
    """Under load, pynetdicom's reactor thread can take the response that `send_c_store` awaits."""
    get_message = event.assoc.dimse.get_msg
    event.assoc.dimse.get_msg = lambda block: get_message(block) if block else (None, None)


class MockPacs:
    """Provides C-STORE, Study Root C-FIND and C-MOVE, and receives storage commitment reports.

    `datasets` are the instances that it finds and moves. Every C-MOVE goes to `destination_port`.
    """

    def __init__(self, datasets, destination_port):
        self.datasets = list(datasets)
        self.destination_port = destination_port
        self.stored = []  # (called AE title, dataset)
        self.identifiers = []  # of each C-FIND and C-MOVE
        self.commitment_reports = []
        self.ae = AE("PACS")
        self.ae.maximum_associations = 64
        for abstract_syntax in (
            *(context.abstract_syntax for context in StoragePresentationContexts),
            sop_class.Verification,
            sop_class.StudyRootQueryRetrieveInformationModelFind,
            sop_class.StudyRootQueryRetrieveInformationModelMove,
        ):
            self.ae.add_supported_context(abstract_syntax)
        self.ae.add_supported_context(
            sop_class.StorageCommitmentPushModel, scu_role=False, scp_role=True
        )

    def __enter__(self):
        handlers = [
            (evt.EVT_C_STORE, self.handle_store),
            (evt.EVT_C_FIND, self.handle_find),
            (evt.EVT_C_MOVE, self.handle_move),
            (evt.EVT_N_EVENT_REPORT, self.handle_event_report),
        ]
        server = self.ae.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
        self.port = server.server_address[1]
        return self

    def __exit__(self, *_):
        self.ae.shutdown()

    def handle_store(self, event):
        self.stored.append((get_called_ae_title(event), event.dataset))
        return SUCCESS

    def handle_find(self, event):
        level = event.identifier.QueryRetrieveLevel
        matches = self.select_datasets(event.identifier)
        for match in {match.get(UID_KEYWORD_BY_LEVEL[level]): match for match in matches}.values():
            response = Dataset()
            for key in event.identifier:
                response.add(match.get(key.tag, key))
            yield PENDING, response

    def handle_move(self, event):
        matches = self.select_datasets(event.identifier)
        sop_classes = {dataset.SOPClassUID for dataset in self.datasets}
        contexts = [build_context(uid, ExplicitVRLittleEndian) for uid in sop_classes]
        handlers = [(evt.EVT_REQUESTED, disable_reactor_polling)]
        yield "127.0.0.1", self.destination_port, {"contexts": contexts, "evt_handlers": handlers}
        yield len(matches)
        for match in matches:
            yield PENDING, deepcopy(match)

    def handle_event_report(self, event):
        self.commitment_reports.append(event.event_information)
        return SUCCESS, None

    def select_datasets(self, identifier):
        self.identifiers.append(identifier)
        return [dataset for dataset in self.datasets if matches_identifier(dataset, identifier)]
