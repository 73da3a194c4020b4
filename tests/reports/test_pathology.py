"""The expected values are model-labelled."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.reports.anatomy import parse_location
from dicomnode.reports.pathology import extract_specimens, parse_diagnosis, select_primary_specimen
from dicomnode.reports.vocabulary import load_vocabulary

NEGATIVE = "Negative for malignancy"
SUSPICIOUS = "Suspicious for malignancy"


def extract(text, specimen_source=""):
    return extract_specimens(text, load_vocabulary(), specimen_source)


def build_report(diagnosis, header="Lung, right upper lobe, wedge resection"):
    return (
        "CLINICAL HISTORY: Colon adenocarcinoma in 2015. Melanoma. Rule out metastasis.\n\n"
        f"FINAL DIAGNOSIS:\n{header}:\n  - {diagnosis}\n\n"
        "GROSS DESCRIPTION: Labelled left lung, carcinoma.\n"
        "FROZEN SECTION DIAGNOSIS: Squamous cell carcinoma."
    )


def summarise(specimens):
    return [" ".join(filter(None, (s.label, s.term, s.site, s.side, s.lobe))) for s in specimens]


MALIGNANT = {
    "Invasive adenocarcinoma, acinar predominant.": "Adenocarcinoma 8140/3",
    "ADENOCARCINOMA, LYMPHOVASCULAR AND PERINEURAL INVASION NOT SEEN": "Adenocarcinoma 8140/3",
    "Adenocarcinoma with no pleural invasion. Margins free of tumour.": "Adenocarcinoma 8140/3",
    "Adenocarcinoma, margins free.": "Adenocarcinoma 8140/3",
    "Adenocarcinoma - margins negative.": "Adenocarcinoma 8140/3",
    "Adenocarcinoma (0/5 lymph nodes involved).": "Adenocarcinoma 8140/3",
    "Adenocarcinoma, EGFR negative, ALK rearrangement absent.": "Adenocarcinoma 8140/3",
    "Adenocarcinoma, likely of lung origin.": "Adenocarcinoma 8140/3",
    "Adenocarcinoma, primary versus metastatic.": "Adenocarcinoma 8140/3",
    "Non-mucinous adenocarcinoma.": "Adenocarcinoma 8140/3",
    "Granuloma.\n  - Incidental focus of adenocarcinoma.": "Adenocarcinoma 8140/3",
    "Adenocarcinoma in situ.\n  - Invasive adenocarcinoma, 4 mm.": "Adenocarcinoma 8140/3",
    "Adenocarcinoma in situ. No invasive carcinoma.": "Adenocarcinoma in situ 8140/2",
    "Adenocarcinma.": "Adenocarcinoma 8140/3",
    "Positive for malignant cells. Non-small cell carcinoma, favor adenocarcinoma.": (
        "Adenocarcinoma 8140/3"
    ),
    "Non-small cell carcinoma.": "Non-small cell carcinoma 8046/3",
    "Non-small cell carcinoma, adenocarcinoma versus squamous cell carcinoma.": (
        "Non-small cell carcinoma 8046/3"
    ),
    "Poorly differentiated squamous cell. carcinoma.": "Squamous cell carcinoma 8070/3",
    "Negative for CK7, consistent with squamous cell carcinoma.": "Squamous cell carcinoma 8070/3",
    "Carcinoma.\nHistologic type: Squamous cell.": "Squamous cell carcinoma 8070/3",
    "Small cell carcinoma.": "Small cell carcinoma 8041/3",
    "Carcinoid tumour, typical.": "Typical carcinoid 8240/3",
    "Atypical carcinoid.": "Atypical carcinoid 8249/3",
    "Invasive mucinous adenocarcinoma.": "Invasive mucinous adenocarcinoma 8253/3",
    "Positive for malignancy.": "Malignant neoplasm 8000/3",
    "Metastatic melanoma.": "Metastatic melanoma 8720/6",
    "Metastatic adenocarcinoma, consistent with the patient's known colon primary.": (
        "Metastatic colorectal adenocarcinoma 8140/6"
    ),
    "Involved by the patient's known follicular lymphoma.": "Follicular lymphoma 9690/3",
    "Myxoliposarcoma.\n  - Adjacent granuloma.": "Sarcoma 8800/3",
}
BENIGN = {
    "Pulmonary hamartoma. Negative for malignancy.": "Hamartoma",
    "Hamartoma. Negative for carcinoma; lymphoma; or melanoma.": "Hamartoma",
    "Hamartoma, no evidence of metastatic adenocarcinoma.": "Hamartoma",
    "No evidence of malignancy, chondroid hamartoma.": "Hamartoma",
    "Hamartoma. Carcinoma is not identified.": "Hamartoma",
    "Hamartoma. Dysplasia, carcinoma and lymphoma are not seen.": "Hamartoma",
    "Hamartoma. Metastatic carcinoma: not identified.": "Hamartoma",
    "Hamartoma in a patient with a history of breast carcinoma.": "Hamartoma",
    "Hamartoma. The patient's colon adenocarcinoma is noted.": "Hamartoma",
    "Hamartoma. There is no\nevidence of\nmetastatic melanoma.": "Hamartoma",
    "Hamartoma.\nCOMMENT: Melanoma was considered. Reviewed at the Cancer Center.": "Hamartoma",
    "Necrotizing granulomatous inflammation. AFB stain is negative.": "Necrotising granuloma",
    "Non-necrotizing granulomas, negative for carcinoma or lymphoma.": "Non-necrotising granuloma",
    "Granulomas, consistent with sarcoidosis.": "Sarcoidosis",
    "Organising pneumonia; no atypia, dysplasia, malignancy.": "Organising pneumonia",
    "Organizing pneumonia with reactive atypia.": "Organising pneumonia",
    "Organizing pneumonia mimicking adenocarcinoma.": "Organising pneumonia",
    "Benign intrapulmonary lymph node, free of tumor.": "Intrapulmonary lymph node",
    "Sclerosing haemangioma.": "Sclerosing pneumocytoma",
    "Scar. Status post resection of squamous cell carcinoma.": "Scar",
    "Granuloma.\nPrevious specimen: adenocarcinoma.": "Granuloma",
    "Granuloma. No residual\nSquamous cell carcinoma.": "Granuloma",
    "Abscess. Stains for carcinoma are negative.": "Abscess",
    "Hamartoma. The sections are negative for carcinoma.": "Hamartoma",
    "Hamartoma. Adenocarcinoma was suspected on imaging.": "Hamartoma",
    "Hamartoma; nothing to suggest carcinoma.": "Hamartoma",
    "No malignancy, hamartoma, excised.": "Hamartoma",
    "Hamartoma.\nClinical History/Diagnosis: Adenocarcinoma.": "Hamartoma",
    "Hamartoma.\nDiagnosis code: C34.11 Malignant neoplasm of upper lobe.": "Hamartoma",
    "Hamartoma.\nPrevious cases: Colon, resection: Adenocarcinoma.": "Hamartoma",
}
INDETERMINATE = {
    "Negative for malignancy.": NEGATIVE,
    "NEGATIVE FOR. CARCINOMA.": NEGATIVE,
    "Negative for:\n  - Carcinoma\n  - Lymphoma": NEGATIVE,
    "Benign lung parenchyma. No tumor seen.": NEGATIVE,
    "Benign bronchial cells and macrophages.": NEGATIVE,
    "No granulomas or malignant cells are identified.": NEGATIVE,
    "Negative for granulomas, hamartoma or carcinoma.": NEGATIVE,
    "No residual adenocarcinoma.": NEGATIVE,
    "The specimen is negative for carcinoma.": NEGATIVE,
    "No carcinoma, granuloma, hamartoma.": NEGATIVE,
    "Carcinoma isn't identified.": NEGATIVE,
    "No evidence of:\nCarcinoma\nGranuloma": NEGATIVE,
    "Negative biopsy for carcinoma.": "Inconclusive",
    "Adenocarcinoma suspected.": "Inconclusive",
    "Adenocarcinoma is in the differential.": "Inconclusive",
    "Reactive hyperplasia vs. mesothelioma.": "Inconclusive",
    "Adenocarcinoma.\nADDENDUM: The diagnosis of carcinoma is retracted.": "Inconclusive",
    "Malignant cells absent.": NEGATIVE,
    "Metastatic carcinoma in 0 of 5 lymph nodes.": NEGATIVE,
    "0/5 positive for metastatic carcinoma.": NEGATIVE,
    "The findings are not diagnostic of carcinoma.": "Non-diagnostic",
    "Chronic inflammation and fibrosis.": "Non-specific changes",
    "Fibrosis, consistent with the patient's known treated carcinoma.": "Non-specific changes",
    "Non-diagnostic. No malignant cells.": "Non-diagnostic",
    "Insufficient tissue for diagnosis.": "Non-diagnostic",
    "Atypical cells present.": "Atypical cells",
    "Atypical cells, suspicious for adenocarcinoma.": SUSPICIOUS,
    "Atypical glands, favor adenocarcinoma.": SUSPICIOUS,
    "Granuloma. Lymphoma cannot be excluded.": "Inconclusive",
    "Metastatic carcinoma can be neither confirmed nor excluded.": "Inconclusive",
    "Carcinoma is not established.": "Inconclusive",
    "Hamartoma. Breast carcinoma, 2011.": "Inconclusive",
    "Hamartoma. Reason for surgery: carcinoma.": "Inconclusive",
    "Hamartoma. Lymphoma studies negative.": "Inconclusive",
    "Cannot rule out carcinoma.": "Inconclusive",
    "Suggestive of hamartoma.": "Inconclusive",
    "Hamartoma. The surgeon thought that it was carcinoma.": "Inconclusive",
    "Atypical adenomatous hyperplasia.": "Atypical adenomatous hyperplasia",
    "Something unheard of. Margins are free of tumor.": "Other finding",
}


@pytest.mark.parametrize(("diagnosis", "expected"), MALIGNANT.items())
def test_malignant_diagnoses(diagnosis, expected):
    (specimen,) = extract(build_report(diagnosis))
    assert f"{specimen.term} {specimen.morphology}" == expected
    assert specimen.outcome_class == "malignant"
    assert (specimen.site, specimen.side, specimen.lobe) == ("lung", "right", "upper")


@pytest.mark.parametrize(("diagnosis", "expected"), (BENIGN | INDETERMINATE).items())
@pytest.mark.parametrize("convert", [str, str.upper, lambda text: " ".join(text.split())])
def test_a_cancer_that_is_past_denied_or_doubted_is_no_diagnosis(diagnosis, expected, convert):
    (specimen,) = extract(convert(build_report(diagnosis)))
    assert specimen.term == expected
    assert specimen.outcome_class == ("benign" if diagnosis in BENIGN else "indeterminate")


@pytest.mark.parametrize(
    ("diagnosis", "expected"),
    {
        "Granuloma. Carcinoma is not identified.": "Granuloma",
        "Hamartoma. There is no evidence to suggest hepatocellular carcinoma.": "Hamartoma",
        "Hamartoma. The patient was treated for gastric adenocarcinoma in 2011.": "Hamartoma",
        "Squamous metaplasia, no dysplasia or invasive carcinoma.": NEGATIVE,
        "Rare atypical cells, not diagnostic of carcinoma.": "Atypical cells",
        "Poorly differentiated non-small cell carcinoma.": "Non-small cell carcinoma",
    }.items(),
)
@pytest.mark.parametrize("convert", [str, str.upper])
def test_the_line_width_has_no_effect(diagnosis, expected, convert):
    for width in range(30, 81):
        text = textwrap.fill(f"Diagnosis: Lung, left, biopsy: {diagnosis}", width)
        assert summarise(extract(convert(text))) == [f"{expected} lung left"], width


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "FINAL DIAGNOSIS:\nRIGHT UPPER LOBE, WEDGE RESECTION: BENIGN CHONDROID HAMARTOMA\n"
        "LEFT LOWER LOBE, WEDGE RESECTION: ADENOCARCINOMA.": [
            "Hamartoma lung right upper",
            "Adenocarcinoma lung left lower",
        ],
        "Diagnosis: Lung cancer\nSpecimen: Wedge\nDiagnosis: Left lung, wedge: Granuloma.": [
            "Granuloma lung left"
        ],
        "Diagnosis: Lung, biopsy: Adenocarcinoma, similar to the left upper lobe tumor.": [
            "Adenocarcinoma lung"
        ],
    }.items(),
)
def test_a_specimen_takes_nothing_from_another_lesion_or_the_referral(text, expected):
    assert summarise(extract(text)) == expected


@pytest.mark.parametrize(
    ("diagnosis", "expected"),
    {
        "Renal cell carcinoma, conventional (clear cell) type.": "Clear cell renal cell carcinoma",
        "Clear cell carcinoma with focal papillary features.": "Clear cell renal cell carcinoma",
        "Papillary renal cell carcinoma with clear cell change.": "Papillary renal cell carcinoma",
        "Renal cell carcinoma.\nHistologic type: Chromophobe.": "Chromophobe renal cell carcinoma",
        "RCC, unclassified, with papillary features.": "Unclassified renal cell carcinoma",
        "Renal cell carcinoma.\n  - Papillary adenoma.": "Renal cell carcinoma",
        "Clear cell RCC, 0.4 cm.\n  - Papillary RCC, 4 cm.": "Papillary renal cell carcinoma",
        "Oncocytoma. No evidence of chromophobe renal cell carcinoma.": "Oncocytoma",
    }.items(),
)
def test_renal_subtypes(diagnosis, expected):
    specimens = extract(build_report(diagnosis, "Left kidney and adrenal, radical nephrectomy"))
    assert summarise(specimens) == [f"{expected} kidney left"]


REPORTS = {
    "DIAGNOSIS:\nA. Lymph node, station 7, biopsy: Metastatic adenocarcinoma.\n"
    "B. Lung, left lower lobe, wedge: Granuloma.\n"
    "C. Lung, right upper lobe, lobectomy:\n 1. Adenocarcinoma.\n 2. Lung with a granuloma.": [
        "A Metastatic adenocarcinoma lymph node",
        "B Granuloma lung left lower",
        "C Adenocarcinoma lung right upper",
    ],
    "Diagnosis\nLiver, segment 4, biopsy\nHaemangioma\n\nKidney, right, biopsy\nOncocytoma": [
        "Haemangioma liver",
        "Oncocytoma kidney right",
    ],
    "SPECIMENS: 1. RUL nodule. 2. LLL nodule.\nDIAGNOSIS: 1. Hamartoma. 2. Carcinoid.": [
        "1 Hamartoma lung right upper",
        "2 Carcinoid tumour lung left lower",
    ],
    "DIAGNOSIS: Right upper lobe: Hamartoma.\nLeft lower lobe: Adenocarcinoma.": [
        "Hamartoma lung right upper",
        "Adenocarcinoma lung left lower",
    ],
    "DIAGNOSIS: Lung, RUL, wedge: Hamartoma; Lung, LLL, wedge: Adenocarcinoma.": [
        "Hamartoma lung right upper",
        "Adenocarcinoma lung left lower",
    ],
    "Lung, left upper lobe, core biopsy: squamous cell carcinoma.": [
        "Squamous cell carcinoma lung left upper"
    ],
    "History: Colon cancer.\nLung, left, biopsy: Hamartoma.": ["Hamartoma lung left"],
    "68-year-old with breast carcinoma and a new nodule.\nLung, left, biopsy: Hamartoma.": [
        "Hamartoma lung left"
    ],
    "Pre-operative diagnosis: Lung carcinoma.\nGross description: A wedge.": [],
    "CLINICAL DIAGNOSIS: Carcinoma.\nMICROSCOPY: Sections of liver show a haemangioma.": [
        "Haemangioma liver"
    ],
    "Tumor site: Lower lobe\nLaterality: Left\nHistologic type: Adenocarcinoma\nGrade: 2": [
        "Adenocarcinoma lung left lower"
    ],
    "DIAGNOSIS: Liver, biopsy: Adenocarcinoma.\nCOMMENT: Consistent with cholangiocarcinoma.": [
        "Cholangiocarcinoma liver"
    ],
    "DIAGNOSIS: Liver, biopsy: Atypical cells.\nADDENDUM: Stains confirm melanoma.": [
        "Melanoma liver"
    ],
    "DIAGNOSIS: Liver, biopsy: Adenocarcinoma.\nAMENDED DIAGNOSIS: Bile duct adenoma.": [
        "Bile duct adenoma liver"
    ],
    "DIAGNOSIS: Metastatic colon adenocarcinoma in the liver.": ["Metastatic adenocarcinoma liver"],
    "DIAGNOSIS: Metastatic renal cell carcinoma.": ["Metastatic renal cell carcinoma"],
    "DIAGNOSIS: Lung, left, biopsy: Clear cell renal cell carcinoma.": [
        "Metastatic clear cell renal cell carcinoma lung left"
    ],
    "DIAGNOSIS: Left upper lobectomy and lymph node sampling: Adenocarcinoma.": [
        "Adenocarcinoma lung left upper"
    ],
    "DIAGNOSIS:\n1. Kidney, left\nPartial nephrectomy:\nOncocytoma.\n2-4. Lymph nodes: No tumor.": [
        "1 Oncocytoma kidney left",
        f"2 {NEGATIVE} lymph node",
    ],
    "DIAGNOSIS: 1. Liver, frozen section: Cyst. 2. Kidney, left, resection: Oncocytoma.": [
        "1 Cyst liver",
        "2 Oncocytoma kidney left",
    ],
    "Diagnosis: Lung cancer.\nFINAL DIAGNOSIS: Lung, left, wedge: Scar.": ["Scar lung left"],
    "DIAGNOSIS: Lung, left and right, biopsies: Granuloma.": ["Granuloma lung"],
}


@pytest.mark.parametrize(("text", "expected"), REPORTS.items())
def test_specimens(text, expected):
    assert summarise(extract(text)) == expected


def test_the_primary_specimen_is_the_malignant_one_in_its_own_organ():
    specimens = extract(next(iter(REPORTS)))
    assert [specimen.is_ancillary for specimen in specimens] == [True, False, False]
    assert select_primary_specimen(specimens) == specimens[2]
    assert specimens[2].text.startswith("C. Lung, right upper lobe, lobectomy: 1. Adenocarcinoma")


def test_the_specimen_source_locates_only_what_it_does_not_contradict():
    assert summarise(extract("DIAGNOSIS: Hamartoma.", "Left lung")) == ["Hamartoma lung left"]
    assert summarise(extract("DIAGNOSIS: Liver, biopsy: Cyst.", "Left lung")) == ["Cyst liver"]


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "adenocarcinoma": ("Adenocarcinoma", "malignant"),
        "RUL adeno ca, T1N0": ("Adenocarcinoma", "malignant"),
        "NSCLC": ("Non-small cell carcinoma", "malignant"),
        "lung cancer": ("Malignant neoplasm", "malignant"),
        "biopsy-proven lung cancer": ("Malignant neoplasm", "malignant"),
        "malignant": ("Malignant neoplasm", "malignant"),
        "colon metastasis": ("Metastasis", "malignant"),
        "8070/3": ("Squamous cell carcinoma", "malignant"),
        "Benign": ("Benign lesion", "benign"),
        "benign (granuloma)": ("Granuloma", "benign"),
        "not cancer": (NEGATIVE, "indeterminate"),
        "adenocarcinoma?": ("Inconclusive", "indeterminate"),
        "history of melanoma": None,
        "see Dr Smith": None,
        "": None,
    }.items(),
)
def test_typed_diagnoses(text, expected):
    specimen = parse_diagnosis(text, load_vocabulary())
    assert (specimen and (specimen.term, specimen.outcome_class)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "RUL": ("lung", "right", "upper"),
        "Kidney, L": ("kidney", "left", ""),
        "right lobe of liver": ("liver", "right", ""),
        "left upper and lower lobes": ("lung", "left", ""),
        "peribronchial lymph node": ("lymph node", "", ""),
        "tissue": ("", "", ""),
    }.items(),
)
def test_typed_locations(text, expected):
    assert parse_location(text, load_vocabulary()) == expected


WORDS = sorted({w for text in (*REPORTS, *MALIGNANT, *INDETERMINATE) for w in text.split(" ")})


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=30).map(" ".join))
def test_any_text_gives_only_vocabulary_terms(text):
    terms = {term.lower() for term in load_vocabulary().diagnoses}
    for specimen in extract(text) + extract(f"DIAGNOSIS: {text}"):
        assert specimen.term.lower().removeprefix("metastatic ") in terms
