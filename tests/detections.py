"""Stores detections as the detection job does, so that a test needs no detector."""

from dicomnode.storage.detections import DETECTIONS, Detection, StudyDetections
from dicomnode.storage.job_queue import enqueue_job


def create_detection(images, box, score=0.9, **fields):
    fields = {"is_above_threshold": True, "side": "right", "lobe": "upper"} | fields
    return Detection(str(images[0].SeriesInstanceUID), 0, box, score, **fields)


def store_detections(store, study_uid, detections):
    with store.write() as txn:
        DETECTIONS.put(txn, study_uid, StudyDetections("test", "", tuple(detections)))
        enqueue_job(txn, "study", study_uid, triggers_rules=False)
