"""Factories for cases, hits and answers, so that rendering is tested without a node."""

from copy import replace
from datetime import datetime

from dicomnode.models import (
    Answer,
    Hit,
    Label,
    LesionCase,
    LesionMeasurements,
    PackedMask,
    PetCtCase,
)
from dicomnode.synthetic.datasets import derive_uid
from retrieval.lesion.outline.measurement import measure_mask

FINDING = Label("Solid nodule", "finding", "lesion")


def make_lesion(box, **fields):
    return replace(LesionCase("1.2", "1.2.3", 0, box.centre, (), box, "lung"), **fields)


def make_outlined_lesion(volume, mask, density="solid", margin="smooth", **fields):
    outline = measure_mask(volume, mask)
    values = outline.long_axis_mm, outline.short_axis_mm, outline.volume_mm3, outline.mean_hu
    measurements = LesionMeasurements(*values, True, outline.long_axis_ends_mm, density, margin)
    packed = PackedMask.from_volume(outline.mask)
    return make_lesion(outline.box, measurements=measurements, outline=packed, **fields)


def make_petct(centre, **fields):
    return PetCtCase("1.2", "1.2.3", 0, centre, (), **fields)


def make_hit(case, rank=1, **fields):
    uids = [derive_uid(rank, part) for part in ("series", "kos", "card")]
    default = Hit(rank, 0.1 * rank, 0.993, case, "K7M2-9QXD", False, FINDING, FINDING, *uids)
    return replace(default, **{"is_close": None} | fields)  # by default, `closeness` decides


def make_answer(query, *hits, **fields):
    uids = [derive_uid(part) for part in ("series", "kos", "cards")]
    made = datetime(2025, 3, 4, 5, 6, 7)
    return replace(Answer(query, "comb", hits, *uids, made, has_summary=True), **fields)
