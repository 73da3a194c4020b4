"""DICOM requests to a running node, each on an association of its own, and its memory use."""

from pathlib import Path

import psutil
from pydicom import Dataset

from dicomnode.network import similarity_keys
from dicomnode.network.client import connect_to_peer
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.settings import Settings
from retrieval import Box
from tests.running_node import RunningNode


def connect_to_node(node: RunningNode, service: str, **options: object):
    settings = Settings.model_validate({"peers": {"DICOMNODE": {"port": node.port}}})
    return connect_to_peer(settings, "DICOMNODE", service, **options)


def find_studies(node: RunningNode, keyword: str, key: str) -> list[Dataset]:
    return _send_find(node, {keyword: key})


def find_similar(node: RunningNode, uid: str, **keys: object) -> list[Dataset]:
    """`keys` are DICOM keywords, or names in `SIMILARITY_KEYS`."""
    return _send_find(node, {"SimilarTo": uid, **keys})


def _send_find(node: RunningNode, keys: dict[str, object]) -> list[Dataset]:
    """Associate, send the C-FIND, read every response, and release."""
    query = Dataset()
    query.QueryRetrieveLevel, query.StudyInstanceUID = "STUDY", ""
    for name, value in keys.items():
        if name in similarity_keys.SIMILARITY_KEYS:
            block = query.private_block(similarity_keys.GROUP, similarity_keys.CREATOR, create=True)
            block.add_new(*similarity_keys.SIMILARITY_KEYS[name], value)
        else:
            setattr(query, name, value)
    with connect_to_node(node, STUDY_FIND) as connection:
        return list(connection.send_find(query))


def read_memory_mb(process: psutil.Process, field: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def format_box(box: Box) -> list[str]:
    return [f"{mm:.2f}" for mm in (*box.low, *box.high)]
