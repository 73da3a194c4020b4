"""Which names and codes make a lesion."""

import pytest

from dicomnode.annotations.model import MarkTarget
from dicomnode.annotations.semantics import ConceptCode, MarkDescription

TUMOURS = """GTV, GTVp, GTV-1, gtv_n2, GTV_70Gy, GTV_Lung, Lung_GTV, GTV oral cavity, Tumor, Met 3,
LiverMet, Lung-Met, Nodule 8mm, sub-solid nodule, LN, LN 4R, Lymph node 2, Lungentumor, Tumeur,
Lésion 1, Lebermetastase, Raumforderung, Nódulo, GTV 1+2, Опухоль, 肺结节"""
OTHERS = """PTV, PTV_Tumor, CTVn, ITV, IGTV, Lung-GTV, Lungs_GTV, Lung_L - GTV, Liver minus GTV,
Lunge ohne GTV, GTV+5mm, GTV_ring, zGTV, Tumor bed, Tumorbett, Ring1, CouchSurface, BODY, External,
Isodose 50, Dose 95[%], Lung_L, SpinalCord, Heart, Masseter, Metal, LN_Neck_II_L, Nodes, AV node,
Tumor+5mm, GTV_exp5, Lungs-Tumor, Primary bronchus, Rückenmark, ROI 1, Xyz"""
TISSUE = ConceptCode("85756007", "SCT", "Tissue")


def split_names(listed):
    return [name.strip() for name in listed.split(",")]


def test_a_tumour_name_is_a_lesion_even_when_typed_as_an_organ():
    assert [
        name
        for name in split_names(TUMOURS)
        if MarkDescription(name=name).get_roi_skip_reason("ORGAN")
    ] == []


def test_organs_margins_and_auxiliary_rois_are_not_lesions():
    assert [
        name
        for name in split_names(OTHERS)
        if not MarkDescription(name=name).get_roi_skip_reason("")
    ] == []


@pytest.mark.parametrize(
    ("name", "kind", "is_lesion"),
    [("Xyz", "GTV", True), ("GTV", "CTV", True), ("Tumor", "PTV", False), ("PTV", "GTV", False)],
)
def test_both_type_and_name_classify_an_roi(name, kind, is_lesion):
    assert (not MarkDescription(name=name).get_roi_skip_reason(kind)) == is_lesion


def test_a_segment_with_preset_codes_is_classified_by_its_name():
    def is_lesion(name, **options):
        return not MarkDescription(TISSUE, TISSUE, name=name).get_segment_skip_reason(**options)

    assert all(map(is_lesion, ["Segment 1", "tumor", "para-aortic LN"]))
    assert not any(map(is_lesion, ["liver", "Aorta", "PTV", "rib_left_4"]))
    assert is_lesion("tumor", among_organs=True)
    assert not is_lesion("autochthon_left", among_organs=True)


def test_a_readers_description_does_not_exclude_a_lesion():
    for words in ["nodule, smooth margins", "ring-enhancing", "near the aorta", "RUL", ""]:
        assert not MarkDescription(name=words).get_measurement_skip_reason(), words
    assert MarkDescription(name="aorta").get_measurement_skip_reason()
    assert MarkDescription(
        site=ConceptCode("15825003", "SCT", "Aorta")
    ).get_measurement_skip_reason()


@pytest.mark.parametrize(
    ("code", "site"),
    [
        (ConceptCode("72481006", "SCT", "Mittellappen rechts"), "lung"),
        (ConceptCode("RID1303", "RADLEX", "upper lobe of right lung"), "lung"),
        (ConceptCode("277961009", "SCT", "Couinaud hepatic segment VII"), "liver"),
        (ConceptCode("23451007", "SCT", "Adrenal gland"), "adrenal"),
        (ConceptCode("1", "99LOCAL", "Pulmonary hilar lymph node"), "lymph node"),
        (ConceptCode("1", "99LOCAL", "Synthetic^Case007"), ""),
    ],
)
def test_a_site_is_normalised(code, site):
    assert MarkDescription(site=code).build_mark(MarkTarget(), ()).site == site


@pytest.mark.parametrize("scheme", ["SCT", "RADLEX", "99LOCAL"])
def test_a_disease_is_a_lesion_whatever_organ_or_negation_its_name_holds(scheme):
    diseases = """Pulmonary tuberculosis, pulmonary infarct, Renal calculus, Fat necrosis, cavity,
    Bronchus carcinoid, Arteriovenous malformation, Non-neoplastic lesion, non-malignant nodule"""
    for disease in split_names(diseases):
        assert not MarkDescription(
            finding=ConceptCode("1", scheme, disease)
        ).get_measurement_skip_reason(), disease


def test_a_segment_typed_as_a_lesion_may_be_named_after_its_site():
    assert not MarkDescription(
        finding=ConceptCode("4147007", "SCT", "Mass"), name="Chest wall"
    ).get_segment_skip_reason()


# One name of each kind among TotalSegmentator's classes, which it may code as plain Tissue.
ANATOMY_CLASSES = """quadriceps_femoris_left, thigh_medial_compartment_right, sartorius_left,
deltoid, infraspinatus, coracobrachial, pectoralis_minor, triceps_brachii, gluteus_medius_left,
iliopsoas_right, masseter_left, lateral_pterygoid_left, sternocleidomastoid_left, platysma_left,
rectus_abdominis_left, internal_oblique_left, quadratus_lumborum_left, eyeball_left, thalamus,
caudate_nucleus, frontal_lobe, subarachnoid_space, nasal_cavity_left, hard_palate, hyoid, tibia,
costal_cartilages, zygomatic_arch_left, celiac_trunk, non_coronary_cusp, pul_left_start, face,
sinus_maxillary, upper_left_canine_pulp_fdi123, lower_jawbone, crown"""
LESION_CLASSES = """kidney_cyst_left, liver_tumor, liver_lesions, lung_nodules,
intracerebral_hemorrhage, Segment 1, prediction, suspicious region, deltoid metastasis"""


@pytest.mark.parametrize("source", ["reader", "model"])
def test_a_models_anatomy_classes_are_no_lesions_even_alone(source):
    def list_lesions(listed):
        segments = [
            MarkDescription(TISSUE, TISSUE, name=name, source=source)
            for name in split_names(listed)
        ]
        return [segment.name for segment in segments if not segment.get_segment_skip_reason()]

    assert list_lesions(ANATOMY_CLASSES) == []
    assert list_lesions(LESION_CLASSES) == split_names(LESION_CLASSES)


def test_an_unknown_name_is_a_lesion_only_from_a_reader():
    assert not MarkDescription(TISSUE, TISSUE, name="gemellus").get_segment_skip_reason()
    assert MarkDescription(
        TISSUE, TISSUE, name="gemellus", source="model"
    ).get_segment_skip_reason()


def test_a_caption_may_name_a_part_of_an_organ():
    captions = """Pancreas body 14 mm, Vertebral body T8, L3 body, body of stomach, Chest wall,
    corps du pancréas, Adrenal medulla, Breast upper outer, Liver margin, anal canal"""
    for caption in split_names(captions):
        assert not MarkDescription(name=caption).get_measurement_skip_reason(), caption
        assert not MarkDescription(
            finding=ConceptCode("1", "CST4", caption)
        ).get_measurement_skip_reason(), caption
    for caption in split_names(
        "Body, Renal artery 5 mm, Pleural effusion, L3 spinal canal, Aorta T8"
    ):
        assert MarkDescription(name=caption).get_measurement_skip_reason(), caption
    assert MarkDescription(
        finding=ConceptCode("RID29163", "RADLEX", "body of vertebra")
    ).get_segment_skip_reason()
