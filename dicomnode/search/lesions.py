"""The stored lesions, as `dicomnode lesions` lists them."""

from collections.abc import Iterator
from typing import Any

from dicomnode.labels.outcomes import get_outcome
from dicomnode.models import LesionCase
from dicomnode.storage import cases
from dicomnode.storage.cases import IndexedCase, StudyCaseIds, compute_lesion_uid
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import TrackUidCache


def iterate_lesions(store: Store, study_uid: str = "") -> Iterator[dict[str, Any]]:
    """Yield the lesions of one study or of all, each study's confirmed ones first."""
    track_uids = TrackUidCache()

    def describe_lesions(txn: Txn, ids: StudyCaseIds) -> list[dict[str, Any]]:
        return [
            _describe_lesion(txn, cases.get_indexed_case(txn, i), track_uids)
            for i in ids.lesions + ids.detections
        ]

    if study_uid:
        with store.read() as txn:
            studies = iter([describe_lesions(txn, cases.get_study_case_ids(txn, study_uid))])
    else:
        studies = cases.STUDY_CASE_IDS.map_values(store.read, describe_lesions)
    return (lesion for lesions in studies for lesion in lesions)


def serialise_lesion_values(case: LesionCase) -> dict[str, Any]:
    """Return a lesion's location and measurements, rounded, as JSON values."""
    measurements, metabolic_mm3 = case.measurements, case.metabolic_volume_mm3
    return {
        "box": [round(mm, 2) for mm in (*case.box.low, *case.box.high)],
        "site": case.site,
        "side": case.side,
        "lobe": case.lobe,
        "long_axis_mm": measurements and round(measurements.long_axis_mm, 1),
        "volume_mm3": measurements and round(measurements.volume_mm3, 1),
        "score": case.score and round(case.score, 3),
        "suv_max": case.suv_max and round(case.suv_max, 2),
        "metabolic_volume_mm3": metabolic_mm3 and round(metabolic_mm3, 1),
    }


def _describe_lesion(txn: Txn, entry: IndexedCase, track_uids: TrackUidCache) -> dict[str, Any]:
    assert entry.case.kind == "lesion"
    outcome = get_outcome(txn, entry)
    return {
        "uid": compute_lesion_uid(entry),
        "study": entry.case.study_uid,
        "source": entry.case.source,
        "confirmed": entry.case.confirmed,
        **serialise_lesion_values(entry.case),
        "track": track_uids.get_track_uid(txn, entry),
        "outcome": outcome and outcome.to_json(),
    }
