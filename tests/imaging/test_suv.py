"""Every way that scanners encode SUV. Unless a test states otherwise, 2.0 is expected."""

import highdicom
import numpy as np
import pytest

from dicomnode.dicom.building import build_dataset
from dicomnode.imaging.series import assemble_series
from dicomnode.rendering.content import CodedEntry, build_code_sequence
from dicomnode.synthetic.datasets import derive_uid
from tests.imaging.phantoms import (
    ENHANCED_PET,
    LEGACY_PET,
    assemble_stack,
    copy_with_new_uids,
    join_notes,
    list_problems,
    load_all_volumes,
    load_images,
    make_enhanced,
    make_pet,
    number_instances,
    round_trip,
    set_attributes,
)

TIME, DATE_TIME = "RadiopharmaceuticalStartTime", "RadiopharmaceuticalStartDateTime"
SCAN_AT_0100 = {"SeriesTime": "010000", "AcquisitionTime": "010000"}
ZIRCONIUM_S = 78.4 * 3600
SLOPE_FOR_SUV_2 = {"RescaleSlope": "0.0004"}


def assert_suv(images, expected=2.0):
    assert not list_problems(images)
    assert load_images(images).voxels == pytest.approx(expected, rel=1e-3)


def assert_no_suv(images, keyword):
    [problem] = list_problems(images)
    assert keyword in problem
    assert not assemble_series(images).stacks


def set_per_bed(images, **attributes):
    """Give the first half of the slices the first value of each pair, and the rest the second."""
    half = len(images) // 2
    for bed, part in enumerate((images[:half], images[half:])):
        set_attributes(part, **{keyword: pair[bed] for keyword, pair in attributes.items()})
    return images


def add_philips_factors(images, **elements):
    for image in images:
        for element, factor in elements.items():
            image.add_new(0x70530000 + int(element[1:], 16), "UN", f"{factor:<8}".encode())
    return images


def test_activity_is_divided_by_the_decayed_dose_per_gram():
    assert_suv(make_pet())
    assert "70 kg" in join_notes(make_pet())
    assert "uptake time 110.0 min" in join_notes(make_pet())


@pytest.mark.parametrize(
    "drug",
    [
        {TIME: "231000"},
        {TIME: "2310"},
        {TIME: None, DATE_TIME: "20231231231000"},
        {TIME: None, DATE_TIME: "20231231230959.999999"},
        {TIME: None, DATE_TIME: "20230614231000"},
        {TIME: None, DATE_TIME: "20240101231000"},
        {TIME: "231000", DATE_TIME: "20250505231000"},
        {TIME: "231000", DATE_TIME: "20240101000000"},
        {TIME: "231000", DATE_TIME: "20231231"},
    ],
    ids=str,
)
def test_an_injection_before_midnight_is_used_whatever_its_date(drug):
    assert_suv(make_pet(drug=drug, **SCAN_AT_0100))


def test_a_scan_without_any_date_uses_the_time_of_day():
    undated = dict.fromkeys(("StudyDate", "SeriesDate", "AcquisitionDate"), "")
    assert_suv(make_pet(drug={TIME: "231000"}, **undated, **SCAN_AT_0100))


@pytest.mark.parametrize(
    ("drug", "zone"),
    [
        ({TIME: None, DATE_TIME: "20240101071000+0000"}, "+0100"),
        ({TIME: None, DATE_TIME: "20240101081000-0500"}, None),
        ({TIME: "081000", DATE_TIME: "20240101061000+0000"}, None),
        ({TIME: None, DATE_TIME: "20240101081000"}, "+0530"),
    ],
)
def test_times_are_converted_to_one_time_zone(drug, zone):
    assert_suv(make_pet(drug=drug, TimezoneOffsetFromUTC=zone))


def test_a_long_lived_tracer_keeps_its_whole_days():
    drug = {"RadionuclideHalfLife": ZIRCONIUM_S, TIME: "033600", DATE_TIME: "20231229033600"}
    assert_suv(make_pet(drug=drug))
    assert_no_suv(make_pet(drug=drug | {DATE_TIME: None}), DATE_TIME)


def test_an_injection_after_the_scan_is_a_problem():
    assert_no_suv(make_pet(drug={TIME: "103000"}), TIME)


def test_values_corrected_to_the_injection_need_no_times():
    assert_suv(
        make_pet(DecayCorrection="ADMIN", drug={TIME: None, "RadionuclideHalfLife": None}), 1.0
    )


def test_without_decay_correction_each_slice_decays_by_its_own_time():
    images = set_per_bed(make_pet(DecayCorrection="NONE"), AcquisitionTime=("095900", "114900"))
    assert load_images(images).voxels[:, 0, 0] == pytest.approx([2, 2, 4, 4], rel=1e-3)


def test_a_scan_that_runs_past_midnight_without_dates_keeps_its_order():
    images = make_pet(
        DecayCorrection="NONE", AcquisitionDate=None, SeriesTime="230000", drug={TIME: "2111"}
    )
    set_per_bed(images, AcquisitionTime=("230000", "005000"))
    assert load_images(images).voxels[:, 0, 0] == pytest.approx([2, 2, 4, 4], rel=1e-3)


@pytest.mark.parametrize("series_time", ["091000", "100000", "153000", None])
@pytest.mark.parametrize(
    ("manufacturer", "offsets_ms"),
    [("SIEMENS", (60_000, 660_000)), ("Philips", (60_000, 660_000)), ("GEMS", (0, 600_000))],
)
def test_all_beds_share_one_reference_time_even_if_series_time_is_rewritten(
    series_time, manufacturer, offsets_ms
):
    beds = {"AcquisitionTime": ("100000", "101000"), "FrameReferenceTime": offsets_ms}
    assert_suv(set_per_bed(make_pet(SeriesTime=series_time, Manufacturer=manufacturer), **beds))


def test_the_scan_start_is_computed_from_a_later_bed():
    assert_suv(make_pet(SeriesTime="153000", AcquisitionTime="101000", FrameReferenceTime=660_000))


@pytest.mark.parametrize("value", [None, "", 0])
def test_no_weight_or_dose_is_ever_assumed(value):
    assert_no_suv(make_pet(PatientWeight=value), "PatientWeight")
    for keyword in ("RadionuclideTotalDose", "RadionuclideHalfLife"):
        assert_no_suv(make_pet(drug={keyword: value}), keyword)


def test_no_time_or_convention_is_ever_assumed():
    assert_no_suv(make_pet(drug={TIME: None}), TIME)
    assert_no_suv(make_pet(SeriesTime=None, AcquisitionTime=None), "SeriesTime")
    assert_no_suv(make_pet(DecayCorrection=None), "DecayCorrection")
    assert_no_suv(make_pet(DecayCorrection="NONE", ActualFrameDuration=None), "ActualFrameDuration")
    assert_no_suv(make_pet(Units=None), "Units")
    assert_no_suv(set_per_bed(make_pet(), PatientWeight=(70, 80)), "PatientWeight differs")


def test_a_value_in_the_only_possible_unit_is_read_so_and_noted():
    images = make_pet(PatientWeight=70_000, drug={"RadionuclideTotalDose": 350})
    assert_suv(images)
    assert "PatientWeight 70000 is read as grams" in join_notes(images)
    assert "RadionuclideTotalDose 350 is read as MBq" in join_notes(images)
    assert_no_suv(make_pet(drug={"RadionuclideTotalDose": 350_000}), "RadionuclideTotalDose")


def test_philips_counts_are_scaled_by_their_private_factors():
    assert_suv(add_philips_factors(make_pet(Units="CNTS", PatientWeight=None), x1000=0.0004))
    assert_suv(add_philips_factors(make_pet(Units="CNTS", RescaleSlope=0.5), x1000=0, x1009=2))
    assert_no_suv(make_pet(Units="CNTS"), "(7053,1000)")
    assert_no_suv(add_philips_factors(make_pet(Units="CNTS"), x1000=0, x1009=0), "(7053,1009)")


def test_another_makers_element_is_not_taken_for_philips_factor():
    images = add_philips_factors(make_pet(Units="CNTS"), x1000=0.0004)
    for image in images:
        image.add_new(0x70530010, "LO", "ANOTHER MAKER")
    assert_no_suv(images, "CNTS")


def test_counts_per_second_have_no_suv_even_if_calibrated():
    assert_no_suv(make_pet(Units="CPS", CorrectedImage=["DECY", "ATTN", "DCAL"]), "Units is CPS")


def test_philips_suv_factor_is_used_only_for_body_weight():
    assert_no_suv(
        add_philips_factors(make_pet(Units="CNTS", SUVType="LBM"), x1000=0.0003), "(7053,1009)"
    )
    assert_suv(add_philips_factors(make_pet(Units="CNTS", SUVType="LBM"), x1000=0.0003, x1009=1))


def add_unit_mapping(images, keyword, unit, slope=0.0004):
    code = build_dataset(**{keyword: unit}, CodingSchemeDesignator="UCUM")
    mapping = build_dataset(
        RealWorldValueSlope=slope, RealWorldValueIntercept=0.0, MeasurementUnitsCodeSequence=[code]
    )
    for image in images:
        image.RealWorldValueMappingSequence = [
            *image.get("RealWorldValueMappingSequence", []),
            mapping,
        ]
    return images


@pytest.mark.filterwarnings("ignore:Invalid value for VR UR")
@pytest.mark.parametrize("units", [None, "GML"])
@pytest.mark.parametrize(
    ("keyword", "unit", "lean_mass_kg"),
    [
        ("CodeValue", "g/ml{SUVlbm}", 57.8),
        ("CodeValue", "{SUVlbm}g/ml", 57.8),
        ("LongCodeValue", "g/ml{SUVlbm(James128)}", 56.52),
        ("URNCodeValue", "g/ml{SUVlbm(Janma)}", 55.857),
    ],
)
def test_a_unit_is_read_from_any_code_value_attribute(keyword, unit, lean_mass_kg, units):
    images = make_pet(
        Units=units, RescaleType="GML", PatientSex="M", PatientSize=1.75, **SLOPE_FOR_SUV_2
    )
    assert_suv(add_unit_mapping(images, keyword, unit), 2 * 70 / lean_mass_kg)


def test_an_unknown_suv_type_in_a_mapping_is_not_taken_for_body_weight():
    images = make_pet(Units=None, RescaleType="GML", **SLOPE_FOR_SUV_2)
    assert_no_suv(add_unit_mapping(images, "LongCodeValue", "g/ml{SUVlbm(Hume)}"), "SUVType")


def test_of_several_mappings_the_one_for_body_weight_is_used():
    images = add_unit_mapping(make_pet(Units=None), "CodeValue", "g/ml{SUVlbm}", slope=0.0003)
    assert_suv(add_unit_mapping(images, "CodeValue", "g/ml{SUVbw}"))


@pytest.mark.parametrize("suv_type", ["BW", "", None])
def test_suv_by_body_weight_is_taken_as_it_is(suv_type):
    assert_suv(make_pet(Units="GML", SUVType=suv_type, PatientWeight=None, **SLOPE_FOR_SUV_2))


@pytest.mark.parametrize("size", [1.75, 175])
@pytest.mark.parametrize(
    ("units", "suv_type", "sex", "divisor"),
    [
        ("GML", "LBM", "M", 57.8),
        ("GML", "LBM", "F", 51.22),
        ("GML", "LBMJAMES128", "M", 56.52),
        ("GML", "LBMJAMES128", "O", 53.87),
        ("GML", "LBMJANMA", "M", 55.857),
        ("GML", "LBMJANMA", "F", 45.197),
        ("GML", "IBW", "M", 72.38),
        ("GML", "IBW", "F", 66.43),
        ("CM2ML", "BSA", "", 18.481),
    ],
)
def test_other_kinds_of_suv_are_turned_into_body_weight(units, suv_type, sex, divisor, size):
    images = make_pet(
        Units=units, SUVType=suv_type, PatientSex=sex, PatientSize=size, **SLOPE_FOR_SUV_2
    )
    assert_suv(images, 2 * 70 / divisor)


def test_lean_mass_needs_height_and_sex():
    assert_no_suv(make_pet(Units="GML", SUVType="LBM"), "PatientSize")
    assert_no_suv(make_pet(Units="GML", SUVType="LBM", PatientSize=69), "PatientSize")
    assert_no_suv(
        make_pet(Units="GML", SUVType="LBM", PatientSize=1.75, PatientSex=""), "PatientSex"
    )
    assert_no_suv(make_pet(Units="GML", SUVType="BSA", PatientSize=1.75), "SUVType")


@pytest.mark.parametrize("units", ["PROPCNTS", "PROPCPS", "1CM"])
def test_units_that_have_no_suv_are_a_problem(units):
    assert_no_suv(make_pet(Units=units), units)


@pytest.mark.parametrize(
    "attributes",
    [
        {"CorrectedImage": ["DECY"]},
        {"CorrectedImage": ["DECY"], "Units": "PROPCPS", "PatientWeight": None},
        {"Units": "PROPCNTS", "SeriesDescription": "PET_WB_NAC"},
        {"CorrectedImage": "", "SeriesDescription": "WB Uncorrected"},
        {"SeriesType": ["WHOLE BODY", "REPROJECTION"]},
    ],
    ids=str,
)
def test_an_uncorrected_or_projected_pet_is_skipped_without_a_problem(attributes):
    assembly = assemble_series(make_pet(**attributes))
    assert not assembly.stacks
    assert [note.problem for note in assembly.notes] == [False]


def test_a_pet_that_lists_no_corrections_is_read_and_noted():
    assert_suv(make_pet(CorrectedImage=""))
    assert "CorrectedImage is empty" in join_notes(make_pet(CorrectedImage=""))


def test_a_dynamic_scan_is_one_volume_for_each_time():
    early = make_pet(SeriesType=["DYNAMIC", "IMAGE"], drug={TIME: "100010"})
    timing = {"AcquisitionTime": "105000", "FrameReferenceTime": 3_060_000}
    late = number_instances(copy_with_new_uids(early, "late", RescaleSlope=3, **timing), first=5)
    for image in late:
        image.ImageIndex = image.InstanceNumber
    assert [v.voxels.max() for v in load_all_volumes(late + early)] == pytest.approx(
        [1, 3], rel=2e-3
    )


def test_legacy_converted_pet_as_highdicom_writes_it():
    beds = {"AcquisitionTime": ("100000", "101000"), "FrameReferenceTime": (60_000, 660_000)}
    images = [round_trip(image) for image in set_per_bed(make_pet(), **beds)]
    multi_frame = highdicom.legacy.LegacyConvertedEnhancedPETImage(
        images,
        series_instance_uid=derive_uid("s"),
        series_number=9,
        sop_instance_uid=derive_uid("i"),
        instance_number=1,
    )
    assert multi_frame.SOPClassUID == LEGACY_PET
    assert_suv([round_trip(multi_frame)])


@pytest.mark.parametrize(("units", "slope"), [("Bq/ml", 1.0), ("g/ml{SUVbw}", 0.0004)])
def test_enhanced_pet_is_read_by_its_real_world_mapping(units, slope):
    drug = {TIME: None, DATE_TIME: "20240101081000", "RadionuclideTotalDose": 350}
    multi_frame = make_enhanced(
        make_pet(drug=drug, RescaleSlope=7, SeriesTime="090000"), ENHANCED_PET, [2, 0, 3, 1]
    )
    set_attributes(
        [multi_frame], Units=None, DecayCorrection=None, CorrectedImage=None, DecayCorrected="YES"
    )
    set_attributes(
        [multi_frame], AttenuationCorrected="YES", DecayCorrectionDateTime="20240101100000"
    )
    mapping = build_dataset(
        RealWorldValueSlope=slope,
        RealWorldValueIntercept=0.0,
        MeasurementUnitsCodeSequence=build_code_sequence(CodedEntry(units, "UCUM", units)),
    )
    multi_frame.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence = [mapping]
    assert_suv([round_trip(multi_frame)])
    assert not assemble_series(set_attributes([multi_frame], AttenuationCorrected="NO")).stacks


@pytest.mark.parametrize(
    ("code", "name", "tracer"),
    [
        ("C-B1031", "", "FDG"),
        ("Y-X1743", "", "FDG"),
        (None, "FDG -- fluorodeoxyglucose", "FDG"),
        (None, "[18F]fdg", "FDG"),
        (None, "Fludeoxyglucose F 18", "FDG"),
        (None, "Fluordesoxyglukose", "FDG"),
        (None, "2-deoxy-2-[18F]fluoro-D-glucose", "FDG"),
        (None, "Ga68-PSMA-11", "PSMA"),
        (None, "Batch 7 for Synthetic^Case007", "OTHER"),
        (None, "Unknown", ""),
        (None, None, ""),
    ],
)
def test_a_tracer_name_is_normalised(code, name, tracer):
    codes = code and build_code_sequence(CodedEntry(code, "SRT", "Tracer"))
    drug = {"RadiopharmaceuticalCodeSequence": codes, "Radiopharmaceutical": name}
    assert assemble_stack(make_pet(drug=drug)).tracer == tracer


def test_an_unnamed_tracer_that_is_not_fluorine_cannot_be_fdg():
    drug = {"RadiopharmaceuticalCodeSequence": None, "Radiopharmaceutical": None}
    assert assemble_stack(make_pet(drug=drug | {"RadionuclideHalfLife": 4057.7})).tracer == "OTHER"
    gallium = {"RadionuclideCodeSequence": [build_dataset(CodeMeaning="^68^Gallium")]}
    assert assemble_stack(make_pet(drug=drug | gallium)).tracer == "OTHER"


def test_suv_is_always_floating_point():
    assert load_images(make_pet(Units="GML")).voxels.dtype == np.float32


@pytest.mark.parametrize(("day", "time_of_day"), [("20200102", "233000"), ("20200103", "010000")])
def test_a_series_time_rewritten_far_later_does_not_move_the_scan_by_a_day(day, time_of_day):
    images = make_pet(
        SeriesDate=day, SeriesTime=time_of_day, AcquisitionDate=None, AcquisitionTime="100000"
    )
    assert load_images(images).voxels.max() == pytest.approx(2.0, abs=1e-3)


def test_a_frame_of_no_duration_stands_for_its_start():
    images = make_pet(DecayCorrection="NONE", ActualFrameDuration=0, AcquisitionTime="100000")
    assert load_images(images).voxels.max() == pytest.approx(2.0)
