"""The JSON API, against a node in its own process."""

import re
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from dicomnode.rendering.panel import MARK_COLOUR
from retrieval.geometry import Box
from tests.running_node import get_private_value
from tests.web.servers import require_json


def find_similar(http, to, **parameters):
    return require_json(http.get("/api/similar", params={"to": to, **parameters}))


def list_hit_studies(answer):
    return [hit["study"] for hit in answer["hits"]]


def get_study_detail(http, case):
    return require_json(http.get(f"/api/studies/{case.study.uid}"))


def decode_array(response):
    assert response.status_code == 200, response.text
    shape = int(response.headers["X-Rows"]), int(response.headers["X-Columns"])
    return np.frombuffer(response.content, response.headers["X-Type"]).reshape(shape)


def convert_to_pixel(stack, point_mm):
    """Return the nearest slice of an axial stack, and the column and row of a point on it."""
    positions = np.array(stack["positions"])
    index = int(abs(positions[:, 2] - point_mm[2]).argmin())
    return index, (point_mm[:2] - positions[index, :2]) / stack["pixel_spacing"][::-1] + 0.5


def test_hits_are_ranked_as_c_find_ranks_them(node, http, lesions):
    answer = find_similar(http, lesions[0].query_uid, count=3)
    responses, _ = node.find_similar(lesions[0].query_uid, count=3)
    assert len(responses) == 3
    assert list_hit_studies(answer) == [item.StudyInstanceUID for item in responses]
    assert answer["answer_kos"] == get_private_value(responses[0], 0x18)


@pytest.mark.parametrize("separator", [",", "\\", None])
def test_a_box_finds_what_the_same_marked_lesion_does(http, lesions, separator):
    marked = find_similar(http, lesions[0].query_uid)
    box = [str(number) for number in marked["query"]["box"]]
    drawn = find_similar(
        http, marked["query"]["series"], box=separator.join(box) if separator else box
    )
    assert list_hit_studies(drawn) == list_hit_studies(marked)


def test_a_case_is_queried_by_its_id(http, lesions):
    [lesion] = get_study_detail(http, lesions[1])["lesions"]
    assert find_similar(http, lesion["study"], case=lesion["id"])["query"]["box"] == lesion["box"]
    other = {"to": lesions[0].study.uid, "case": lesion["id"]}
    assert http.get("/api/similar", params=other).status_code == 400


def test_filters_keep_exactly_the_hits_that_pass(http, lesions):
    to = lesions[0].query_uid
    hits = find_similar(http, to)["hits"]
    first = hits[0]
    day, sex = (first["attributes"][key] for key in ("StudyDate", "PatientSex"))
    ages = {h["study"]: require_json(http.get(f"/api/studies/{h['study']}"))["age"] for h in hits}

    def get_max_width(hit):
        return max(Box(hit["box"][:3], hit["box"][3:]).widths)

    for filters, passes in [
        ({"label": "*SPIC*"}, lambda h: "spic" in h["label"]["text"].lower()),
        ({"sex": sex.lower()}, lambda h: h["attributes"]["PatientSex"] == sex),
        ({"date_to": day}, lambda h: h["attributes"]["StudyDate"] <= day),
        (
            {"date_from": f"{day[:4]}-{day[4:6]}-{day[6:]}"},
            lambda h: h["attributes"]["StudyDate"] >= day,
        ),
        ({"age_min": max(ages.values())}, lambda h: ages[h["study"]] == max(ages.values())),
        ({"size_max": get_max_width(first)}, lambda h: get_max_width(h) <= get_max_width(first)),
    ]:
        expected = [hit["study"] for hit in hits if passes(hit)]
        assert expected and list_hit_studies(find_similar(http, to, **filters)) == expected, filters


@pytest.mark.parametrize(
    ("parameters", "status", "cause"),
    [
        ({"to": "1.2.3"}, 404, "unknown UID"),
        ({"to": ""}, 400, "to:"),
        ({"count": 0}, 400, "count:"),
        ({"count": 1001}, 400, "count:"),
        ({"count": "many"}, 400, "count:"),
        ({"method": "magic"}, 400, "unknown method"),
        ({"method": "hsm"}, 400, "compares PET-CTs"),
        ({"box": "1,2,3"}, 400, "box:"),
        ({"box": "0,0,0,nan,1,1"}, 400, "box.3:"),
        ({"box": "5,5,5,0,0,0"}, 400, "low corner"),
        ({"box": "900,900,900,910,910,910"}, 400, "outside the scan"),
        ({"date_from": "2024-13-01"}, 400, "StudyDate"),
        ({"age_min": "inf"}, 400, "age_min:"),
        ({"size_min": 30, "size_max": 20}, 400, "ends before it starts"),
        ({"lable": "cyst"}, 400, "lable:"),
    ],
)
def test_invalid_parameters_get_a_status_and_message(http, lesions, parameters, status, cause):
    response = http.get("/api/similar", params={"to": lesions[0].study.uid, **parameters})
    assert response.status_code == status and cause in response.json()["detail"]


def test_studies_are_found_by_name_id_accession_date_and_case_code(http, lesions):
    row = get_study_detail(http, lesions[2])
    keys = row["attributes"]
    given, family = keys["PatientName"].split("^")[::-1]
    for text in (f"{given} {family}".lower(), keys["PatientID"], keys["AccessionNumber"]):
        [match] = require_json(http.get("/api/studies", params={"q": text}))["studies"]
        assert (match["study"], match["lesion_count"]) == (row["study"], 1)
        assert [label["text"] for label in match["labels"]] == [lesions[2].finding]
    days = {"date_from": keys["StudyDate"], "date_to": keys["StudyDate"]}
    assert row["study"] in http.get("/api/studies", params=days).text
    assert require_json(http.get(f"/api/codes/{row['case_code'].lower()}"))["study"] == row["study"]
    assert http.get("/api/codes/0000-0000").status_code == 404


def test_any_uid_within_a_study_resolves_to_it(http, lesions):
    study = get_study_detail(http, lesions[0])
    [stack] = study["stacks"]
    for uid in (stack["series"], stack["images"][0]):
        assert require_json(http.get(f"/api/studies/{uid}")) == study


def test_study_pages_concatenate_to_the_full_list(http):
    unpaged = require_json(http.get("/api/studies", params={"q": "syn"}))
    pages = [
        require_json(http.get("/api/studies", params={"q": "syn", "limit": 4, "offset": offset}))
        for offset in range(0, len(unpaged["studies"]), 4)
    ]
    assert [row for page in pages for row in page["studies"]] == unpaged["studies"]
    assert pages[0]["more"] and not pages[-1]["more"]


def test_a_slice_holds_the_scan_s_hu(http, lesions):
    [stack] = get_study_detail(http, lesions[0])["stacks"]
    path = f"/api/series/{stack['series']}/slices"
    assert np.array_equal(decode_array(http.get(f"{path}/2")), lesions[0].ct.voxels[2])
    assert np.allclose(stack["positions"][2], lesions[0].ct.to_mm((2, 0, 0)), atol=0.01)
    for missing in (f"{path}/-1", f"{path}/99", f"{path}/0?phase=1", f"{path}/0/suv"):
        assert http.get(missing).status_code == 404
    shifted = [http.get(f"{path}/2", params={"image": uid}) for uid in stack["images"][1:3]]
    assert [response.status_code for response in shifted] == [409, 200]


def test_suv_is_resampled_to_the_ct_slice(http, petcts):
    from scipy.ndimage import map_coordinates

    case = petcts[0]
    ct, pet = get_study_detail(http, case)["stacks"]
    assert ct["pet_series"] == pet["series"]
    index, _ = convert_to_pixel(ct, np.array(case.box.centre))
    suv = decode_array(http.get(f"/api/series/{ct['series']}/slices/{index}/suv"))
    cells = (np.indices(suv.shape).T + 0.5) * np.divide(case.ct.voxels.shape[1:], suv.shape) - 0.5
    points_mm = case.ct.to_mm(np.insert(cells, 0, index, axis=-1))
    expected = map_coordinates(case.suv.voxels, case.suv.to_indices(points_mm).T, order=1)
    assert expected.max() > 5 and np.allclose(suv, expected, atol=0.05)


def test_a_line_grows_into_the_lesion_s_box(http, lesions):
    case = lesions[0]
    [stack] = get_study_detail(http, case)["stacks"]
    index, centre = convert_to_pixel(stack, np.array(case.box.centre))
    half_length = np.array([case.box.widths[0] / 2 / stack["pixel_spacing"][1], 0])
    path = f"/api/series/{stack['series']}/slices/{index}/grow"
    line = [(centre - half_length).tolist(), (centre + half_length).tolist()]
    box = require_json(http.post(path, json={"points": line}))["box"]
    assert Box(box[:3], box[3:]).iou(case.box) > 0.4
    answer = find_similar(http, stack["series"], box=box, phase=0)
    explanation = require_json(http.get(f"/api/answers/{answer['answer_kos']}/hits/1/why"))
    assert sum(p["distance"] for p in explanation["parts"]) == pytest.approx(
        answer["hits"][0]["distance"], rel=1e-3
    )
    for points in ([], [[-5, 3]], [[1, 2, 3]]):
        assert http.post(path, json={"points": points}).status_code == 400


def test_the_parts_explain_the_distance(http, lesions):
    answer = find_similar(http, lesions[0].query_uid, method="COMB")
    explanation = require_json(http.get(f"/api/answers/{answer['answer_kos']}/hits/2/why"))
    assert [part["name"] for part in explanation["parts"]] == ["ehist", "d10", "size"]
    assert sum(part["share"] for part in explanation["parts"]) == pytest.approx(1)
    assert explanation["query_lines"] == explanation["hit_lines"] == []


def test_a_hit_is_compared_with_the_query_side_by_side(http, lesions):
    answer = find_similar(http, lesions[0].query_uid, site="lung")
    hit = next(hit for hit in answer["hits"] if hit["study"] == lesions[3].study.uid)
    path = f"/api/answers/{answer['answer_kos']}/hits/{hit['rank']}/why"
    rows = {row["name"]: row for row in require_json(http.get(path))["comparison"]}
    assert list(rows) == ["Size", "Density", "Margin", "Site"]
    assert rows["Density"]["query"].startswith("solid")
    assert rows["Density"]["hit"].startswith("ground-glass")
    assert (rows["Density"]["agrees"], rows["Site"]["agrees"], hit["close"]) == (False, True, False)
    assert find_similar(http, lesions[0].query_uid, site="liver")["hits"] == []


def test_methods_are_listed_by_kind_and_site(http, lesions):
    def list_names(**parameters):
        return [row["name"] for row in require_json(http.get("/api/methods", params=parameters))]

    in_lung = list_names(kind="lesion", site="lung")
    assert in_lung[0] == "nodule" and "hsm" not in in_lung
    assert set(list_names(kind="lesion", site="liver")) == set(in_lung[1:])
    assert get_study_detail(http, lesions[0])["lesions"][0]["methods"] == in_lung
    assert http.get("/api/methods?site=lung").status_code == 400


def test_nodule_is_explained_by_the_ratings_that_it_predicts(http, lesions):
    answer = find_similar(http, lesions[0].query_uid, method="NODULE")  # a smooth, solid nodule

    def get_shares(case):
        hit = next(hit for hit in answer["hits"] if hit["study"] == case.study.uid)
        explanation = require_json(
            http.get(f"/api/answers/{answer['answer_kos']}/hits/{hit['rank']}/why")
        )
        assert sum(p["distance"] for p in explanation["parts"]) == pytest.approx(
            hit["distance"], rel=1e-3
        )
        return {part["name"]: part["share"] for part in explanation["parts"]}

    spiculated, ground_glass = get_shares(lesions[2]), get_shares(lesions[3])
    assert spiculated["spiculation"] > ground_glass["spiculation"]
    assert ground_glass["texture"] > spiculated["texture"]


def test_hsm_s_partition_crosses_at_the_tumour(http, petcts):
    answer = find_similar(http, petcts[0].study.uid)
    explanation = require_json(http.get(f"/api/answers/{answer['answer_kos']}/hits/1/why"))
    for lines, case in (
        (explanation["query_lines"], petcts[0]),
        (explanation["hit_lines"], petcts[1]),
    ):
        middles = [np.add(e["start"], e["end"]) / 2 for e in lines if e["level"] == 1]
        assert len(lines) == 10
        for axis in (0, 1):
            assert any(case.box.low[axis] < m[axis] < case.box.high[axis] for m in middles)


def test_rendered_cases_outline_the_lesion(http, lesions):
    answer = f"/api/answers/{find_similar(http, lesions[0].query_uid, count=2)['answer_kos']}"
    stored = f"/api/cases/{get_study_detail(http, lesions[0])['lesions'][0]['id']}"
    for path in (answer, f"{answer}/hits/2", stored):
        image = np.array(Image.open(BytesIO(http.get(f"{path}/picture?size=160").content)))
        assert image.shape == (160, 160, 3) and (image == MARK_COLOUR).all(axis=2).any()
    assert Image.open(BytesIO(http.get(f"{answer}/cards.png").content)).format == "PNG"
    for missing in (f"{answer}/hits/3", "/api/answers/1.2.3", "/api/cases/99999"):
        assert http.get(f"{missing}/picture").status_code == 404


def test_a_label_is_edited_and_removed(http, lesions):
    def get_hit():
        hits = find_similar(http, lesions[0].query_uid)["hits"]
        return next(item for item in hits if item["study"] == lesions[4].study.uid)

    locator = {key: get_hit()[key] for key in ("study", "series", "box")}
    label = require_json(http.put("/api/label", json={**locator, "text": "<b>Hamartoma</b>"}))[
        "label"
    ]
    assert label == {"text": "<b>Hamartoma</b>", "source": "diagnosis", "scope": "lesion"}
    assert get_hit()["label"] == label
    require_json(http.put("/api/label", json={**locator, "text": ""}))
    assert get_hit()["label"]["text"] == lesions[4].finding
    elsewhere = {**locator, "box": [500, 500, 500, 510, 510, 510], "text": "Cyst"}
    assert http.put("/api/label", json=elsewhere).status_code == 404


def test_a_whole_study_is_labelled(http, petcts):
    require_json(http.put("/api/label", json={"study": petcts[1].study.uid, "text": "NSCLC"}))
    assert get_study_detail(http, petcts[1])["diagnosis"] == "NSCLC"
    assert find_similar(http, petcts[0].study.uid)["hits"][0]["label"]["scope"] == "study"


def test_feedback_is_returned_with_the_hits(reader, lesions):
    path = (
        f"/api/answers/{find_similar(reader, lesions[3].query_uid)['answer_kos']}/hits/2/feedback"
    )
    for alike in (True, False, None):
        require_json(reader.put(path, json={"alike": alike}))
        ratings = [hit["alike"] for hit in find_similar(reader, lesions[3].query_uid)["hits"]]
        assert ratings[:3] == [None, alike, None]


def test_methods_and_display_presets_are_listed(http):
    kinds = {item["name"]: item["kind"] for item in require_json(http.get("/api/methods"))}
    assert (kinds["comb"], kinds["hsm"]) == ("lesion", "petct")
    assert np.shape(require_json(http.get("/api/display"))["hot"]) == (256, 4)


def test_an_answer_is_sent_only_to_a_listed_peer(http, lesions):
    path = f"/api/answers/{find_similar(http, lesions[0].query_uid)['answer_kos']}/send"
    response = http.post(path, json={"peer": "PACS"})
    assert response.status_code == 400 and "[peers]" in response.json()["detail"]
    assert (
        require_json(http.get("/api/destinations"))
        == require_json(http.get("/api/admin"))["outbox"]
        == []
    )


def test_the_administrator_sees_the_node_s_state(http):
    overview = require_json(http.get("/api/admin"))
    assert overview["status"]["petct_studies"] == 2 and overview["disk"]["free_bytes"] > 0
    assert require_json(http.post("/api/admin/retry")) == {"retried": 0, "tasks": 0}


def test_openapi_has_unique_operation_ids_and_every_path_parameter(anonymous_client):
    paths = require_json(anonymous_client.get("/openapi.json"))["paths"]
    operations = [(path, item) for path, methods in paths.items() for item in methods.values()]
    assert len({item["operationId"] for _, item in operations}) == len(operations)
    for path, operation in operations:
        declared = [item["name"] for item in operation["parameters"] if item["in"] == "path"]
        assert sorted(declared) == sorted(re.findall("{(.+?)}", path))


def test_openapi_names_every_field_of_an_answer(anonymous_client, http, lesions):
    schemas = require_json(anonymous_client.get("/openapi.json"))["components"]["schemas"]
    answer = find_similar(http, lesions[0].query_uid)
    assert answer.keys() == schemas["AnswerSummary"]["properties"].keys()
    assert answer["hits"][0].keys() == schemas["HitSummary"]["properties"].keys()
