"""The reference time of DecayCorrection START. The scan starts at 10:00, and SUVbw is 2.0."""

import pytest
from pydicom.uid import ImplicitVRLittleEndian

from tests.imaging.phantoms import join_notes, load_images, make_pet, round_trip, set_attributes
from tests.imaging.test_suv import assert_no_suv, assert_suv, set_per_bed

GE_ADDRESS = (0x0009, "GEMS_PETD_01", 0x0D)
SIEMENS_ADDRESS = (0x0071, "SIEMENS MED PT", 0x22)
MISLEADING_TIMES = {"SeriesTime": "103000", "AcquisitionTime": "103000"}
SUV_AT_HALF_PAST_TEN = 2 * 2 ** (30 / 110)


def add_private_scan_start(images, address, value="20240101100000.00", block=0x10):
    group, creator, offset = address
    for image in images:
        if creator:
            image.add_new((group, block), "LO", creator)
        image.add_new((group, block << 8 | offset), "DT", value)
    return images


@pytest.mark.parametrize(
    ("manufacturer", "address"),
    [
        ("GE MEDICAL SYSTEMS", GE_ADDRESS),
        ("GEMS", GE_ADDRESS),
        ("ge healthcare / MIM Software", GE_ADDRESS),
        ("GE_MEDICAL", (0x0009, None, 0x0D)),
        ("SIEMENS", SIEMENS_ADDRESS),
        ("Siemens Healthineers", (0x0071, None, 0x22)),
    ],
)
@pytest.mark.parametrize("is_implicit_vr", [False, True])
def test_the_private_scan_start_takes_precedence(manufacturer, address, is_implicit_vr):
    images = add_private_scan_start(
        make_pet(Manufacturer=manufacturer, **MISLEADING_TIMES), address
    )
    for image in images if is_implicit_vr else ():
        image.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    assert_suv([round_trip(image) for image in images])
    assert "private scan start" in join_notes(images)


def test_the_private_scan_start_is_found_in_any_block():
    images = make_pet(Manufacturer="GE", **MISLEADING_TIMES)
    add_private_scan_start(images, (0x0009, "GEMS_IDEN_01", 0x0D), "20240101090000")
    assert_suv(add_private_scan_start(images, GE_ADDRESS, block=0x11))


@pytest.mark.parametrize(
    ("manufacturer", "address"),
    [
        ("Philips", GE_ADDRESS),
        ("Generic Image Systems", GE_ADDRESS),
        ("GE", SIEMENS_ADDRESS),
        ("GE", (0x0009, "CTP", 0x0D)),
    ],
)
def test_another_manufacturers_private_element_is_ignored(manufacturer, address):
    images = make_pet(Manufacturer=manufacturer, **MISLEADING_TIMES)
    assert_suv(add_private_scan_start(images, address), SUV_AT_HALF_PAST_TEN)


@pytest.mark.parametrize("private_date", ["20231209", "20231231", "20240102", "19591224"])
def test_a_private_date_that_an_anonymiser_missed_is_replaced(private_date):
    drug = {
        "RadionuclideHalfLife": 78.4 * 3600,
        "RadiopharmaceuticalStartDateTime": "20231229033600",
    }
    images = make_pet(Manufacturer="GE", drug=drug, **MISLEADING_TIMES)
    assert_suv(add_private_scan_start(images, GE_ADDRESS, f"{private_date}100000"))


def test_a_private_scan_start_before_midnight_stays_before_the_acquisition():
    times = {"SeriesTime": "002000", "AcquisitionTime": "002000"}
    images = make_pet(Manufacturer="GE", drug={"RadiopharmaceuticalStartTime": "220000"}, **times)
    assert_suv(add_private_scan_start(images, GE_ADDRESS, "20230606235000"))


@pytest.mark.parametrize("value", ["", "20240101", "20240101000000", "19000101000000"])
def test_a_blanked_private_scan_start_is_ignored(value):
    assert_suv(add_private_scan_start(make_pet(Manufacturer="GE"), GE_ADDRESS, value))


def test_acquisition_time_that_equals_series_time_needs_no_frame_timing():
    images = make_pet(AcquisitionTime="100000.4", FrameReferenceTime=None, ActualFrameDuration=None)
    assert_suv(images)
    assert_suv(set_per_bed(images, AcquisitionTime=("100000", "101000")))


def test_ge_frame_reference_time_needs_no_frame_duration():
    timing = {"AcquisitionTime": "100500", "FrameReferenceTime": 300_000}
    assert_suv(make_pet(Manufacturer="GE", SeriesTime="091000", ActualFrameDuration=None, **timing))


def test_beds_with_one_acquisition_time_count_from_the_first_bed():
    images = make_pet(Manufacturer="GE", SeriesTime="091000")
    assert_suv(set_per_bed(images, FrameReferenceTime=(900_000, 0)))


def test_each_frame_has_its_own_reference_time():
    images = set_per_bed(make_pet(), AcquisitionTime=("100000", "115000"))
    assert load_images(images).voxels[:, 0, 0] == pytest.approx([2, 2, 4, 4], rel=1e-3)


@pytest.mark.parametrize("series_time", ["091000", "113000", None])
@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("AcquisitionTime", None),
        ("FrameReferenceTime", None),
        ("FrameReferenceTime", -1),
        ("ActualFrameDuration", None),
        ("ActualFrameDuration", 0),
    ],
)
def test_series_time_alone_gives_no_suv(series_time, keyword, value):
    assert_no_suv(set_attributes(make_pet(SeriesTime=series_time), **{keyword: value}), keyword)
