"""The functions that indexing runs in workers.

They import their code only when they run, so the serving process never loads it.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from dicomnode.imaging.model import RetainedPixels, Stack
from dicomnode.indexing.study_input import StoredDescriptors, StudyInput
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import Case, LesionCase
from dicomnode.storage.detections import DetectionResult
from dicomnode.storage.search_indexes import MethodSpec
from dicomnode.storage.study_results import DescribedCase, StudyResult
from dicomnode.storage.tracks import TrackSearch
from dicomnode.tracks.planning import PlannedSearch
from retrieval.geometry import Box, Point


def describe_study(study_input: StudyInput) -> StudyResult:
    from dicomnode.indexing import extraction

    return extraction.extract_study(study_input)


def detect_study(study_input: StudyInput) -> tuple[DetectionResult, StoredDescriptors]:
    from dicomnode.indexing import detecting

    return detecting.detect_study_lesions(study_input)


def describe_box(
    stack: Stack,
    reader: InstanceReader,
    box: Box,
    method_specs: tuple[MethodSpec, ...],
    points_mm: tuple[Point, ...] = (),
) -> DescribedCase:
    from dicomnode.indexing import extraction

    return extraction.extract_box(stack, reader, box, method_specs, points_mm)


def search_lesions(
    searches: Sequence[tuple[PlannedSearch, Stack]],
    targets: Sequence[Stack],
    reader: InstanceReader,
) -> list[TrackSearch]:
    from dicomnode.indexing import track_matching

    return track_matching.run_searches(searches, targets, reader)


def match_drawn_lesion(
    case: LesionCase, source: Stack, targets: Sequence[Stack], reader: InstanceReader
) -> LesionCase | None:
    from dicomnode.indexing import track_matching

    return track_matching.match_drawn_lesion(case, source, targets, reader)


def crop_series(
    series_uid: str, stacks: Sequence[Stack], cases: Sequence[Case], reader: InstanceReader
) -> RetainedPixels:
    from dicomnode.indexing import cropping

    return cropping.crop_series(series_uid, stacks, cases, reader)


def warm_up_worker(method_names: Iterable[str], *, renders_answers: bool = True) -> None:
    """Load the libraries and compiled code for `method_names` before a caller waits for them."""
    import numpy as np

    import retrieval
    from dicomnode import node  # noqa: F401
    from dicomnode.annotations import reader  # noqa: F401
    from dicomnode.indexing import extraction  # noqa: F401
    from dicomnode.rendering.display import Scene
    from dicomnode.rendering.panel import draw_panel
    from retrieval.lesion.grow import grow_mark
    from retrieval.lesion.lung import is_in_lung

    if renders_answers:
        from dicomnode.rendering import card, dicom_objects  # noqa: F401

        dicom_objects.load_iod_tables()
    volume = retrieval.Volume(np.zeros((16, 16, 16), np.int16), np.eye(4)[[2, 1, 0, 3]])
    box = retrieval.Box((4, 4, 4), (12, 12, 12))
    is_in_lung(volume, box)
    grow_mark(volume, [box.centre])
    retrieval.identify_site(volume, box)
    with suppress(retrieval.NoOutlineError):
        retrieval.segment_lesion(volume, [box.low, box.high])
    draw_panel(Scene(volume, None, LesionCase("", "", 0, box.centre, (), box)), 128)
    for name in method_names:
        if retrieval.METHODS[name].kind == "lesion":
            retrieval.method(name).describe(volume, box)
