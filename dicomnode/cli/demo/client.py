"""The demo's client, which stands for a PACS, a viewer and an interface engine."""

from collections.abc import Iterable
from functools import partial

import hl7
from hl7.client import MLLPClient
from pydicom import Dataset

from dicomnode.dicom.building import build_dataset, encode_file
from dicomnode.dicom.transcoding import transcode_instance
from dicomnode.network.client import connect_to_peer
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.network.similarity_keys import CREATOR, GROUP, SIMILARITY_KEYS
from dicomnode.search.outgoing import OutgoingInstance
from dicomnode.service import Service
from dicomnode.settings import Settings
from dicomnode.util.errors import PeerError

DEMO_AE_TITLE = "DEMO"


class DemoClient:
    """Calls the node of `service` over the network."""

    def __init__(self, service: Service) -> None:
        dicom = service.node.settings.dicom
        peers = {dicom.ae_title: {"host": dicom.host, "port": service.dicom.port}}
        settings = Settings.model_validate({"dicom": {"ae_title": DEMO_AE_TITLE}, "peers": peers})
        self._connect_dicom = partial(connect_to_peer, settings, dicom.ae_title)
        self._hl7_address = service.hl7.host, service.hl7.port

    def send_datasets(self, datasets: Iterable[Dataset]) -> None:
        """Send `datasets` by C-STORE, in one association."""
        instances = list(map(_to_outgoing, datasets))
        with self._connect_dicom(outgoing_instances=instances) as association:
            for instance in instances:
                association.send_store(instance, transcode_instance)

    def send_messages(self, messages: Iterable[str]) -> None:
        """Send HL7 `messages` by MLLP. Raises PeerError unless each is accepted."""
        with MLLPClient(*self._hl7_address) as connection:
            for message in messages:
                ack = hl7.parse(connection.send_message(message).decode().strip())
                if (code := ack["MSA.F1"]) != "AA":
                    raise PeerError(f"the node answered an HL7 message with {code}, expected AA")

    def find_similar(self, uid: str, hit_count: int) -> str:
        """Send the similarity C-FIND for `uid`, and return the UID of the answer KOS."""
        identifier = build_dataset(QueryRetrieveLevel="STUDY", StudyInstanceUID="")
        block = identifier.private_block(GROUP, CREATOR, create=True)
        block.add_new(*SIMILARITY_KEYS["SimilarTo"], uid)
        block.add_new(*SIMILARITY_KEYS["Count"], hit_count)
        with self._connect_dicom(STUDY_FIND) as association:
            matches = list(association.send_find(identifier))
        if not matches:
            raise PeerError("the node found no similar case; run the demo in an empty --folder")
        element, _ = SIMILARITY_KEYS["AnswerKOSInstance"]
        return str(matches[0].private_block(GROUP, CREATOR)[element].value)


def _to_outgoing(dataset: Dataset) -> OutgoingInstance:
    syntax, study = dataset.file_meta.TransferSyntaxUID, dataset.StudyInstanceUID
    read = partial(encode_file, dataset)
    return OutgoingInstance(dataset.SOPInstanceUID, dataset.SOPClassUID, syntax, study, read)
