"""The catalogue of received instances: studies, their series and their instances."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from compression import zstd
from datetime import date

from msgspec import Struct, msgpack
from msgspec.structs import replace

from dicomnode.storage.stale_cases import mark_study_stale
from dicomnode.storage.tables import SecondaryIndex, Table, Txn

type Attributes = dict[str, str]
"""Values by DICOM keyword, as DICOM spells them, with a backslash between several."""

PATIENT_KEYWORDS = "PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex"
STUDY_KEYWORDS = (
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "AccessionNumber",
    "StudyID",
    "StudyDescription",
    "ReferringPhysicianName",
    "InstitutionName",
    "PatientAge",
)
SERIES_KEYWORDS = (
    "SeriesInstanceUID",
    "Modality",
    "SeriesNumber",
    "SeriesDescription",
    "SeriesDate",
    "SeriesTime",
    "BodyPartExamined",
    "FrameOfReferenceUID",
)
INSTANCE_KEYWORDS = (
    "SOPInstanceUID",
    "SOPClassUID",
    "InstanceNumber",
    "Rows",
    "Columns",
    "BitsAllocated",
    "NumberOfFrames",
)
KEYWORDS = PATIENT_KEYWORDS + STUDY_KEYWORDS + SERIES_KEYWORDS + INSTANCE_KEYWORDS
_YEARS_PER_UNIT = {"Y": 1, "M": 1 / 12, "W": 7 / 365, "D": 1 / 365}


class Instance(Struct, frozen=True, array_like=True):
    uid: str
    sop_class_uid: str
    series_uid: str
    study_uid: str
    transfer_syntax_uid: str
    file: str  # relative to `objects/`
    size: int
    digest: str  # of the dataset as received, without the file's meta information
    source: str  # its first sender
    attributes: Attributes


class Series(Struct, frozen=True, array_like=True):
    uid: str
    study_uid: str
    attributes: Attributes
    instance_count: int = 0


class Study(Struct, frozen=True, array_like=True):
    uid: str
    attributes: Attributes  # of the patient too, and ModalitiesInStudy
    from_images: bool  # false while it has only reports, whose patient tags may be empty
    series_count: int = 0
    instance_count: int = 0
    size: int = 0  # bytes

    @property
    def patient(self) -> tuple[str, str]:
        return self.attributes.get("PatientID", ""), self.attributes.get("IssuerOfPatientID", "")


class Withdrawal(Struct, frozen=True, array_like=True):
    """Marks an instance as withdrawn from search, by a rejection note or a correcting report."""

    source_uid: str
    is_rejected: bool
    is_expiry: bool = False  # by a retention-expiry note, which storing the object again undoes


class PackedInstances(Struct, frozen=True, array_like=True):
    """The released images of a series, which have no rows of their own."""

    series_uid: str
    compressed: bytes  # the list of `Instance`
    indexed_uids: tuple[str, ...]  # those that `SERIES_BY_PACKED_IMAGE` has


INSTANCES = Table("instances", Instance, rebuild="clear", erase="custom")
SERIES = Table("series", Series, rebuild="clear", erase="custom")
STUDIES = Table("studies", Study, rebuild="clear", erase="custom")
PACKED_INSTANCES = Table("packed-instances", PackedInstances, rebuild="clear", erase="custom")
# Only of the images that show a case.
SERIES_BY_PACKED_IMAGE = Table("packed-images", str, rebuild="clear", erase="custom")
WITHDRAWN = Table("withdrawn", Withdrawal, rebuild="clear", erase="custom")
# By instance: the retention-expiry notes that it was stored after.
REINSTATED = SecondaryIndex("reinstated", rebuild="recover", erase="sweep")

SERIES_BY_STUDY = SecondaryIndex("study-series", rebuild="clear", erase="custom")
INSTANCES_BY_SERIES = SecondaryIndex("series-instances", rebuild="clear", erase="custom")
# By FrameOfReferenceUID.
STUDIES_BY_FRAME = SecondaryIndex("frame-studies", rebuild="clear", erase="custom")
STUDIES_BY = {
    key: SecondaryIndex(key, rebuild="clear", erase="custom")
    for key in ("PatientID", "AccessionNumber", "StudyDate")
}
# By each spelling of PatientName, case folded.
STUDIES_BY_NAME = SecondaryIndex("name-studies", rebuild="clear", erase="custom")


def get_study_sort_key(attributes: Attributes) -> tuple[str, ...]:
    """Return a key that sorts studies by date and time, and breaks ties by UID."""
    return tuple(attributes.get(key, "") for key in ("StudyDate", "StudyTime", "StudyInstanceUID"))


def get_study_date(study: Study) -> date | None:
    """Return None unless StudyDate is a valid date, with or without ACR-NEMA's dots."""
    try:
        return date.strptime(study.attributes.get("StudyDate", "").replace(".", ""), "%Y%m%d")
    except ValueError:
        return None


def compute_age_years(study: Study) -> int | None:
    """Return the patient's age at the time of `study`, in whole years; None if it is unknown."""
    dates = [study.attributes.get(keyword, "") for keyword in ("PatientBirthDate", "StudyDate")]
    if all(re.fullmatch(r"(18|19|20)[0-9]{6}", date) for date in dates) and dates[0] <= dates[1]:
        return (int(dates[1]) - int(dates[0])) // 10_000
    age_match = re.fullmatch(r"([0-9]{1,3})([YMWD])", study.attributes.get("PatientAge", ""))
    return int(int(age_match[1]) * _YEARS_PER_UNIT[age_match[2]]) if age_match else None


def select_patient(attributes: Mapping[str, str]) -> Attributes:
    return {key: attributes[key] for key in PATIENT_KEYWORDS if key in attributes}


def with_patient(attributes: Attributes, source: Mapping[str, str]) -> Attributes:
    """Return `attributes` with its patient attributes replaced by those of `source`."""
    others = {key: value for key, value in attributes.items() if key not in PATIENT_KEYWORDS}
    return others | select_patient(source)


def list_series(txn: Txn, study_uid: str) -> list[Series]:
    return [SERIES.require(txn, uid) for uid in SERIES_BY_STUDY.list_members(txn, study_uid)]


def list_instances(txn: Txn, series_uid: str) -> list[Instance]:
    """Return the instances of a series by UID, the packed ones too."""
    uids = INSTANCES_BY_SERIES.list_members(txn, series_uid)
    instances = [INSTANCES.require(txn, uid) for uid in uids]
    packed = list_packed_instances(txn, series_uid)
    return sorted([*instances, *packed], key=lambda i: i.uid) if packed else instances


def list_instance_uids(txn: Txn, series_uid: str) -> list[str]:
    packed_uids = (instance.uid for instance in list_packed_instances(txn, series_uid))
    return [*INSTANCES_BY_SERIES.list_members(txn, series_uid), *packed_uids]


def list_packed_instances(txn: Txn, series_uid: str) -> list[Instance]:
    packed = PACKED_INSTANCES.get(txn, series_uid)
    return msgpack.decode(zstd.decompress(packed.compressed), type=list[Instance]) if packed else []


def find_instance(txn: Txn, uid: str, series_uid: str = "") -> Instance | None:
    """Return an instance. A packed one is found only if it shows a case, or by its `series_uid`."""
    if instance := INSTANCES.get(txn, uid):
        return instance
    packed = list_packed_instances(txn, SERIES_BY_PACKED_IMAGE.get(txn, uid) or series_uid)
    return next((instance for instance in packed if instance.uid == uid), None)


def pack_instances(
    txn: Txn, series_uid: str, instances: Sequence[Instance], case_image_uids: Iterable[str]
) -> None:
    """Replace the rows of `instances` by one. The series must have no packed instances."""
    for instance in instances:
        INSTANCES.delete(txn, instance.uid)
        INSTANCES_BY_SERIES.remove(txn, series_uid, instance.uid)
    indexed_uids = tuple(sorted({instance.uid for instance in instances} & {*case_image_uids}))
    for uid in indexed_uids:
        SERIES_BY_PACKED_IMAGE.put(txn, uid, series_uid)
    if instances:
        compressed = zstd.compress(msgpack.encode(instances))
        PACKED_INSTANCES.put(txn, series_uid, PackedInstances(series_uid, compressed, indexed_uids))


def unpack_instances(txn: Txn, series_uid: str) -> list[Instance]:
    """Undo `pack_instances`, and return the instances that have a row again."""
    if (packed := PACKED_INSTANCES.get(txn, series_uid)) is None:
        return []
    instances = []
    for instance in list_packed_instances(txn, series_uid):
        if INSTANCES.has(txn, instance.uid):  # another series has taken its UID meanwhile
            series = SERIES.require(txn, series_uid)
            study = STUDIES.require(txn, series.study_uid)
            SERIES.put(txn, series_uid, replace(series, instance_count=series.instance_count - 1))
            counts = {
                "instance_count": study.instance_count - 1,
                "size": study.size - instance.size,
            }
            put_study(txn, replace(study, **counts))
        else:
            INSTANCES.put(txn, instance.uid, instance)
            INSTANCES_BY_SERIES.add(txn, series_uid, instance.uid)
            instances.append(instance)
    for uid in packed.indexed_uids:
        SERIES_BY_PACKED_IMAGE.delete(txn, uid)
    PACKED_INSTANCES.delete(txn, series_uid)
    return instances


def iterate_study_instances(txn: Txn, study_uid: str) -> Iterator[Instance]:
    for series_uid in SERIES_BY_STUDY.list_members(txn, study_uid):
        yield from list_instances(txn, series_uid)


def resolve_study_uid(txn: Txn, uid: str) -> str | None:
    """Return the UID of the study that has the study, series or instance UID `uid`."""
    if STUDIES.has(txn, uid):
        return uid
    row = SERIES.get(txn, uid) or find_instance(txn, uid)
    return row.study_uid if row else None


def is_rejected(txn: Txn, uid: str) -> bool:
    withdrawal = WITHDRAWN.get(txn, uid)
    return withdrawal is not None and withdrawal.is_rejected


def put_study(txn: Txn, study: Study) -> None:
    """Store `study`, and update the indexes `STUDIES_BY` and `STUDIES_BY_NAME`."""
    previous = STUDIES.get(txn, study.uid)
    STUDIES.put(txn, study.uid, study)
    if previous is None or previous.attributes != study.attributes:
        for index, key in _list_index_keys(previous) if previous else ():
            index.remove(txn, key, study.uid)
        for index, key in _list_index_keys(study):
            index.add(txn, key, study.uid)
        mark_study_stale(txn, study.uid)


def _list_index_keys(study: Study) -> list[tuple[SecondaryIndex, str]]:
    patient_name = study.attributes.get("PatientName", "").casefold().replace("\\", "=")
    spellings = {name.strip(" \0") for name in patient_name.split("=")} - {""}
    keys = [(index, study.attributes.get(keyword, "")) for keyword, index in STUDIES_BY.items()]
    return keys + [(STUDIES_BY_NAME, name) for name in spellings]


def remove_instance(txn: Txn, instance: Instance) -> None:
    """Undo `put_instance`. A series or study is removed with its last instance."""
    series = SERIES.require(txn, instance.series_uid)
    study = STUDIES.require(txn, instance.study_uid)
    INSTANCES.delete(txn, instance.uid)
    INSTANCES_BY_SERIES.remove(txn, series.uid, instance.uid)
    SERIES.put(txn, series.uid, replace(series, instance_count=series.instance_count - 1))
    study = replace(study, instance_count=study.instance_count - 1, size=study.size - instance.size)
    if series.instance_count == 1:
        SERIES.delete(txn, series.uid)
        SERIES_BY_STUDY.remove(txn, study.uid, series.uid)
        siblings = list_series(txn, study.uid)
        frame, *others = (s.attributes.get("FrameOfReferenceUID", "") for s in (series, *siblings))
        if frame not in others:
            STUDIES_BY_FRAME.remove(txn, frame, study.uid)
        study = _update_series_summary(study, siblings)
    put_study(txn, study)
    if not study.instance_count:
        STUDIES.delete(txn, study.uid)
        for index, key in _list_index_keys(study):
            index.remove(txn, key, study.uid)


def _update_series_summary(study: Study, series: list[Series]) -> Study:
    modalities = sorted({sibling.attributes.get("Modality", "") for sibling in series} - {""})
    attributes = {**study.attributes, "ModalitiesInStudy": "\\".join(modalities)}
    return replace(study, series_count=len(series), attributes=attributes)


def put_instance(txn: Txn, instance: Instance, series: Series, study: Study) -> None:
    """Store a new or corrected instance, and update the totals of `series` and `study`."""
    previous = INSTANCES.get(txn, instance.uid)
    added_count = int(previous is None)
    INSTANCES.put(txn, instance.uid, instance)
    INSTANCES_BY_SERIES.add(txn, series.uid, instance.uid)
    SERIES.put(txn, series.uid, replace(series, instance_count=series.instance_count + added_count))
    size = study.size + instance.size - (previous.size if previous else 0)
    study = replace(study, instance_count=study.instance_count + added_count, size=size)
    if previous or not series.instance_count:
        SERIES_BY_STUDY.add(txn, study.uid, series.uid)
        if frame := series.attributes.get("FrameOfReferenceUID"):
            STUDIES_BY_FRAME.add(txn, frame, study.uid)
        study = _update_series_summary(study, list_series(txn, study.uid))
    put_study(txn, study)
