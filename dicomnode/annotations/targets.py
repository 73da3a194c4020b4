"""Which study and which series a mark belongs to, in the catalogue, an archive or loose files."""

from collections.abc import Callable, Mapping

from dicomnode.annotations.model import Annotation, Mark, MarkTarget


def find_target_study(
    annotation: Annotation,
    mark: Mark,
    get_annotation: Callable[[str], Annotation | None],
    get_study_uid: Callable[[str], str | None],
    list_frame_studies: Callable[[str, str], list[str]] = lambda *_: [],
) -> str:
    """Return the UID of the study of a mark's images, which need not be that of `annotation`.

    `get_study_uid` takes an instance or series UID. `list_frame_studies(frame_uid, study_uid)`
    returns the studies in a frame of reference that have the patient of `study_uid`: scanners and
    anonymisers reuse frames, so a frame alone never crosses patients.
    """
    target = mark.target
    if (segmentation := get_annotation(target.segmentation_uid)) and segmentation.marks:
        annotation, target = segmentation, segmentation.marks[0].target
    stated_uid = target.study_uid or annotation.study_uid
    if target.image_uids or target.series_uid:
        known_uids = map(get_study_uid, (*target.image_uids[:1], target.series_uid))
        return next(filter(None, known_uids), stated_uid)
    study_uids = list_frame_studies(target.frame_of_reference_uid, annotation.study_uid)
    return study_uids[0] if len(study_uids) == 1 else stated_uid


def find_target_series(
    target: MarkTarget, frame_uids: Mapping[str, str], has_instance: Callable[[str, str], bool]
) -> list[str]:
    """Return the UIDs of the candidate series that may hold the images of `target`.

    `frame_uids` maps each candidate to its Frame of Reference UID, or to "" if that is unknown.
    `has_instance(series_uid, instance_uid)` is called only if `target` names no candidate.
    """
    if target.series_uid in frame_uids:
        return [target.series_uid]
    if image_uids := target.image_uids:
        ends = {image_uids[0], image_uids[-1]}
        return [uid for uid in frame_uids if any(has_instance(uid, end) for end in ends)]
    if target.frame_of_reference_uid and not target.series_uid:
        matching = ("", target.frame_of_reference_uid)
        return [uid for uid, frame_uid in frame_uids.items() if frame_uid in matching]
    return []
