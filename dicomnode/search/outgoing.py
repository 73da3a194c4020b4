"""Stored and virtual instances to be sent. The bytes of each are read only on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

from pydicom.uid import UID, ExplicitVRLittleEndian

from dicomnode.dicom.matching import QueryKeys
from dicomnode.dicom.provenance import CARD_CLASS, KOS_CLASS
from dicomnode.node import Node
from dicomnode.search.answer_objects import render_instance
from dicomnode.search.browse import InstanceRecord, find_instances
from dicomnode.storage.answers import find_virtual_instances
from dicomnode.storage.catalogue import Instance
from dicomnode.storage.eviction import restore_evicted_instances
from dicomnode.storage.screening import has_ineligible_hit
from dicomnode.storage.store import Store
from dicomnode.util.errors import NotReadyError
from retrieval.errors import InputError
from retrieval.paths import exists

_PIXEL_SIZE_KEYWORDS = ("Rows", "Columns", "NumberOfFrames", "BitsAllocated")


@dataclass(frozen=True)
class OutgoingInstance:
    uid: str
    sop_class_uid: str
    transfer_syntax_uid: str
    study_uid: str
    read_file: Callable[[], bytes]  # the whole DICOM file; raises InputError or OSError
    size_bytes: int = 0  # of a stored file, or of its decoded pixels if that is more

    @classmethod
    def from_record(cls, node: Node, record: InstanceRecord) -> OutgoingInstance:
        if isinstance(record, Instance):
            syntax, size_bytes = record.transfer_syntax_uid, _estimate_decoded_bytes(record)
            read_file = partial(_read_stored_file, node.store, record)
        else:
            syntax, size_bytes = ExplicitVRLittleEndian, 0
            read_file = partial(render_instance, node, record)
        return cls(
            record.uid, record.sop_class_uid, syntax, record.study_uid, read_file, size_bytes
        )

    @property
    def sop_class_name(self) -> str:
        """For example "CT Image Storage"."""
        return UID(self.sop_class_uid).name


def find_outgoing_instances(node: Node, keys: QueryKeys) -> list[OutgoingInstance]:
    """Return the instances that match `keys` at IMAGE level, ready to be sent."""
    records = find_and_restore_instances(node.store, keys)
    return [OutgoingInstance.from_record(node, record) for record in records]


def find_and_restore_instances(store: Store, keys: QueryKeys) -> list[InstanceRecord]:
    """Return the records that match `keys` at IMAGE level, after restoring the evicted ones."""
    records = _find_eligible_instances(store, keys)
    if restore_evicted_instances(store, (r for r in records if isinstance(r, Instance))):
        return _find_eligible_instances(store, keys)  # their transfer syntax may have changed
    return records


def _find_eligible_instances(store: Store, keys: QueryKeys) -> list[InstanceRecord]:
    """Omit the stored copies (a PACS may forward them back) of answers with an excluded hit.

    Raises InputError if that leaves no match. `render_instance` checks the virtual instances.
    """
    records, exclusions = list(find_instances(store, keys)), store.exclusions.load()

    def is_eligible(record: InstanceRecord) -> bool:
        if not isinstance(record, Instance) or record.sop_class_uid not in (CARD_CLASS, KOS_CLASS):
            return True
        with store.read() as txn:
            answers = (instance.answer for instance in find_virtual_instances(txn, record.uid))
            return not any(has_ineligible_hit(txn, exclusions, answer) for answer in answers)

    eligible = list(filter(is_eligible, records))
    if records and not eligible:
        raise InputError("a case in that answer has since been excluded; ask again")
    return eligible


def _estimate_decoded_bytes(instance: Instance) -> int:
    """The catalogue lacks SamplesPerPixel, so a colour image may be three times as large."""
    values = (instance.attributes.get(keyword, "") for keyword in _PIXEL_SIZE_KEYWORDS)
    return max(instance.size, prod(int(value) for value in values if value.isdecimal()) // 8)


def _read_stored_file(store: Store, instance: Instance) -> bytes:
    return locate_file(store, instance).read_bytes()


def locate_file(store: Store, instance: Instance) -> Path:
    """Return the path of the file of `instance`, after fetching it again if it was evicted."""
    path = store.files.get_path(instance.file)
    if not exists(path) and restore_evicted_instances(store, [instance]) and not exists(path):
        raise NotReadyError("the images have just been fetched again; ask once more")
    return path


def transcode_in_worker(node: Node, content: bytes, transfer_syntax_uid: str) -> bytes:
    """Return the DICOM file `content` in the uncompressed `transfer_syntax_uid`."""
    from dicomnode.dicom.transcoding import transcode_instance

    return node.foreground_workers.call(transcode_instance, content, transfer_syntax_uid)
