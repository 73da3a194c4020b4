"""Expected values are model-labelled. A mention is written "size site side lobe series:image"."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.reports.radiology import MAX_MENTIONS, extract_mentions
from dicomnode.reports.vocabulary import load_vocabulary


def extract(text):
    return extract_mentions(text, load_vocabulary())


def format_images(mention):
    return [
        f"{image.series or ''}:{image.image}" + (f"-{image.last_image}" if image.last_image else "")
        for image in mention.images
    ]


def format_mentions(text):
    return [
        " ".join(
            filter(
                None,
                [
                    f"{mention.size_mm:g}" if mention.size_mm else "",
                    *(mention.site, mention.side, mention.lobe, *format_images(mention)),
                    "multiple" if mention.is_multiple else "",
                ],
            )
        )
        for mention in extract(text)
    ]


CITATIONS = {
    "(series 5, image 104)": "5:104",
    "(8:63)": "8:63",
    "(3:45)": "3:45",
    "(4: 112)": "4:112",
    "(2:7)": "2:7",
    "(601:33)": "601:33",
    "(4/87)": "4:87",
    "[3:45]": "3:45",
    "on 4:187": "4:187",
    "(3:45, 602:31)": "3:45 602:31",
    "(3:45-47)": "3:45-47",
    "(3:45, 51)": "3:45 3:51",
    "on image 46 of series 3": "3:46",
    "(image 46, series 3)": "3:46",
    "on image 46 (series 3)": "3:46",
    "on axial image 46 of 120, series 3": "3:46",
    "(series 5, images 188, 202, 236)": "5:188 5:202 5:236",
    "(series 5, images 188,202 and 236)": "5:188 5:202 5:236",
    "(series 5, image 18 and image 20)": "5:18 5:20",
    "(series 2 image 18, series 601 image 40)": "2:18 601:40",
    "(image 18 series 2, image 40 series 601)": "2:18 601:40",
    "on image #35": ":35",
    "on image number 35": ":35",
    "on image no. 35": ":35",
    "on axial images 245-257": ":245-257",
    "on images 245 through 257 of series 4": "4:245-257",
    "(SE 2; Ima 65)": "2:65",
    "(Se4/Im87)": "4:87",
    "(se. 4, im. 87)": "4:87",
    "(S4 I87)": "4:87",
    "(series #4, axial image #87)": "4:87",
    "(Series: 4 Image: 87)": "4:87",
    "(series/image 4/87)": "4:87",
    "(series 4,\nimage\n87)": "4:87",
    "(image 4:87)": "4:87",
    "(S:4 I:87)": "4:87",
    "(Sr 4, frame 87)": "4:87",
    "(4 : 87)": "4:87",
    "(301: 87)": "301:87",
    "(series 4-87)": "4:87",
    "(series 4 (lung), image 87)": "4:87",
    "(4:87), unchanged from prior (3:80)": "4:87",
    "(slice 87)": ":87",
    "(Image 30/116)": ":30",
    "(Series 15/63)": "15:63",
    "(series 3, image 22, 1.9 cm from the pleura)": "3:22",
    "(series 3, image 22, 3 months after surgery)": "3:22",
    "on series 3": "",
    "in examination IMG2816": "",
    "on images 5 mm thick": "",
    "on 3D images 2 days ago": "",
    "discussed with the surgeon at 10:45": "",
    "discussed with the surgeon (10:45)": "",
    "(11:30 am)": "",
    "(3/12/2021)": "",
    "stable since the last CT (3/19)": "",
    "(3/2019)": "",
    "with a ratio of 2:1": "",
    "(grade 2/4)": "",
    "(SUV 3.4/5.6)": "",
}


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "Stable appearance of a 4 mm left lower lobe nodule (3:120).": ["4 lung left lower 3:120"],
        "The right lower lobe nodule has grown from 6 mm to 11 mm.": ["11 lung right lower"],
        "An 11 mm nodule in the right lower lobe, 3 cm above the dome.": ["11 lung right lower"],
        "The previously seen 10 mm right upper lobe nodule is not seen today.": [],
    }.items(),
)
@pytest.mark.parametrize("convert", [str, str.upper])
def test_the_line_width_has_no_effect(text, expected, convert):
    for width in range(30, 81):
        assert format_mentions(convert(textwrap.fill(text, width))) == expected, width


@pytest.mark.parametrize(("citation", "expected"), CITATIONS.items())
def test_image_citations(citation, expected):
    (mention,) = extract(f"There is an 8 mm nodule in the right upper lobe {citation}.")
    assert (format_images(mention), mention.size_mm) == (expected.split(), 8)


@pytest.mark.parametrize(
    ("size", "expected_mm"),
    {
        "8mm": 8,
        "0.8 cm": 8,
        ".8 cm": 8,
        "1,2 cm": 12,
        "3mmx2mm": 3,
        "1.2 x 2.4 x 0.9 cm": 24,
        "9 mm × 1.1 cm": 11,
        "12 by 9 millimeters": 12,
        "2.1 (AP) x 1.4 (TR) cm": 21,
        "4-5 mm": 5,
        "up to 14 mm": 14,
        "approximately seven mm": 7,
        "14\nmm": 14,
        "250 mm3": None,
        "2 cm³": None,
        "4.6 x 4.6": None,
    }.items(),
)
def test_sizes(size, expected_mm):
    assert [m.size_mm for m in extract(f"The lung nodule measures {size}.")] == [expected_mm]


RUL, LLL = "lung right upper", "lung left lower"
SENTENCES = {
    # Locations
    "An 8-mm RUL nodule.": [f"8 {RUL}"],
    "8 MM NODULE IN THE\nRIGHT UPPER LOBE (SERIES 3, IMAGE 4).": [f"8 {RUL} 3:4"],
    "There is a 9 mm nodule in the upper lobe of the right lung.": [f"9 {RUL}"],
    "There is a 9 mm lingular nodule.": ["9 lung left upper"],
    "There is a 9 mm middle lobe nodule.": ["9 lung right middle"],
    "A 9 mm nodule in the apical segment of the left lower lobe.": [f"9 {LLL}"],
    "A 2 cm left lower lobe mass abuts the mediastinum and right atrium.": [f"20 {LLL}"],
    "A 2 cm right upper lobe mass extends into the middle lobe.": [f"20 {RUL}"],
    "A 5 mm nodule along the left major fissure.": ["5 lung left"],
    "A 2 cm mass abuts the trachea in the right upper lobe.": [f"20 {RUL}"],
    "A 2 cm mass adjacent to the left kidney.": ["20"],
    "A 3 cm mass in the upper pole of the left kidney.": ["30 kidney left"],
    "A 15 mm hypodensity in segment VII.": ["15 liver"],
    "A 15 mm left adrenal nodule, likely a metastasis from lung cancer.": ["15 adrenal left"],
    "A 12 mm right hilar lymph node.": ["12 lymph node right"],
    "A 14 mm left apical pleural nodule.": ["14 pleura left"],
    "Liver: There is a 2 cm lesion.\nSpleen: Normal.\nOther: A 1 cm nodule.": ["20 liver", "10"],
    "LUNGS AND PLEURA:\nNo effusion. A 6 mm nodule on the left.": ["6 lung left"],
    "Right upper lobe: 6 mm nodule (3:40).\nLeft lower lobe: 4 mm nodule.": [
        f"6 {RUL} 3:40",
        f"4 {LLL}",
    ],
    # Negation
    "No pulmonary nodule or mass.": [],
    "No suspicious nodules, masses, or lytic lesions in the lungs.": [],
    "There is no evidence of a right upper lobe nodule.": [],
    "There is no 8 mm nodule in the right upper lobe (series 3, image 40).": [],
    "No lung nodule larger than 4 mm.": [],
    "The lungs are clear, without nodules or masses.": [],
    "Pulmonary nodules are not seen.": [],
    "Lung nodules: none.": [],
    "The 8 mm right upper lobe nodule has resolved.": [],
    "The right upper lobe nodule (series 3, image 40), previously 8 mm, is no longer seen.": [],
    "The previously seen 8 mm right upper lobe nodule is not seen today.": [],
    "Interval resection of the 8 mm right upper lobe nodule.": [],
    "Status post wedge resection of a 12 mm left lower lobe nodule.": [],
    "No change in the 8 mm right upper lobe nodule.": [f"8 {RUL}"],
    "No significant interval change in size of the 8 mm RUL nodule.": [f"8 {RUL}"],
    "No effusion, 5 mm nodule in the left lower lobe.": [f"5 {LLL}"],
    "No nodules other than a 5 mm nodule in the left lower lobe.": [f"5 {LLL}"],
    "No right lung nodule, but there is a 5 mm left lower lobe nodule.": [f"5 {LLL}"],
    "An 8 mm RUL nodule without calcification (3:40).": [f"8 {RUL} 3:40"],
    "An 8 mm RUL nodule with no cavitation, and a 5 mm LLL nodule.": [f"8 {RUL}", f"5 {LLL}"],
    "An 8 mm RUL nodule; calcification is not seen.": [f"8 {RUL}"],
    "An 8 mm RUL nodule, not seen on the prior study (series 3, image 40).": [f"8 {RUL} 3:40"],
    "An 8 mm RUL nodule was not present previously.": [f"8 {RUL}"],
    "The 8 mm RUL nodule is no longer cavitary.": [f"8 {RUL}"],
    "No pleural effusion\n6 mm nodule in the left lower lobe": [f"6 {LLL}"],
    "Status post left lower lobectomy with a new 7 mm right upper lobe nodule.": [f"7 {RUL}"],
    # History and advice
    "HISTORY: 9 mm RUL nodule (series 2, image 7).\nFINDINGS: The lungs are clear.": [],
    "Indication: 9 mm RUL nodule. Findings: A 5 mm LLL nodule.": [f"5 {LLL}"],
    "Indication: 9 mm RUL nodule.\n\nThere is a 5 mm LLL nodule.": [f"5 {LLL}"],
    "COMPARISON: CT with a 9 mm nodule.\nLUNGS: A 5 mm LLL nodule.\nFINDINGS: None.": [f"5 {LLL}"],
    "TECHNIQUE: Axial images 1-240 at 1.25 mm.\nFINDINGS: Normal.": [],
    "History of a 2 cm left lower lobe mass.": [],
    "Fleischner guidelines for nodules of 6-8 mm: CT at 6-12 months.": [],
    # Priors
    "RUL nodule measures 8 mm (3:45), previously 6 mm (2:40).": [f"8 {RUL} 3:45"],
    "RUL nodule measures 8 mm, previously 12 mm (series 3, image 45).": [f"8 {RUL} 3:45"],
    "RUL nodule, previously 6 mm (2:40), now 8 mm (3:45).": [f"8 {RUL} 3:45"],
    "RUL nodule measures 8 mm (previously 6 mm, series 2, image 40).": [f"8 {RUL}"],
    "RUL nodule measures 8 mm (series 3, image 45; prior series 2, image 40).": [f"8 {RUL} 3:45"],
    "RUL nodule has shrunk from 12 mm to 8 mm (3:45).": [f"8 {RUL} 3:45"],
    "RUL nodule has shrunk from 12 to 8 mm.": [f"8 {RUL}"],
    "RUL nodule has shrunk to 8 mm from 12 mm.": [f"8 {RUL}"],
    "RUL nodule has grown by 2 mm and measures 8 mm.": [f"8 {RUL}"],
    "RUL nodule measures 8 mm, compared with 12 mm on 3/4/2020 (2:40).": [f"8 {RUL}"],
    "RUL nodule was 12 mm and is now 8 mm.": [f"8 {RUL}"],
    "RUL nodule measured 12 mm on the prior study and 8 mm today.": [f"8 {RUL}"],
    "An 8 mm RUL nodule, new since the prior CT of 3/4/2020 (3:45).": [f"8 {RUL} 3:45"],
    "An 8 mm RUL nodule (3:45) is unchanged from the prior study.": [f"8 {RUL} 3:45"],
    "An 8 mm RUL nodule (3:45) was seen on series 2, image 40 of the prior CT.": [f"8 {RUL} 3:45"],
    "An 8 mm RUL nodule, also seen on the prior CT (series 2, image 40).": [f"8 {RUL}"],
    "Compared with the prior CT, the RUL nodule measures 8 mm.": [f"8 {RUL}"],
    "The previously described 8 mm RUL nodule is stable (3:45).": [f"8 {RUL} 3:45"],
    "The previously noted 6 mm RUL nodule now measures 8 mm (3:45).": [f"8 {RUL} 3:45"],
    "On the prior study, there was a 6 mm nodule in the RUL (2:40).": [],
    "The prior CT showed a 6 mm nodule in the RUL (series 2, image 40).": [],
    "The prior CT showed a 6 mm RUL nodule (2:40). It now measures 8 mm (3:45).": [f"8 {RUL} 3:45"],
    "An 8 mm RUL nodule (3:45). It previously measured 6 mm (2:40).": [f"8 {RUL} 3:45"],
    # Several lesions
    "An 8 mm RUL nodule (3:45) and a 5 mm LLL nodule (3:80).": [f"8 {RUL} 3:45", f"5 {LLL} 3:80"],
    "An 8 mm nodule, and in the left lower lobe, a 5 mm nodule.": ["8", f"5 {LLL}"],
    "Nodules: 8 mm RUL (3:45), 5 mm LLL (3:80).": [f"8 {RUL} 3:45", f"5 {LLL} 3:80"],
    "Nodules as follows:\n- RUL, 8 mm, series 3 image 45\n- LLL, 5 mm, series 3 image 80": [
        f"8 {RUL} 3:45",
        f"5 {LLL} 3:80",
    ],
    "Nodules in the RUL and LLL measure 8 and 5 mm, respectively.": [f"8 {RUL}", f"5 {LLL}"],
    "Nodules in the RUL and LLL measure 8 mm and 5 mm respectively (3:45, 3:80).": [
        f"8 {RUL} 3:45",
        f"5 {LLL} 3:80",
    ],
    "Multiple bilateral lung nodules, the largest in the LLL measuring 9 mm (4:100).": [
        f"9 {LLL} 4:100"
    ],
    "There are several liver lesions. The largest measures 3 cm (2:30).": ["30 liver 2:30"],
    "There are nodules of up to 4 mm in both lungs.": ["4 lung multiple"],
    "An 8 mm RUL nodule (3:45), and another in the LLL (3:80).": [f"8 {RUL} 3:45", f"{LLL} 3:80"],
    "1. 8 mm RUL nodule.\n2. 5 mm LLL nodule.": [f"8 {RUL}", f"5 {LLL}"],
    "A 3 cm RUL mass with a 5 mm satellite nodule.": [f"30 {RUL}", "5"],
    # One lesion in several sentences
    "There is a nodule in the RUL. It measures 8 mm (3:45).": [f"8 {RUL} 3:45"],
    "There is a nodule in the RUL (3:45). The nodule measures 8 mm.": [f"8 {RUL} 3:45"],
    "Nodule 1:\nLocation: left lower lobe\nSize: 7 mm\nSeries 4, image 80": [f"7 {LLL} 4:80"],
    "FINDINGS: An 8 mm nodule (3:45).\nIMPRESSION: 8 mm RUL nodule.": [f"8 {RUL} 3:45"],
    "FINDINGS: An 8 mm RUL nodule.\nIMPRESSION: 5 mm LLL nodule.": [f"8 {RUL}", f"5 {LLL}"],
    # Other measurements
    "The ascending aorta measures 4.2 cm (series 2, image 30). The spleen measures 13 cm.": [],
    "There is a RUL nodule. The spleen measures 13 cm.": [RUL],
    "There is a RUL nodule. The trachea measures 2 cm.": [RUL],
    "A RUL nodule lies 12 mm from the pleura and measures 8 mm.": [f"8 {RUL}"],
    "A 14 mm part-solid RUL nodule with a 5 mm solid component.": [f"14 {RUL}"],
    "A part-solid RUL nodule, whose solid component measures 5 mm.": [RUL],
    "Focal wall thickening of the sigmoid colon (series 2, image 90).": ["bowel 2:90"],
    # Other languages
    "Im rechten Oberlappen ein 12 mm großer Herd (Serie 4 Bild 451).": ["12 4:451"],
    "Nódulo de 1,5 x 1,1 cm en el lóbulo superior (serie 6, imagen 361).": ["15 6:361"],
    "Pas de nodule pulmonaire. Formation de 22 mm (série 2, coupe 45).": ["22 2:45"],
    "Zmiana ogniskowa 9x7 mm (seria 3, obraz 77), poprzednio 6 mm.": ["9 3:77"],
    "右肺上叶见结节，大小约1.2cm×0.8cm（序列4，图像87）。": ["12 4:87"],  # noqa: RUF001
}


@pytest.mark.parametrize(("text", "expected"), SENTENCES.items())
def test_mentions(text, expected):
    assert format_mentions(text) == expected


@pytest.mark.parametrize(
    ("description", "expected"),
    {
        "solid nodule": "solid",
        "non-solid nodule": "ground-glass",
        "ground-glass nodule without a solid component": "ground-glass",
        "ground glass nodule with a 4 mm solid component": "part-solid",
        "mixed solid and ground-glass nodule": "part-solid",
        "subsolid nodule": "",
    }.items(),
)
def test_density(description, expected):
    assert [m.density for m in extract(f"There is a 9 mm {description}.")] == [expected]


def test_a_mention_quotes_its_sentence_and_keeps_the_prior_size():
    text = "Normal heart. The RUL nodule measures 8 mm,\npreviously 6 mm. No effusion."
    (mention,) = extract(text)
    assert mention.sentence == "The RUL nodule measures 8 mm, previously 6 mm"
    assert text[mention.start : mention.end].split() == mention.sentence.split()
    assert (mention.finding, mention.prior_size_mm) == ("nodule", 6)


def test_the_number_of_mentions_is_limited():
    assert len(extract("There is a 5 mm nodule. " * 300)) == MAX_MENTIONS


WORDS = sorted({word for text in (*SENTENCES, *CITATIONS) for word in text.split(" ")})


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=30).map(" ".join))
def test_any_text_gives_mentions_inside_it(text):
    for mention in extract(text):
        assert 0 <= mention.start < mention.end <= len(text)
        assert mention.size_mm is None or mention.size_mm > 0
