import pytest

from dicomnode.annotations.model import Annotation, Mark, MarkTarget
from dicomnode.annotations.targets import find_target_series, find_target_study

FRAME_UIDS = {"ct": "frame", "other": "other frame", "unknown": ""}
STUDY_UIDS = {"image": "image study", "ct": "series study"}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (MarkTarget(series_uid="other", image_uids=("image",)), ["other"]),
        (MarkTarget(series_uid="absent", image_uids=("absent", "image")), ["ct"]),
        (MarkTarget(frame_of_reference_uid="frame"), ["ct", "unknown"]),
        (MarkTarget(series_uid="absent", frame_of_reference_uid="frame"), []),
        (MarkTarget(), []),
    ],
)
def test_series_is_found_by_uid_then_by_image_then_by_frame(target, expected):
    assert find_target_series(target, FRAME_UIDS, lambda *uids: uids == ("ct", "image")) == expected


@pytest.mark.parametrize(
    ("target", "frame_study_uids", "expected"),
    [
        (MarkTarget(series_uid="ct", image_uids=("image",)), [], "image study"),
        (MarkTarget(series_uid="ct", image_uids=("absent",)), [], "series study"),
        (MarkTarget("stated", series_uid="absent"), ["frame study"], "stated"),
        (MarkTarget(segmentation_uid="segmentation"), [], "series study"),
        (MarkTarget(frame_of_reference_uid="frame"), ["frame study"], "frame study"),
        (MarkTarget(frame_of_reference_uid="frame"), ["first", "second"], "own"),
    ],
)
def test_study_is_that_of_the_images(target, frame_study_uids, expected):
    segmentation = Annotation("segmentation", "own", marks=(Mark(MarkTarget(series_uid="ct")),))
    get_annotation, report = {"segmentation": segmentation}.get, Annotation("report", "own")
    study_uid = find_target_study(
        report, Mark(target), get_annotation, STUDY_UIDS.get, lambda *_: frame_study_uids
    )
    assert study_uid == expected
