"""Reads stored instances from a list of files, since a worker does not open the catalogue."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Self

from pydicom import Dataset, dcmread

from dicomnode.annotations.limits import check_encoded_limits
from dicomnode.dicom.decoding_threads import SEVERAL_FILES, is_decoding_concurrently
from dicomnode.dicom.header import read_header_from_file, read_pixel_module
from dicomnode.imaging.model import RetainedPixels, Stack
from dicomnode.storage.cases import UNDECODABLE_FILES
from dicomnode.storage.catalogue import INSTANCES, Instance, list_packed_instances
from dicomnode.storage.eviction import has_evicted_instances, is_evicted
from dicomnode.storage.retained_files import make_retained_name, read_retained_file
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import CorruptionError, is_resource_exhaustion
from retrieval.errors import InputError
from retrieval.geometry import Volume

READ_LISTENERS: list[Callable[[str], None]] = []
"""Called with the name of each file before it is read, so that a crash can be attributed to it.

While threads decode several files at once they receive `SEVERAL_FILES` instead, and the caller
must repeat a crashed task on one thread to learn the file.
"""


class InstanceEvictedError(OSError):
    """Instance `uid` must be restored first. Readers catch ReportableError, so it is not one."""

    def __init__(self, uid: str, series_uid: str = "") -> None:
        super().__init__(uid)
        self.uid, self.series_uid, self.strerror = uid, series_uid, "the image was evicted"


@dataclass(frozen=True)
class InstanceReader:
    """Reads raise InputError for an invalid file, and CorruptionError for a missing one.

    Of a released image, `read_image` and `read_header` return what its series' retained file has.
    """

    directory: Path
    files: dict[str, str]  # by SOP Instance UID
    undecodable: dict[str, str]  # the error message, by SOP Instance UID
    evicted: frozenset[str] = frozenset()
    locations: dict[str, tuple[str, str]] = field(default_factory=dict)  # study and series UID

    @classmethod
    def from_instances(cls, store: Store, txn: Txn, instances: Iterable[Instance]) -> Self:
        instances = list(instances)
        files = {instance.uid: instance.file for instance in instances}
        suspects = files.items() if UNDECODABLE_FILES.count(txn) else ()
        errors = {uid: text for uid, file in suspects if (text := UNDECODABLE_FILES.get(txn, file))}
        has_evicted = has_evicted_instances(txn)
        evicted = frozenset(i.uid for i in instances if has_evicted and is_evicted(txn, i))
        by_series = {i.series_uid: (i.study_uid, i.series_uid) for i in instances}
        locations = {instance.uid: by_series[instance.series_uid] for instance in instances}
        return cls(store.files.objects_directory, files, errors, evicted, locations)

    @classmethod
    def from_stacks(cls, store: Store, txn: Txn, *stacks: Stack) -> Self:
        uids = {plane.image.sop_instance_uid for stack in stacks for plane in stack.slices}
        instances = list(filter(None, map(partial(INSTANCES.get, txn), uids)))
        for series_uid in {stack.series_uid for stack in stacks}:
            instances += (i for i in list_packed_instances(txn, series_uid) if i.uid in uids)
        return cls.from_instances(store, txn, instances)

    def read_dataset(self, uid: str) -> Dataset:
        """Return the complete dataset of instance `uid`."""
        self._require_decodable(uid)
        return self._read(uid, partial(dcmread, force=True))

    def check_limits(self, uid: str) -> None:
        """Raise InputError if instance `uid` has too many items or levels to be parsed."""
        with suppress(OSError, KeyError):  # `read_dataset` reports it
            check_encoded_limits((self.directory / self.files[uid]).read_bytes())

    def read_image(self, uid: str) -> Dataset:
        """Return only the pixel attributes of `uid`, in a third of the time of `read_dataset`."""
        self._require_decodable(uid)
        try:
            return self._read(uid, lambda path: read_pixel_module(path.read_bytes()))
        except InstanceEvictedError:
            from dicomnode.imaging.retained import RetainedImage  # loads the codecs

            if (retained := self._read_retained_pixels(uid)) is None:
                raise
            return RetainedImage.create(retained, partial(self._create_evicted_error, uid))

    def read_header(self, uid: str) -> Dataset:
        try:
            return self._read(uid, _read_file_header)
        except InstanceEvictedError:
            return dcmread(BytesIO(self.read_encoded_header(uid)), force=True)

    def read_encoded_header(self, uid: str) -> bytes:
        """Return the file of `uid` up to its pixel data."""
        try:
            return self._read(uid, _read_encoded_header)
        except InstanceEvictedError:
            if (retained := self._read_retained_pixels(uid)) and uid in retained.headers:
                return retained.headers[uid]
            raise

    def read_coarse_volume(self, stack: Stack) -> Volume | None:
        """Return the coarse volume of a released CT stack; None if it has none."""
        from dicomnode.imaging.retained import decode_coarse_volume

        retained = self._read_retained_pixels(stack.slices[0].image.sop_instance_uid)
        encoded = retained.coarse_volumes.get(stack.phase) if retained else None
        return decode_coarse_volume(encoded) if encoded else None

    def _read_retained_pixels(self, uid: str) -> RetainedPixels | None:
        if uid not in self.locations:
            return None
        retained = read_retained_file(self.directory / make_retained_name(*self.locations[uid]))
        return retained.pixels if retained else None

    def _create_evicted_error(self, uid: str) -> InstanceEvictedError:
        return InstanceEvictedError(uid, self.locations.get(uid, ("", ""))[1])

    def _require_decodable(self, uid: str) -> None:
        if uid in self.undecodable:
            raise InputError(f"object {uid} is set aside: {self.undecodable[uid]}")

    def _read[T](self, uid: str, read_file: Callable[[Path], T]) -> T:
        if uid not in self.files:
            raise InputError(f"object {uid} is no longer stored")
        for listener in READ_LISTENERS:
            listener(SEVERAL_FILES if is_decoding_concurrently() else self.files[uid])
        try:
            return read_file(self.directory / self.files[uid])
        except FileNotFoundError as error:
            if uid in self.evicted or self._read_retained_pixels(uid):  # it was just released
                raise self._create_evicted_error(uid) from error
            raise CorruptionError(f"the file of object {uid} is missing; send it again") from error
        except Exception as error:  # pydicom fails in many ways, and its messages quote the data
            if is_resource_exhaustion(error):
                raise
            raise InputError(f"object {uid} is unreadable ({type(error).__name__})") from error


def _read_file_header(path: Path) -> Dataset:
    with path.open("rb") as file:
        return read_header_from_file(file)


def _read_encoded_header(path: Path) -> bytes:
    with path.open("rb") as file:
        dcmread(file, force=True, stop_before_pixels=True)
        length = file.tell()
        file.seek(0)
        return file.read(length)
