"""Cases of format 1, which had one record type for all kinds, decode."""

import msgspec
import pytest

from dicomnode.imaging.model import ImageReference
from dicomnode.models import Case, LesionCase, PetCtCase, SliceCase
from retrieval.geometry import Box

BOX = Box((0, 0, 0), (2, 4, 6))
LOCATION = {
    "study_uid": "1.1",
    "series_uid": "1.2",
    "phase": 1,
    "centre": (1.0, 2.0, 3.0),
    "images": (ImageReference("1.2", "1.3", "1.4"),),
}
NO_PET = {"pet_series_uid": "", "pet_phase": 0, "suv_max": None, "tracer": ""}
PET = {"pet_series_uid": "1.5", "pet_phase": 2, "suv_max": 7.5, "tracer": "FDG"}


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        (
            "lesion",
            {"box": BOX, "site": "liver", **NO_PET},
            LesionCase(**LOCATION, box=BOX, site="liver"),
        ),
        ("study", {"box": None, "site": "lung", **PET}, PetCtCase(**LOCATION, **PET)),
        ("slice", {"box": None, "site": "lung", **PET}, SliceCase(**LOCATION, **PET)),
    ],
)
def test_a_format_1_case_decodes_to_its_type(kind, fields, expected):
    stored = msgspec.msgpack.encode({"kind": kind, **LOCATION, **fields})
    case = msgspec.msgpack.decode(stored, type=Case)
    assert (case, case.kind) == (expected, kind)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(case), type=Case) == case
