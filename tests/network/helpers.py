"""A node's DICOM server inside the test's process, small objects for it, and peers to call."""

import socket
import struct
from contextlib import ExitStack, contextmanager
from io import BytesIO

import numpy as np
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian
from pynetdicom import AE, AllStoragePresentationContexts, build_context, dsutils, evt
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import (
    A_ASSOCIATE,
    ImplementationClassUIDNotification,
    MaximumLengthNotification,
)

from dicomnode.dicom.building import build_dataset, encode_file
from dicomnode.network.negotiation import VERIFICATION
from dicomnode.network.server import DicomServer
from dicomnode.node import Node
from dicomnode.routing.triggers import create_pipeline
from dicomnode.settings import load_settings
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from retrieval import Volume
from tests.running_node import RunningNode

ACCEPTED, REJECTED, ABORTED = 2, 3, 7  # PDU types
AFFINE = np.array([[0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]])


class InProcessNode(RunningNode):
    """Starts at once, and indexes nothing unless `indexing` is set."""

    indexing = False

    def start(self):
        self._stack = ExitStack()
        self.node = self._stack.enter_context(Node(load_settings(self.config)))
        if self.indexing:
            self._stack.enter_context(create_pipeline(self.node))
        self.server = self._stack.enter_context(DicomServer(self.node))
        return self

    def stop(self):
        self._stack.close()

    def store_datasets(self, datasets):
        for instance in datasets:
            self.node.receive(encode_file(instance), source="test", live=False)

    def get_instances(self):
        with self.node.store.read() as txn:
            return {instance.uid: instance for instance in INSTANCES.values(txn)}

    def read_audit_log(self):
        directory = load_settings(self.config).data / "audit"
        return "".join(path.read_text() for path in sorted(directory.iterdir()))

    @contextmanager
    def associate(self, *sop_classes, syntax=ExplicitVRLittleEndian, calling="VIEWER", **options):
        """Call the node with stock pynetdicom."""
        contexts = [build_context(sop_class, syntax) for sop_class in sop_classes]
        association = AE(calling).associate("127.0.0.1", self.port, contexts, **options)
        assert association.is_established
        try:
            yield association
        finally:
            association.release()


def create_images(study, count=2, size=16, number=1, **fields):
    study = (
        study if isinstance(study, SyntheticStudy) else SyntheticStudy.from_name(study, **fields)
    )
    voxels = np.random.default_rng(number).integers(-1000, 1000, (count, size, size), np.int16)
    return build_ct_series(Volume(voxels, AFFINE), study, number=number)


def create_identifier(level="STUDY", **attributes):
    return build_dataset(QueryRetrieveLevel=level, **attributes)


def format_peer_settings(ae_title, port=None, host="127.0.0.1", more=""):
    """Return a peer's section of the settings."""
    return f'[peers.{ae_title}]\nhost = "{host}"\n{f"port = {port}" if port else ""}\n{more}\n'


def encode_association_request(calling=b"VIEWER", called=b"DICOMNODE", sop_class=VERIFICATION):
    """Return a request for one SOP class, with the titles unchecked."""
    request = A_ASSOCIATE()
    request.application_context_name = "1.2.840.10008.3.1.1.1"
    request.calling_ae_title = request.called_ae_title = "ANY"
    context = build_context(sop_class)
    context.context_id = 1
    request.presentation_context_definition_list = [context]
    implementation = ImplementationClassUIDNotification()
    implementation.implementation_class_uid = "2.25.1"
    request.user_information = [MaximumLengthNotification(), implementation]
    encoded = A_ASSOCIATE_RQ(request).encode()
    return encoded[:10] + called.ljust(16) + calling.ljust(16) + encoded[42:]


def encode_command_pdu(context_id=1, **fields):
    """Return the PDU of a command with these elements."""
    return encode_data_pdu(dsutils.encode(build_dataset(**fields), True, True), context_id, flags=3)


def encode_data_pdu(content, context_id=1, flags=0):
    return (
        struct.pack(">BxLLBB", 4, len(content) + 6, len(content) + 2, context_id, flags) + content
    )


def open_socket(port, initial_bytes=b""):
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.sendall(initial_bytes)
    return connection


def read_pdu(connection):
    """Return the type and body of the next PDU; (None, b"") once the node has closed."""
    try:
        header = connection.recv(6, socket.MSG_WAITALL)
    except ConnectionResetError:
        header = b""
    if not header:
        return None, b""
    pdu_type, length = struct.unpack(">BxL", header)
    with connection.makefile("rb", buffering=0) as stream:
        body = b""
        while len(body) < length:
            body += stream.read(length - len(body))
    return pdu_type, body


@contextmanager
def run_storage_scp(syntaxes=None, get_status=lambda event: 0, contexts=None):
    """Run a stock pynetdicom storage SCP. Yields its port and the list of what it gets."""
    received = []

    def on_store(event):
        received.append(dcmread(BytesIO(event.encoded_dataset())))
        received[-1].originator = event.request.MoveOriginatorApplicationEntityTitle
        return get_status(event)

    provider = AE("SINK")
    for sop_class in contexts or [
        context.abstract_syntax for context in AllStoragePresentationContexts
    ]:
        provider.add_supported_context(sop_class, syntaxes)
    handlers = [(evt.EVT_C_STORE, on_store)]
    server = provider.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    try:
        yield server.server_address[1], received
    finally:
        server.shutdown()
