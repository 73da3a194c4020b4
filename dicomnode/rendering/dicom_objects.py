"""Builds the DICOM objects of an answer. Each is in one study, and identifies no other patient.

The same arguments give the same bytes. highdicom never sees a patient attribute: it rejects some
values that archives hold, drops the issuers, and prints names in its warnings.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from highdicom import ko, sc
from PIL.Image import Image
from pydicom import Dataset
from pydicom.sr.coding import Code

from dicomnode.dicom.building import add_file_meta, build_dataset
from dicomnode.dicom.provenance import CARD_CLASS, KOS_CLASS, MANUFACTURER, derive_instance_uid
from dicomnode.imaging.model import ImageReference
from dicomnode.models import DISCLAIMER, Answer, Hit, LesionCase
from dicomnode.rendering import track_wording, wording
from dicomnode.rendering.content import CodedEntry, build_code_sequence, build_sop_reference
from dicomnode.rendering.header import (
    REQUIRED_KEYWORDS,
    copy_patient_and_study,
    replace_control_characters,
    to_long_string,
)

# Other titles tell an archive to hide or delete the selected images.
_OF_INTEREST = Code("113000", "DCM", "Of Interest")
_SOURCE_IMAGE = CodedEntry("121322", "DCM", "Source image for image processing operation")
_REPLACED_REPORT = CodedEntry("121360", "DCM", "Replaced report")

# High, so that viewers list these series after the scanner's.
_ANSWER_SERIES_NUMBER, _CARD_SERIES_NUMBER, _HIT_SERIES_NUMBER = 9001, 9002, 9003
_SUMMARY_SERIES_NUMBER = 9000  # the first of an answer's series
_MAX_LONG_TEXT_BYTES = 10_240
PLACEHOLDER_UID = "2.25.0"

# highdicom takes these optional attributes from the clock and from its own version.
_VOLATILE_KEYWORDS = (
    "InstanceCreationDate",
    "InstanceCreationTime",
    "DateOfSecondaryCapture",
    "TimeOfSecondaryCapture",
    "ContributingEquipmentSequence",
)


def build_hit_kos(answer: Answer, hit: Hit, header: Dataset) -> Dataset:
    """Return the KOS that selects a hit's images. `header` is of an image in the hit's study."""
    lines = [
        f"{wording.format_rank(answer, hit)} in a search: {wording.format_closeness(hit)}.",
        f"{wording.format_method(answer)}. Case {hit.case_code}.",
    ]
    identity = build_identity_arguments(
        hit.kos_series_uid, _HIT_SERIES_NUMBER, hit.kos_uid, hit.rank
    )
    kos = _build_kos(identity, lines, hit.case.images)
    return file_in_study(kos, header, answer, "Found as a similar case")


def build_answer_kos(answer: Answer, header: Dataset) -> Dataset:
    """Return the KOS that selects the query image, then the cards in rank order.

    `header` is of an image in the query study. A KOS has no attribute for a predecessor and may
    not reference another KOS, so its text names the KOS that it replaces. A reference to the prior
    would require a copy of the KOS in that study (PS3.3 C.17.6.2.1), so the text names the prior's
    image, and the last selection is the summary, which shows it.
    """
    title = format_series_title(answer, "Similar cases")
    lines = [
        title,  # first, since viewers label a KOS with the start of its text
        f"{wording.REPLACES} That was {answer.replaces}." if answer.replaces else "",
        track_wording.format_answer_comparison(answer),
        _cite_prior_image(answer.prior.case) if answer.prior else "",
        wording.format_caution(answer),
        *(f"{hit.rank}. {track_wording.format_hit_course(hit)}" for hit in answer.hits),
        f"{wording.format_method(answer)}.",
    ]
    cards = [
        ImageReference(answer.card_series_uid, CARD_CLASS, hit.card_uid) for hit in answer.hits
    ]
    if answer.prior:
        series_uid = answer.derive_series_uid("summary")
        cards.append(ImageReference(series_uid, CARD_CLASS, derive_instance_uid(series_uid)))
    identity = build_identity_arguments(
        answer.kos_series_uid, _ANSWER_SERIES_NUMBER, answer.kos_uid, 1
    )
    kos = _build_kos(identity, lines, [*answer.query.images[:1], *cards])
    return file_in_study(kos, header, answer, title)


def _get_shown_image(case: LesionCase) -> ImageReference:
    return case.marked_image or case.images[0]


def _cite_prior_image(case: LesionCase) -> str:
    image = _get_shown_image(case)
    frame = "" if image.frame is None else f", frame {image.frame},"
    return f"The prior is image {image.sop_instance_uid}{frame} of study {case.study_uid}."


def build_card_instance(answer: Answer, hit: Hit, picture: Image, header: Dataset) -> Dataset:
    """Return `picture` as a Secondary Capture. `header` is of an image in the query study."""
    identity = build_identity_arguments(
        answer.card_series_uid, _CARD_SERIES_NUMBER, hit.card_uid, hit.rank
    )
    comment = f"{wording.format_rank(answer, hit)}: {track_wording.format_hit_course(hit)}"
    card = _build_secondary_capture(answer, identity, picture, [comment])
    card.DerivationDescription = f"This study beside a similar case. {DISCLAIMER}"
    title = format_series_title(answer, f"Similar cases, {_name_patients(answer.hits)}, derived")
    return file_in_study(card, header, answer, title)


def build_summary_instance(answer: Answer, picture: Image, header: Dataset) -> Dataset:
    """Return `picture` as a Secondary Capture. `header` is of an image in the query study."""
    series_uid = answer.derive_series_uid("summary")
    identity = build_identity_arguments(
        series_uid, _SUMMARY_SERIES_NUMBER, derive_instance_uid(series_uid), 1
    )
    lines = wording.list_summary_lines(answer, track_wording.format_answer_comparison(answer))
    summary = _build_secondary_capture(answer, identity, picture, lines)
    content = "its prior and its close cases" if answer.prior else "its close cases"
    summary.DerivationDescription = f"This study with {content}. {DISCLAIMER}"
    if answer.prior:
        _reference_prior(summary, answer.prior.case)
    hits = wording.list_close_hits(answer)
    prefix = f"Summary, {_name_patients(hits)}, derived" if hits else "Summary, derived"
    return file_in_study(summary, header, answer, format_series_title(answer, prefix))


def _reference_prior(summary: Dataset, case: LesionCase) -> None:
    """Reference the prior's image, and the series and study in which to find it."""
    image = _get_shown_image(case)
    source = build_sop_reference(image.sop_class_uid, image.sop_instance_uid)
    if image.frame is not None:
        source.ReferencedFrameNumber = image.frame
    source.PurposeOfReferenceCodeSequence = build_code_sequence(_SOURCE_IMAGE)
    summary.SourceImageSequence = [source]
    summary.RelatedSeriesSequence = [
        build_dataset(
            StudyInstanceUID=case.study_uid,
            SeriesInstanceUID=image.series_uid,
            PurposeOfReferenceCodeSequence=[],
        )
    ]


def _name_patients(hits: Sequence[Hit]) -> str:
    return "same patient" if all(hit.same_patient for hit in hits) else "OTHER PATIENTS"


def _build_secondary_capture(
    answer: Answer, identity: dict[str, Any], picture: Image, comment_lines: list[str]
) -> Dataset:
    image = sc.SCImage(
        np.asarray(picture.convert("RGB")),
        photometric_interpretation="RGB",
        coordinate_system="PATIENT",
        patient_orientation=("L", "P"),  # a required argument, though a card has no orientation
        study_instance_uid=PLACEHOLDER_UID,
        **identity,
    )
    encoded_comment = _join_lines(comment_lines).encode()[:_MAX_LONG_TEXT_BYTES]
    image.ImageType, image.ConversionType = ["DERIVED", "SECONDARY"], "WSD"
    image.ImageComments = encoded_comment.decode(errors="ignore")
    image.ImageLaterality, image.PatientOrientation = "U", []
    image.BurnedInAnnotation = "YES"  # so that de-identifying exports omit it
    if answer.replaces:
        replaced = build_sop_reference(KOS_CLASS, answer.replaces)
        replaced.PurposeOfReferenceCodeSequence = build_code_sequence(_REPLACED_REPORT)
        image.ReferencedInstanceSequence = [replaced]
    return image


def _join_lines(lines: list[str]) -> str:
    return "\r\n".join(replace_control_characters(line) for line in lines if line)


def load_iod_tables() -> None:
    """Make highdicom parse its tables of the standard, which delays its first object by 0.2 s."""
    image = ImageReference(PLACEHOLDER_UID, CARD_CLASS, PLACEHOLDER_UID)
    _build_kos(build_identity_arguments(PLACEHOLDER_UID, 1, PLACEHOLDER_UID, 1), [], [image])


def format_series_title(answer: Answer, prefix: str) -> str:
    return f"{prefix}{' (updated)' if answer.replaces else ''}: {wording.format_subject(answer)}"


def build_identity_arguments(
    series_uid: str, series_number: int, uid: str, number: int
) -> dict[str, Any]:
    """Return the arguments that identify an instance to any highdicom constructor."""
    series = {"series_instance_uid": series_uid, "series_number": series_number}
    return series | {
        "sop_instance_uid": uid,
        "instance_number": number,
        "manufacturer": MANUFACTURER,
    }


def build_placeholder_image(image: ImageReference) -> Dataset:
    """Return what highdicom reads of a referenced `image`, with no patient or study."""
    placeholder = build_dataset(
        StudyInstanceUID=PLACEHOLDER_UID,
        # A stored UID may hold several values, which highdicom rejects.
        SeriesInstanceUID=image.series_uid.partition("\\")[0],
        SOPClassUID=image.sop_class_uid,
        SOPInstanceUID=image.sop_instance_uid.partition("\\")[0],
        Rows=None,  # without Rows and Columns, a content item is COMPOSITE and not IMAGE
        Columns=None,
    )
    for keyword in REQUIRED_KEYWORDS:
        placeholder.setdefault(keyword, None)
    return placeholder


def _build_kos(
    identity: dict[str, Any], lines: list[str], images: Sequence[ImageReference]
) -> Dataset:
    references = list(map(build_placeholder_image, images))
    text = _join_lines([*lines, DISCLAIMER])
    content = ko.KeyObjectSelection(_OF_INTEREST, references, description=text)
    kos = ko.KeyObjectSelectionDocument(references, content, **identity)
    kos.ContinuityOfContent = "SEPARATE"  # highdicom's default joins the items as one sentence
    for item, image in zip(kos.ContentSequence[1:], images, strict=True):
        del item.ConceptNameCodeSequence  # TID 2010 allows no Purpose of Reference
        if image.frame is not None:
            item.ReferencedSOPSequence[0].ReferencedFrameNumber = image.frame
    return kos


def file_in_study(instance: Dataset, header: Dataset, answer: Answer, title: str) -> Dataset:
    """Give `instance` the patient and study of `header`, and the date and time of `answer`."""
    for keyword in _VOLATILE_KEYWORDS:
        instance.pop(keyword, None)
    instance.update(copy_patient_and_study(header))
    for study in instance.get("CurrentRequestedProcedureEvidenceSequence", ()):
        study["StudyInstanceUID"] = instance["StudyInstanceUID"]
    instance.SeriesDescription = to_long_string(title)
    instance.SeriesDate = instance.ContentDate = f"{answer.made:%Y%m%d}"
    instance.SeriesTime = instance.ContentTime = f"{answer.made:%H%M%S}"
    return add_file_meta(instance)
