"""Hits carry no identity until it is revealed, and an excluded hit voids its earlier answers."""

import json
import re
from io import BytesIO

import pytest
from playwright.sync_api import expect
from pydicom import dcmread

from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from tests.web.console_page import open_console
from tests.web.servers import READER_TOKEN, TOKEN, WEB_SETTINGS, WebNode, require_json

HIT_STUDY = SyntheticStudy.from_name(
    "identified",
    patient_name="Quaresma^Ingeborg",
    patient_id="MRN7710452",
    issuer="WESTCLINIC",
    accession="ACC5530917",
    birth_date="19510317",
    date="20190822",
    sex="F",
    description="Chest CT of Mrs Quaresma",
)
IDENTIFIERS = re.compile(
    "Quaresma|Ingeborg|MRN7710452|WESTCLINIC|ACC5530917|1951-?03-?17|2019-?08-?22"
)
DIAGNOSIS = "Plattenepithelkarzinom, Quaresma MRN7710452"


@pytest.fixture(scope="module")
def node(tmp_path_factory, lesions):
    images = build_ct_series(lesions[0].ct, HIT_STUDY)
    for image in images:
        image.SeriesDescription = "Thorax ACC5530917"
    mark = build_report(images, lesions[0].box, finding="Nodule", site="Lung")
    node = WebNode(tmp_path_factory.mktemp("identity"), web=WEB_SETTINGS, more='methods = ["comb"]')
    with node, node.create_client(TOKEN) as http:
        node.send([*lesions[0].datasets, *lesions[1].datasets, *images, mark])
        node.wait_until_idle()
        require_json(http.put("/api/label", json={"study": HIT_STUDY.uid, "text": DIAGNOSIS}))
        yield node


@pytest.fixture(scope="module")
def reader(node):
    with node.create_client(READER_TOKEN) as client:
        yield client


def list_reveals(node):
    return [
        (line["who"], line["study"]) for line in node.read_audit_log() if line["action"] == "reveal"
    ]


def test_identify_false_leaves_case_code_age_and_sex(reader, lesions):
    query = {"to": lesions[0].query_uid}
    identified = require_json(reader.get("/api/similar", params=query))
    answer = require_json(reader.get("/api/similar", params=query | {"identify": "false"}))
    assert not IDENTIFIERS.search(json.dumps(answer))
    assert answer["query"] == identified["query"]
    hit, identified_hit = answer["hits"][0], identified["hits"][0]
    assert (hit["study"], hit["age"], hit["sex"]) == (HIT_STUDY.uid, 68, "F")
    assert hit["case_code"] == identified_hit["case_code"]
    assert hit["label"]["text"] == "Plattenepithelkarzinom"
    assert [member["label_redacted"] for member in answer["hits"]] == [True, False]
    assert identified_hit["attributes"]["PatientID"] == HIT_STUDY.patient_id
    assert identified_hit["label"]["text"] == DIAGNOSIS
    assert hit.keys() - identified_hit.keys() == {"sex", "label_redacted"}

    study = require_json(reader.get(f"/api/answers/{answer['answer_kos']}/hits/1/study"))
    assert not IDENTIFIERS.search(json.dumps(study))
    assert study["stacks"][0]["description"] == "Thorax"


def test_each_reveal_returns_the_identity_and_is_audited(node, reader):
    before = list_reveals(node)
    for _ in range(2):
        revealed = require_json(reader.post(f"/api/studies/{HIT_STUDY.uid}/reveal"))
        assert revealed["attributes"]["PatientName"] == HIT_STUDY.patient_name
        assert revealed["diagnosis"] == DIAGNOSIS
    assert reader.post("/api/studies/1.2.3/reveal").status_code == 404
    assert list_reveals(node) == [*before, *[("web:reading-room@127.0.0.1", HIT_STUDY.uid)] * 2]


def test_the_console_receives_no_identity_before_the_click(browser, node, lesions):
    with open_console(browser, node) as console:
        page, responses = console.page, []
        page.on("response", lambda response: responses.append(response))
        for container in (console.hits.first, console.hit.element):
            page.goto("/#/blank")
            responses.clear()
            reveal_count = len(list_reveals(node))
            hit = console.open_study(lesions[0].study.uid)["hits"][0]
            expect(console.hits.first).to_contain_text(f"Case {hit['case_code']} · F 68 y")
            console.press_keys("j")
            expect(console.explanation).to_contain_text("%")
            assert console.hit.pixel_counts["grey"] > 10
            console.press_keys("e")
            expect(page.get_by_role("dialog")).to_contain_text(hit["case_code"])
            assert not IDENTIFIERS.search(page.content() + page.url + page.title())
            expect(page.get_by_label("Confirmed diagnosis")).to_have_value("")
            page.get_by_role("dialog").get_by_role("combobox").select_option("lesion")
            with console.expect_answer(), page.expect_response(re.compile("/why")):
                console.get_button("Save").click()  # must not store the redacted text
            expect(console.hit.element.get_by_role("link")).to_have_count(0)
            bodies = [r.text() for r in responses if "json" in r.headers.get("content-type", "")]
            assert len(bodies) > 3 and not IDENTIFIERS.search("".join(bodies))

            container.get_by_role("button", name="Reveal").click()
            for text in ("Quaresma, Ingeborg", HIT_STUDY.patient_id):
                expect(console.hits.first).to_contain_text(text)
                expect(console.hit.element).to_contain_text(text)
            expect(console.hits.first).to_contain_text(DIAGNOSIS)
            expect(console.hits.last).not_to_contain_text(lesions[1].study.patient_id)
            assert len(list_reveals(node)) == reveal_count + 1
            assert console.hit.pixel_counts["grey"] > 10


def test_every_route_of_an_answer_is_refused_once_a_hit_is_excluded(node, reader, lesions):
    answer = require_json(reader.get("/api/similar", params={"to": lesions[0].query_uid}))
    paths = require_json(reader.get("/openapi.json"))["paths"]
    bodies = {"put": {"alike": True}, "post": {"peer": "PACS"}}
    requests = [
        (method, path.format(answer_kos=answer["answer_kos"], rank=2, index=0), bodies.get(method))
        for path, methods in paths.items()
        for method in methods
        if "{answer_kos}" in path
    ]
    assert len(requests) >= 7
    series = f"/dicom-web/studies/{answer['query']['study']}/series/{answer['card_series']}"
    card = f"{series}/instances/{answer['hits'][0]['card']}"
    suffixes = ("", "/metadata", "/rendered", "/thumbnail", "/frames/1", "/bulk/7FE00010")
    requests += [("get", path, None) for path in (series, *(card + s for s in suffixes))]
    forwarded_card = f"{series}/instances/{answer['hits'][1]['card']}"
    content = reader.get(forwarded_card, headers={"Accept": "application/dicom"}).content
    node.send([dcmread(BytesIO(content))])
    requests += [("get", forwarded_card + suffix, None) for suffix in suffixes]
    requests.append(("post", f"/api/studies/{HIT_STUDY.uid}/reveal", None))
    node.run_command("exclude", "add", "--study", HIT_STUDY.uid)
    try:
        for method, path, body in requests:
            response = reader.request(method, path, json=body)
            assert response.status_code == 400 and "excluded" in response.text, path
    finally:
        node.run_command("exclude", "remove", "--study", HIT_STUDY.uid)
    assert reader.get(f"/api/answers/{answer['answer_kos']}/hits/1/picture").status_code == 200
