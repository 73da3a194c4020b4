"""An administrator's jobs, each done twice, against a node and a PACS in their own processes."""

import re
import signal
import socket
import subprocess
from contextlib import contextmanager
from copy import deepcopy

import pytest
from playwright.sync_api import expect
from pydicom import dcmread

from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from tests.ports import find_free_port
from tests.prerequisites import require_program
from tests.routing.helpers import wait_until
from tests.web.browser import replace_timer_delay
from tests.web.console_page import open_console
from tests.web.servers import READER_TOKEN, WEB_SETTINGS, WebNode, require_json

REFRESH_MS, SLOW_RESPONSE_MS = 2000, 4000  # as in pages/admin.js
PACS_PORT = find_free_port()
TIME = r"at \d\d:\d\d:\d\d"

_LIST_CLIPPED_CONTROLS = """() => [...document.querySelectorAll("a, button, input, select")]
  .filter((control) => {
    const { left, right, width } = control.getBoundingClientRect();
    const isTextClipped = control.matches("button") && control.scrollWidth > control.clientWidth;
    return width > 0 && (left < 0 || right > innerWidth || isTextClipped);
  })
  .map((control) => control.outerHTML)"""


@pytest.fixture(scope="module")
def node(tmp_path_factory, lesions):
    extra_settings = f'methods = ["comb"]\n[peers.STORESCU]\n[peers.PACS]\nport = {PACS_PORT}'
    directory = tmp_path_factory.mktemp("admin")
    with WebNode(
        directory, web=WEB_SETTINGS, dicom="timeout_seconds = 3", more=extra_settings
    ) as running:
        running.send([dataset for case in lesions[:4] for dataset in case.datasets])
        running.wait_until_idle()
        yield running


@pytest.fixture
def console(browser, node):
    with open_console(browser, node) as console:
        replace_timer_delay(console.page, REFRESH_MS, 300)
        yield console


@contextmanager
def run_pacs(output_directory):
    """Yield storescp's process. It writes a new file for each object, even a repeated one."""

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", PACS_PORT)) == 0

    command = [require_program("storescp"), "+uf", "-od", output_directory, str(PACS_PORT)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening)
            yield process
        finally:
            process.kill()


@contextmanager
def freeze_process(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def get_section(console, name):
    return console.page.get_by_role("region", name=name, exact=True)


def confirm_dialog(console, verb):
    dialog = console.page.get_by_role("dialog")
    dialog.get_by_role("button", name=verb, exact=True).click()
    expect(dialog).to_have_count(0)


def send_answer(http, **query):
    answer = require_json(http.get("/api/similar", params=query))
    response = http.post(f"/api/answers/{answer['answer_kos']}/send", json={"peer": "PACS"})
    assert response.status_code == 202
    return answer


def list_received_kos(output_directory):
    return [
        dataset for dataset in map(dcmread, output_directory.iterdir()) if dataset.Modality == "KO"
    ]


def test_peers_and_problems_agree_as_the_pacs_stops_and_starts(console, tmp_path):
    console.page.goto("/#/admin")
    peers, problems = (get_section(console, name) for name in ("Peers", "Problems"))
    for _ in range(2):
        with run_pacs(tmp_path):
            console.get_button("Check peers").click()
            expect(peers).to_contain_text(re.compile(f"Reachable {TIME}.*Echo: it answers{TIME}"))
            expect(problems).to_contain_text("Nothing needs attention")
        console.get_button("Check peers").click()
        expect(peers).to_contain_text(re.compile(f"Unreachable {TIME}.*Last reached"))
        expect(peers).not_to_contain_text("it answers")
        expect(problems).to_contain_text("PACS is unreachable")


def test_a_frozen_pacs_stays_a_problem_through_a_retry(console, http, lesions, tmp_path):
    console.page.goto("/#/admin")
    peers, problems, stuck = (get_section(console, n) for n in ("Peers", "Problems", "Stuck items"))
    with run_pacs(tmp_path) as pacs:
        console.get_button("Check peers").click()
        expect(peers).to_contain_text("Echo: it answers")
        with freeze_process(pacs):
            send_answer(http, to=lesions[0].query_uid, count=1)
            for button in (console.get_button("Retry now"), console.get_button("Retry")):
                expect(problems).to_contain_text("Answers waiting for PACS")
                with console.page.expect_response(re.compile("/retry$")):
                    button.click()
                assert not require_json(http.get("/api/admin"))["peers"][1]["reachable"]
                expect(stuck).to_contain_text("Trying now")
                assert "waiting for PACS" in problems.inner_text()
                assert "Unreachable" in peers.inner_text()
                assert "it answers" not in peers.inner_text()
        console.get_button("Retry now").click()
        expect(get_section(console, "Outbox")).to_contain_text(re.compile(f"Sent {TIME}"))
        expect(problems).to_contain_text("Nothing needs attention")


def test_a_frozen_node_does_not_look_healthy(console, node):
    page = console.page
    replace_timer_delay(page, SLOW_RESPONSE_MS, 1000)
    page.goto("/#/admin")
    for _ in range(2):
        expect(page.locator(".health")).to_contain_text(re.compile(f"Running {TIME}"))
        expect(page.get_by_role("alert")).to_be_hidden()
        with freeze_process(node.process):
            expect(page.get_by_role("alert")).to_contain_text("the node does not answer")
            expect(page.locator(".health")).to_have_text("State unknown")
            expect(page.get_by_text("Nothing needs attention")).to_have_count(0)


def test_a_stuck_row_keeps_its_selection_and_can_be_dropped(console, http, lesions):
    page, stuck = console.page, get_section(console, "Stuck items")
    page.goto("/#/admin")
    for case, name in zip(lesions[1:3], ("Stuck items", "Outbox"), strict=True):
        send_answer(http, to=case.query_uid, count=1)
        expect(stuck).to_contain_text(case.study.uid)
        section = get_section(console, name)
        section.get_by_text(case.study.uid).click()
        text = section.inner_text()
        expect(section).not_to_have_text(text, use_inner_text=True)
        assert page.evaluate("String(getSelection())") == case.study.uid
        console.get_button("Drop").click()
        confirm_dialog(console, "Drop")
        expect(stuck).to_be_hidden()
        expect(get_section(console, "Outbox")).not_to_contain_text(case.study.uid)


def test_the_same_hits_are_delivered_once_and_their_state_is_shown(
    console, http, lesions, tmp_path
):
    page, status = console.page, console.page.get_by_role("status", name="Delivery")
    for sent_count, case in enumerate(lesions[1:3], 1):
        console.open_study(case.study.uid)
        console.get_button("Send to PACS").dblclick()
        console.get_button("Send").dblclick(delay=100)
        expect(status).to_contain_text("Not yet delivered to PACS")
        assert "box" not in console.url_parameters
        with run_pacs(tmp_path):
            require_json(http.post("/api/admin/retry"))
            expect(status).to_contain_text(re.compile(f"Delivered to PACS {TIME}"))
            with console.expect_answer():
                page.reload()
            expect(status).to_contain_text("Delivered")
            console.press_keys("s")
            expect(page.get_by_role("dialog")).to_contain_text(re.compile(f"Already sent {TIME}"))
            confirm_dialog(console, "Send")
            expect(page.get_by_text("It was not sent again")).to_be_visible()
        assert len(list_received_kos(tmp_path)) == sent_count
        assert console.query.pixel_counts["grey"] > 10
    with run_pacs(tmp_path):
        console.press_keys("s")
        page.get_by_label("Send it again").check()
        confirm_dialog(console, "Send")
        wait_until(lambda: len(list(tmp_path.glob("KO*"))) == 3)
        expect(status).to_contain_text("Delivered")


def test_typed_text_is_saved_after_its_scope_is_changed(console, http, lesions):
    page, uid = console.page, lesions[3].study.uid
    console.open_study(uid)
    for text, scope in (("Sarcoid", "study"), ("Granuloma", "lesion")):
        console.get_button("Edit label").click()
        page.get_by_label("Confirmed diagnosis").fill(text)
        page.get_by_role("dialog").get_by_role("combobox").select_option(scope)
        with console.expect_answer():
            confirm_dialog(console, "Save")
        expect(page.get_by_role("group", name="What to ask about")).to_contain_text(text)
        assert console.query.pixel_counts["grey"] > 10
    study = require_json(http.get(f"/api/studies/{uid}"))
    assert (study["diagnosis"], study["lesions"][0]["label"]["text"]) == ("Sarcoid", "Granuloma")


def test_answers_that_show_a_former_label_are_replaced(console, node, http, lesions, tmp_path):
    page, hit_study = console.page, lesions[3].study
    unmarked = build_ct_series(lesions[3].ct, SyntheticStudy.from_name("unmarked"))
    node.send(unmarked)
    node.wait_until_idle()
    [lesion] = require_json(http.get(f"/api/studies/{hit_study.uid}"))["lesions"]
    locator = {key: lesion[key] for key in ("study", "series", "box")}
    require_json(http.put("/api/label", json=locator | {"text": "Granuloma"}))
    path = f"/api/studies/{hit_study.uid}/outdated-answers"

    def wait_until_sent():
        wait_until(lambda: not require_json(http.get("/api/admin"))["status"]["outbox"])

    with run_pacs(tmp_path):
        require_json(http.post("/api/admin/retry"))
        send_answer(http, to=unmarked[0].SeriesInstanceUID, box=lesion["box"], count=1)
        console.open_study(hit_study.uid)
        for text, is_postponed in (("Hamartoma", False), ("Adenocarcinoma", True)):
            wait_until_sent()
            console.get_button("Edit label").click()
            page.get_by_label("Confirmed diagnosis").fill(text)
            console.get_button("Save").click()
            dialog = page.get_by_role("dialog", name="1 sent answer shows a former label")
            expect(dialog.get_by_role("table")).to_contain_text("PACS")
            [outdated] = require_json(http.get(path))
            if is_postponed:
                confirm_dialog(console, "Cancel")
                console.get_button("Review").click()
            confirm_dialog(console, "Replace")
            expect(console.get_button("Review")).to_have_count(0)
            wait_until_sent()
            latest = require_json(http.get("/api/admin"))["outbox"][0]
            assert (latest["state"], latest["replaces"]) == ("sent", outdated["kos"])
            assert require_json(http.get(path)) == []
            assert any(text in kos.to_json() for kos in list_received_kos(tmp_path))
            assert console.query.pixel_counts["grey"] > 10


def test_conflicts_are_decided_on_either_page(browser, console, node, http, lesions):
    page, study = console.page, SyntheticStudy.from_name("disputed")
    *images, last = build_ct_series(lesions[0].ct, study)
    node.send(images)
    for route, verb, expected_id in (
        ("admin", "Discard", study.patient_id),
        (f"study/{study.uid}", "Accept", "CLAIMED"),
    ):
        claimant = deepcopy(last)
        claimant.PatientID = "CLAIMED"
        node.send([claimant])
        node.wait_until_idle()
        with open_console(browser, node, READER_TOKEN) as reader:
            reader.page.goto(f"/#/study/{study.uid}")
            expect(reader.page.get_by_text("An administrator can resolve it")).to_be_visible()
            expect(reader.get_button("Accept")).to_have_count(0)
        page.goto(f"/#/{route}")
        expect(page.get_by_text("claimed for CLAIMED")).to_be_visible()
        console.get_button(verb).click()
        confirm_dialog(console, verb)
        expect(page.get_by_text("claimed for CLAIMED")).to_have_count(0)
        node.wait_until_idle()
        assert require_json(http.get(f"/api/studies/{study.uid}"))["attributes"]["PatientID"] == (
            expected_id
        )
    expect(console.query.element).to_contain_text(f"/ {len(images) + 1}")
    assert console.query.pixel_counts["grey"] > 3


def test_a_conflict_with_rival_or_excluded_patients_is_only_discarded(console, node, http, lesions):
    page, conflicts = console.page, get_section(console, "Conflicts")
    banned = {"patient_ids": ["BANNED"], "level": "never-stored"}
    require_json(http.post("/api/admin/exclusions", json=banned))
    for patient_ids, consequence in (
        (["A", "B"], "is deleted"),
        (["BANNED"], "may be a hit again"),
    ):
        study = SyntheticStudy.from_name(f"claimed{len(patient_ids)}")
        first, *claimants = build_ct_series(lesions[0].ct, study)[: len(patient_ids) + 1]
        for claimant, patient_id in zip(claimants, patient_ids, strict=True):
            claimant.PatientID = patient_id
        for datasets in ([first], claimants):
            node.send(datasets)
            node.wait_until_idle()
        [conflict] = require_json(http.get("/api/admin"))["conflicts"]
        assert http.post(f"/api/admin/conflicts/{conflict['id']}/accept").status_code == 400
        page.goto("/#/admin")
        expect(conflicts.get_by_role("button")).to_have_text(["Discard"])
        console.get_button("Discard").click()
        expect(page.get_by_role("dialog")).to_contain_text(consequence)
        confirm_dialog(console, "Discard")
        expect(conflicts).to_be_hidden()
        attributes = require_json(http.get(f"/api/studies/{study.uid}"))["attributes"]
        assert attributes["PatientID"] == study.patient_id
    require_json(http.post("/api/admin/exclusions/remove", json={"patient_ids": ["BANNED"]}))


def test_problems_are_dismissed(console, node, lesions):
    console.page.goto("/#/admin")
    problems = get_section(console, "Problems")
    for name, case in (("first", lesions[0]), ("second", lesions[1])):
        mark = deepcopy(case.datasets[-1])
        mark.SOPInstanceUID = mark.file_meta.MediaStorageSOPInstanceUID = SyntheticStudy.from_name(
            name
        ).uid
        for element in mark.iterall():
            if element.keyword == "GraphicData":
                element.value = [5000.0 + value for value in element.value]
        node.send([mark])
        expect(problems).to_contain_text(mark.SOPInstanceUID)
        problems.get_by_role("button", name="Dismiss").click()
        confirm_dialog(console, "Dismiss")
        expect(problems).not_to_contain_text(mark.SOPInstanceUID)


def list_hit_studies(http, case):
    hits = require_json(http.get("/api/similar", params={"to": case.query_uid}))["hits"]
    return {hit["study"] for hit in hits}


def test_exclusions_are_added_and_removed(console, http, lesions):
    page, section = console.page, get_section(console, "Exclusion list")
    page.goto("/#/admin")
    study = lesions[1].study

    def submit_subject(opener, kind, identifier, verb):
        console.get_button(opener).click()
        page.get_by_label("Identified by").select_option(kind)
        page.get_by_label("Identifier").fill(identifier)
        confirm_dialog(console, verb)

    for kind, identifier in (("patient", study.patient_id), ("study", study.accession)):
        submit_subject("Exclude…", kind, identifier, "Exclude")
        expect(section.get_by_title(study.uid)).to_be_visible()
        assert study.uid not in list_hit_studies(http, lesions[0])
        if kind == "patient":
            submit_subject("Remove by ID…", kind, identifier, "Remove")
        else:
            console.get_button("Remove").click()
            confirm_dialog(console, "Remove")
        expect(section).to_contain_text("Nobody is excluded")
        assert study.uid in list_hit_studies(http, lesions[0])


def test_an_opt_out_file_lifts_only_after_confirmation(console, http, lesions):
    page, rows = console.page, get_section(console, "Exclusion list").locator("tbody tr")
    page.goto("/#/admin")
    first, second = (case.study for case in lesions[1:3])

    def sync_file(*lines):
        with page.expect_file_chooser() as chooser:
            console.get_button("Sync opt-outs…").click()
        content = "\n".join(lines).encode()
        chooser.value.set_files({"name": "list.csv", "mimeType": "text/csv", "buffer": content})

    sync_file("MRN", first.patient_id, second.patient_id)
    expect(page.get_by_text("holds 2 patients: 2 added, 0 lifted")).to_be_visible()
    for verb, row_count in (("Cancel", 2), ("Lift", 1)):
        sync_file("MRN", second.patient_id)
        expect(page.get_by_role("dialog")).to_contain_text("Lift 1 earlier opt-out?")
        assert first.uid not in list_hit_studies(http, lesions[0])
        confirm_dialog(console, verb)
        expect(rows).to_have_count(row_count)
    hit_studies = list_hit_studies(http, lesions[0])
    assert first.uid in hit_studies and second.uid not in hit_studies
    sync_file("Name", "Somebody")
    expect(page.get_by_text("the file has no column named patient id")).to_be_visible()
    console.expect_failed_request(400)

    path = "/api/admin/exclusions/sync"
    miscounted = require_json(http.post(path, params={"lift_count": 2}, content=b"MRN\nnobody"))
    assert (miscounted["absent_count"], miscounted["lifted_count"]) == (1, 0)
    large_file = b"MRN,Note\n" + b"nobody,opted out by letter\n" * 4000  # over the limit on JSON
    assert require_json(http.post(path, content=large_file))["patient_count"] == 1


def test_no_route_of_the_page_is_open_to_a_reader(node, lesions):
    with node.create_client(READER_TOKEN) as reader:
        paths = require_json(reader.get("/openapi.json"))["paths"]
        for path in (path for path in paths if "/admin" in path or "outdated" in path):
            for method in paths[path]:
                response = reader.request(method, re.sub("{.*?}", "1", path), json={})
                assert response.status_code == 403, path


def test_no_control_is_cut_off_at_phone_width(browser, node, http, lesions):
    send_answer(http, to=lesions[3].query_uid, count=1)
    for width in (360, 412):
        with open_console(browser, node, size=(width, 740)) as console:
            page = console.page
            page.goto("/#/")
            expect(page.locator("tbody a").first).to_be_visible()
            assert page.evaluate(_LIST_CLIPPED_CONTROLS) == []
            console.open_study(lesions[0].study.uid)
            console.get_button("Filters").click()
            console.hits.last.get_by_role("button").first.click()
            expect(console.explanation).to_contain_text("%")
            for pane in (console.query, console.hit):
                expect(pane.canvas).to_be_in_viewport(ratio=0.9)
                assert pane.pixel_counts["outline"]
            assert page.evaluate(_LIST_CLIPPED_CONTROLS) == []
            page.goto("/#/admin")
            expect(console.get_button("Drop")).to_be_visible()
            assert page.evaluate(_LIST_CLIPPED_CONTROLS) == []
