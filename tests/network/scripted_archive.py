"""A Query/Retrieve SCP whose retrievals a test scripts, response by response."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from threading import Event, Thread

from pynetdicom import AE, evt
from pynetdicom.dimse_primitives import C_GET, C_MOVE
from pynetdicom.dsutils import decode

from dicomnode.dicom.building import build_dataset
from dicomnode.network.negotiation import STORAGE_SYNTAXES, STUDY_FIND, STUDY_GET, STUDY_MOVE

PENDING = 0xFF00


@dataclass
class ScriptedRetrieve:
    """One C-GET or C-MOVE request. `matches` are the datasets that it selects."""

    archive: ScriptedArchive
    association: object
    request: object
    context_id: int
    level: str
    matches: list

    def respond(self, status, **counts):
        response = type(self.request)()
        response.MessageIDBeingRespondedTo = self.request.MessageID
        response.AffectedSOPClassUID = self.request.AffectedSOPClassUID
        response.Status = status
        for kind, value in counts.items():
            setattr(response, f"NumberOf{kind.title()}Suboperations", value)
        self.association.dimse.send_msg(response, self.context_id)

    def send(self, datasets, interval_seconds=0):
        """Store `datasets` as they are encoded, and return how many had no context."""
        is_move = isinstance(self.request, C_MOVE)
        association = self.archive.call_node() if is_move else self.association
        failed_count = 0
        for instance in datasets:
            self.archive.stopping.wait(interval_seconds)
            try:
                association.send_c_store(instance)
            except ValueError:
                failed_count += 1
        if is_move:
            association.release()
        return failed_count

    def send_later(self, datasets, interval_seconds=0):
        Thread(target=self.send, args=(datasets, interval_seconds), daemon=True).start()

    def complete(self):
        """Behave as the standard says."""
        failed_count = self.send(self.matches)
        completed_count = len(self.matches) - failed_count
        status = (0xB000 if completed_count else 0xA702) if failed_count else 0
        self.respond(status, completed=completed_count, failed=failed_count)

    def respond_pending(self, response_count=None, **counts):
        """Respond every 0.1 s: `response_count` times, or until the node aborts."""
        for _ in range(response_count) if response_count else count():
            if self.archive.stopping.wait(0.1) or self.association.acse.is_aborted():
                return
            self.respond(PENDING, **counts)


@dataclass
class ScriptedArchive:
    """Holds one series. `script` serves each retrieve request, and `requests` records them."""

    node_port: int
    datasets: list
    script: object = ScriptedRetrieve.complete
    supports_find: bool = True
    find_limit: int | None = None  # of IMAGE matches, after which it ends with Success
    series_attributes: dict = field(default_factory=dict)
    image_attributes: dict = field(default_factory=dict)  # by SOP Instance UID
    requests: list = field(default_factory=list)
    stopping: Event = field(default_factory=Event)

    def call_node(self):
        entity = AE("PACS")
        for context in {(d.SOPClassUID, d.file_meta.TransferSyntaxUID) for d in self.datasets}:
            entity.add_requested_context(*context)
        return entity.associate("127.0.0.1", self.node_port)

    @contextmanager
    def serve(self, port):
        entity = AE("PACS")
        for model in (STUDY_GET, STUDY_MOVE, *[STUDY_FIND] * self.supports_find):
            entity.add_supported_context(model)
        for sop_class in {instance.SOPClassUID for instance in self.datasets}:
            entity.add_supported_context(sop_class, STORAGE_SYNTAXES, scu_role=True, scp_role=True)
        handlers = [(evt.EVT_C_FIND, self._find), (evt.EVT_ACCEPTED, self._intercept_retrieves)]
        server = entity.start_server(("127.0.0.1", port), False, evt_handlers=handlers)
        try:
            yield self
        finally:
            self.stopping.set()
            server.shutdown()

    def _select(self, keys):
        uids = keys.get("SOPInstanceUID")
        uids = [uids] if uids and isinstance(uids, str) else uids
        in_series = (d for d in self.datasets if d.SeriesInstanceUID == keys.SeriesInstanceUID)
        return [instance for instance in in_series if not uids or instance.SOPInstanceUID in uids]

    def _find(self, event):
        keys = event.identifier
        matches = self._select(keys)
        if keys.QueryRetrieveLevel == "IMAGE":
            for uid in (match.SOPInstanceUID for match in matches[: self.find_limit]):
                yield (
                    PENDING,
                    build_dataset(SOPInstanceUID=uid, **self.image_attributes.get(uid, {})),
                )
        elif matches:
            series_uid = keys.SeriesInstanceUID
            yield PENDING, build_dataset(SeriesInstanceUID=series_uid, **self.series_attributes)

    def _intercept_retrieves(self, event):
        """pynetdicom's own service classes would send the responses of the standard."""
        association, serve_request = event.assoc, event.assoc._serve_request

        def dispatch_request(request, context_id):
            if not isinstance(request, (C_GET, C_MOVE)):
                serve_request(request, context_id)
                return
            syntax = association._accepted_cx[context_id].transfer_syntax[0]
            keys = decode(request.Identifier, syntax.is_implicit_VR, True)
            level, matches = keys.QueryRetrieveLevel, self._select(keys)
            self.requests.append((level, len(matches)))
            association._is_paused = True
            self.script(ScriptedRetrieve(self, association, request, context_id, level, matches))
            association._is_paused = False

        association._serve_request = dispatch_request
