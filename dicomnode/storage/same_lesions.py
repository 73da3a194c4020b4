"""Whether lesions in two series of a study are at one location."""

from dicomnode.storage.catalogue import SERIES
from dicomnode.storage.tables import Txn
from retrieval.geometry import Box

_MIN_IOU = 0.25  # of one lesion's boxes in two reconstructions or phases


def is_same_location(txn: Txn, first: tuple[str, Box], second: tuple[str, Box]) -> bool:
    """Return whether two pairs of series UID and box overlap in one frame of reference."""
    return first[1].iou(second[1]) >= _MIN_IOU and share_frame(txn, first[0], second[0])


def share_frame(txn: Txn, *series_uids: str) -> bool:
    """Return whether the patient coordinates of these series are comparable."""
    rows = (SERIES.get(txn, uid) for uid in series_uids)
    frame_uids = {row.attributes.get("FrameOfReferenceUID", "") if row else "" for row in rows}
    return len(set(series_uids)) == 1 or (len(frame_uids) == 1 and "" not in frame_uids)
