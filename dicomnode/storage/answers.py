"""Stores answers, so that their DICOM objects can be rendered when they are retrieved."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from msgspec import Struct

from dicomnode.dicom.provenance import (
    CARD_CLASS,
    KOS_CLASS,
    MEASUREMENT_CLASSES,
    derive_instance_uid,
)
from dicomnode.models import Answer, Hit, MeasurementKind
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.store import Store
from dicomnode.storage.tables import SecondaryIndex, Table, Txn
from dicomnode.util.errors import NotReadyError

ANSWER_RETENTION_DAYS = 30  # after the answer was last returned
_DAY_SECONDS = 86_400
_MODALITIES = {"summary": "OT", "card": "OT", "sr": "SR", "seg": "SEG"}  # the others are KOSs
_SOP_CLASSES = {"summary": CARD_CLASS, "card": CARD_CLASS, **MEASUREMENT_CLASSES}


class StoredAnswer(Struct, frozen=True, array_like=True):
    answer: Answer
    last_used_day: int  # in days since 1970


@dataclass(frozen=True)
class VirtualInstance:
    """One DICOM object of an answer. It has UIDs, but is rendered only when it is retrieved."""

    kind: Literal["answer", "card", "hit", "summary"] | MeasurementKind
    answer: Answer
    hit: Hit | None
    study_uid: str
    series_uid: str
    uid: str

    @property
    def sop_class_uid(self) -> str:
        return _SOP_CLASSES.get(self.kind, KOS_CLASS)

    @property
    def modality(self) -> str:
        return _MODALITIES.get(self.kind, "KO")


# By the UID of the answer KOS.
ANSWERS = Table("answers", StoredAnswer, rebuild="recover", erase="custom")
# By the UID of each object and series.
_ANSWER_UID_BY_UID = Table("answer-of-uid", str, rebuild="recover", erase="custom")
_ANSWERS_BY_DAY = SecondaryIndex("day-answers", rebuild="recover", erase="custom")


def iterate_virtual_instances(answer: Answer) -> Iterator[VirtualInstance]:
    """Yield the answer KOS, the cards, the hit KOSs, and then the summary image, SR and SEG."""
    study_uid = answer.query.study_uid
    yield VirtualInstance("answer", answer, None, study_uid, answer.kos_series_uid, answer.kos_uid)
    for hit in answer.hits:
        yield VirtualInstance("card", answer, hit, study_uid, answer.card_series_uid, hit.card_uid)
    for hit in answer.hits:
        hit_study_uid = hit.case.study_uid
        yield VirtualInstance("hit", answer, hit, hit_study_uid, hit.kos_series_uid, hit.kos_uid)
    for kind in answer.list_derived_kinds():
        series_uid = answer.derive_series_uid(kind)
        uid = derive_instance_uid(series_uid)
        yield VirtualInstance(kind, answer, None, study_uid, series_uid, uid)


def describe_disclosure(answer: Answer) -> dict[str, object]:
    """Return the fields of the audit record for showing `answer`."""
    shown_uids = list(dict.fromkeys(case.study_uid for case in answer.list_other_cases()))
    return {"study": answer.query.study_uid, "answer": answer.kos_uid, "hits": shown_uids}


def find_virtual_instances(txn: Txn, uid: str) -> list[VirtualInstance]:
    """Return the virtual instances whose series or SOP Instance UID is `uid`."""
    kos_uid = _ANSWER_UID_BY_UID.get(txn, uid)
    if kos_uid is None:
        return []
    instances = iterate_virtual_instances(ANSWERS.require(txn, kos_uid).answer)
    return [instance for instance in instances if uid in (instance.series_uid, instance.uid)]


def save_answer(store: Store, answer: Answer) -> Answer:
    """Store `answer` and return its first stored version. It is written at most once a day."""
    with store.read() as txn:
        stored = ANSWERS.get(txn, answer.kos_uid)
    if stored and stored.last_used_day == _get_current_day():
        return stored.answer
    with store.write(notify=False) as txn:
        return put_answer(txn, answer)


def list_expired_answers(txn: Txn, max_count: int) -> list[str]:
    """Return up to `max_count` KOS UIDs of answers unused for over `ANSWER_RETENTION_DAYS`."""
    last_key = _format_day_key(_get_current_day() - ANSWER_RETENTION_DAYS - 1)
    return list(islice(_ANSWERS_BY_DAY.iterate_range(txn, "", last_key), max_count))


def put_answer(txn: Txn, answer: Answer) -> Answer:
    """Store or renew `answer`. Raises if one of its studies was erased during the search."""
    if stored := ANSWERS.get(txn, answer.kos_uid):
        answer = stored.answer
        _ANSWERS_BY_DAY.remove(txn, _format_day_key(stored.last_used_day), answer.kos_uid)
    else:
        cases = (answer.query, *answer.list_other_cases())
        if not all(STUDIES.has(txn, case.study_uid) for case in cases):
            raise NotReadyError("a study was forgotten during the search; ask again")
        for uid in _collect_uids(answer):
            _ANSWER_UID_BY_UID.put(txn, uid, answer.kos_uid)
    ANSWERS.put(txn, answer.kos_uid, StoredAnswer(answer, _get_current_day()))
    _ANSWERS_BY_DAY.add(txn, _format_day_key(_get_current_day()), answer.kos_uid)
    return answer


def delete_answer(txn: Txn, kos_uid: str) -> None:
    stored = ANSWERS.require(txn, kos_uid)
    for uid in _collect_uids(stored.answer):
        _ANSWER_UID_BY_UID.delete(txn, uid)
    _ANSWERS_BY_DAY.remove(txn, _format_day_key(stored.last_used_day), kos_uid)
    ANSWERS.delete(txn, kos_uid)


def _collect_uids(answer: Answer) -> set[str]:
    instances = iterate_virtual_instances(answer)
    return {uid for instance in instances for uid in (instance.series_uid, instance.uid)}


def _get_current_day() -> int:
    return int(time.time() // _DAY_SECONDS)


def _format_day_key(day: int) -> str:
    return f"{day:07d}"
