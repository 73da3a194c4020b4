"""`/open`, with a real Orthanc as the PACS and a real OpenID provider. Also the console's lock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect
from pydicom.uid import MRImageStorage, SecondaryCaptureImageStorage

from dicomnode.network.series_fetch import fetch_series
from dicomnode.node import Node
from dicomnode.settings import Settings, load_settings
from dicomnode.storage import outbox
from dicomnode.storage.triggers import RULE_EVALUATIONS
from dicomnode.synthetic.archive import generate_lesion_case
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.web.launch import StudyFetcher, find_candidates, list_launch_peers
from tests.orthanc import Orthanc
from tests.web.browser import open_tab, save_screenshot
from tests.web.console_page import ConsolePage
from tests.web.oidc_provider import (
    ADMINISTRATOR,
    READER,
    USER_WITHOUT_ROLE,
    OidcProvider,
    submit_account,
)
from tests.web.servers import READER_TOKEN, TOKEN, WEB_SETTINGS, WebNode, require_json

PEERS = """
[peers.PACS]
port = {port}
[peers.STORESCU]
[[rules]]
send_to = "PACS"
min_closeness = 0
"""
DIRECTORY_BUTTON = "Sign in with your hospital account"


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    return Orthanc(tmp_path_factory.mktemp("pacs"))


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with OidcProvider(tmp_path_factory.mktemp("provider")) as provider:
        yield provider


@pytest.fixture(scope="module")
def node(tmp_path_factory, pacs, provider):
    web = WEB_SETTINGS + provider.format_settings()
    node = WebNode(tmp_path_factory.mktemp("launch"), PEERS.format(port=pacs.port), web=web)
    pacs.modalities["DICOMNODE"] = node.port
    provider.start(node.url)
    with pacs, node:
        yield node


@pytest.fixture(scope="module")
def http(node):
    with node.create_client(READER_TOKEN) as client:
        yield client


@pytest.fixture(scope="module")
def create_study(lesions):
    def create(name, **fields):
        study = SyntheticStudy.from_name(f"Launch{name}", **fields)
        return study, build_ct_series(lesions[0].ct, study)

    return create


@pytest.fixture
def page(node, browser, provider):
    with open_tab(browser, node.url, other_origins=["http://localhost:"]) as page:
        yield page
        discard_statuses(page, 401)  # before each sign-in


def discard_statuses(page, *statuses):
    """Chromium logs each failed request as an error."""
    texts = [f"status of {status}" for status in statuses]
    page.errors[:] = [error for error in page.errors if not any(t in error for t in texts)]


def run_launch(node, http, **link):
    """Return the last status of a launch."""
    result = require_json(http.post("/api/open", json=link))

    def is_finished(_):
        if result["status"] in ("fetching", "indexing"):
            result.update(require_json(http.get("/api/open", params={"study": result["study"]})))
        return result["status"] not in ("fetching", "indexing")

    node.wait_until(is_finished)
    return result


def list_stored_uids(http, study):
    response = http.get("/dicom-web/instances", params={"StudyInstanceUID": study.uid})
    return {row["00080018"]["Value"][0] for row in (response.json() if response.content else [])}


def list_audit_lines(node, action, study):
    return [
        line
        for line in node.read_audit_log()
        if line["action"] == action and study.uid in str(line)
    ]


@contextmanager
def serve_pacs_page(links):
    """Yield the URL of a worklist on another site than the node."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            anchors = "".join(f'<a href="{url}">Study {i}</a> ' for i, url in enumerate(links))
            self.wfile.write(anchors.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://localhost:{server.server_port}/"
        server.shutdown()


def test_two_users_cause_one_fetch_and_no_rule_answers(node, pacs, http, petcts):
    for case in (generate_lesion_case(31, "solid", small=True), petcts[0]):
        study = case.study
        pacs.upload(*case.datasets)
        links = [{"accession": f" {study.accession.lower()} "}, {"study": study.uid}]
        with ThreadPoolExecutor() as pool, node.create_client(TOKEN) as other_http:
            futures = [
                pool.submit(run_launch, node, client, **link)
                for client, link in zip((http, other_http), links, strict=True)
            ]
            results = [future.result() for future in futures]
        results.append(run_launch(node, http, accession=study.accession))
        assert {(item["status"], item["study"]) for item in results} == {("ready", study.uid)}
        assert list_stored_uids(http, study) == {item.SOPInstanceUID for item in case.datasets}
        assert len(list_audit_lines(node, "store", study)) == len(case.datasets)
        assert {line["who"] for line in list_audit_lines(node, "open", study)} == {
            "web:reading-room@127.0.0.1",
            "web:administrator@127.0.0.1",
        }
        assert study.accession not in str(node.read_audit_log()) + node.log.read_text()

        node.wait_until_idle()
        detail = require_json(http.get(f"/api/studies/{study.uid}"))
        assert detail["lesions"] or detail["petct"]  # which the rule would answer if it came live
        with node.open_store() as store, store.read() as txn:
            assert RULE_EVALUATIONS.count(txn) == outbox.DELIVERIES.count(txn) == 0
        assert len(pacs.list_instances(study.uid)) == len(case.datasets)


def test_only_what_is_missing_and_usable_is_fetched(node, pacs, http, create_study):
    study, images = create_study("Partial")
    dose_screen = deepcopy(images[0])
    dose_screen.SOPClassUID = SecondaryCaptureImageStorage
    dose_screen.SeriesInstanceUID, dose_screen.SOPInstanceUID = "1.2.3.1", "1.2.3.2"
    node.send(images[:2])
    pacs.upload(dose_screen)
    for count in (4, len(images)):  # the PACS receives the rest between the two launches
        pacs.upload(*images[:count])
        assert run_launch(node, http, accession=study.accession)["status"] == "ready"
        assert list_stored_uids(http, study) == {item.SOPInstanceUID for item in images[:count]}
        assert len(list_audit_lines(node, "store", study)) == count


def test_a_running_fetch_is_shared_and_counts_its_objects(node, pacs, create_study, monkeypatch):
    study, images = create_study("Counted")
    node.send(images[:2])
    pacs.upload(*images)
    has_started, may_continue = threading.Event(), threading.Event()

    def fetch_when_allowed(*arguments):
        has_started.set()
        may_continue.wait(60)
        return fetch_series(*arguments)

    monkeypatch.setattr("dicomnode.web.launch.fetch_series", fetch_when_allowed)
    with Node(load_settings(node.config)) as local_node:
        fetcher = StudyFetcher(local_node, is_stopping=lambda: False)
        [candidate], _ = find_candidates(
            local_node.store, local_node.settings, "AccessionNumber", study.accession
        )
        fetch = fetcher.start_fetch(candidate)
        assert has_started.wait(60)
        assert fetcher.start_fetch(candidate) is fetch
        assert fetcher.count_objects(fetch) == (2, len(images))
        may_continue.set()
        assert fetch.done.wait(60) and fetch.error is None
        assert fetcher.count_objects(fetch) == (len(images), len(images))


def test_wildcards_and_lists_match_nothing(node, pacs, http, create_study):
    study, images = create_study("Wildcard")
    pacs.upload(images[0])
    number = study.accession
    for text in ("*", f"{number}*", f"{number[:-1]}?", f"{number}\\X", number[:-1], "Ü%", "A\0"):
        assert run_launch(node, http, accession=text)["status"] == "not-found"
    for text in ("*", f"{study.uid}\\1.2", study.uid[:-1], "no UID"):
        assert run_launch(node, http, study=text)["status"] == "not-found"
    for link in ({}, {"accession": " "}, {"accession": "A" * 65}):
        assert http.post("/api/open", json=link).status_code == 400
    assert not list_stored_uids(http, study)


def test_a_link_from_the_pacs_signs_in_fetches_and_opens(node, pacs, page, create_study, tmp_path):
    studies = [create_study(f"Linked{index}", accession=f"L/{index} &x") for index in range(2)]
    links = [f"{node.url}/open?accession=L%2F{index}%20%26x" for index in range(2)]
    console, held_polls = ConsolePage(page), []
    with serve_pacs_page(links) as worklist_url:
        for index, (study, images) in enumerate(studies):
            pacs.upload(*images)
            page.route("**/api/open?*", lambda route: held_polls.append(route))
            page.route("**/api/open", respond_with_progress)
            page.goto(worklist_url)
            with page.expect_request("**/api/open?*"):
                page.get_by_role("link", name=f"Study {index}").click()
                if index == 0:  # the second link finds the session
                    submit_account(page, READER)
            expect(page.get_by_role("status")).to_have_text("2 of 7 objects received")
            save_screenshot(page, tmp_path / "progress.png")
            page.unroute_all()

            expect(page.get_by_role("heading", name="Mark a lesion")).to_be_visible()
            assert page.url.startswith(f"{node.url}/#/study/{study.uid}")
            assert console.query.pixel_counts["grey"] > 3
            with console.expect_answer() as answer:
                console.query.canvas.click()
            assert answer["query"]["study"] == study.uid
            save_screenshot(page, tmp_path / "opened.png")
            [line] = list_audit_lines(node, "open", study)
            assert line["who"].startswith("web:oidc:reader1#")
            assert len(pacs.list_instances(study.uid)) == len(images)


def respond_with_progress(route):
    """Pass the launch on, and rewind its response, since a small study arrives at once."""
    rewound = {"status": "fetching", "stored_count": 2, "total_count": 7}
    route.fulfill(json=route.fetch().json() | rewound)


def test_each_failure_gets_a_clear_page(node, pacs, http, page, create_study, tmp_path):
    held, held_images = create_study("Held", accession="SHARED")
    duplicate, duplicate_images = create_study("Twin", accession="SHARED", birth_date="19710202")
    excluded, excluded_images = create_study("Excluded")
    other_modality, [mr_image, *_] = create_study("Mr")
    mr_image.SOPClassUID, mr_image.Modality = MRImageStorage, "MR"
    node.send(held_images)
    pacs.upload(*duplicate_images, excluded_images[0], mr_image)
    node.run_command("exclude", "add", "--patient", excluded.patient_id, "--never-stored")
    assert page.request.post("/api/session", data={"token": READER_TOKEN}).ok

    def expect_page(query, heading):
        page.goto(f"/open?{query}")
        expect(page.get_by_role("heading", level=1)).to_have_text(heading)
        expect(page.get_by_role("alert")).not_to_be_empty()
        save_screenshot(page, tmp_path / f"{heading}.png")

    for study in (held, duplicate):
        expect_page("accession=<b>unknown", "No such study")
        expect(page.get_by_role("main")).to_contain_text("<b>unknown")
        expect_page(f"accession={other_modality.accession}", "This study holds no CT or PET")
        for query in (f"accession={excluded.accession}", f"study={excluded.uid}"):
            expect_page(query, "This patient is excluded")
            assert "LaunchExcluded" not in page.content()
        expect_page("accession=SHARED", "Several studies have this accession number")
        expect(page.get_by_role("table")).to_contain_text("1971-02-02")
        assert not list_stored_uids(http, duplicate)
        page.get_by_role("row").filter(has_text=study.patient_id).get_by_role("link").click()
        assert ConsolePage(page).query.pixel_counts["grey"] > 3 and study.uid in page.url
    assert not list_audit_lines(node, "store", excluded)
    expect_page("patient=1", "The study cannot be opened")
    expect(page.get_by_role("button", name="Try again")).to_have_count(0)
    discard_statuses(page, 400)

    later, later_images = create_study("Later")
    pacs.upload(*later_images)
    pacs.stop()
    try:
        expect_page(f"study={held.uid}", "The PACS does not respond")
        expect(page.get_by_role("main")).to_contain_text(held.uid)
        assert "may be incomplete" in run_launch(node, http, accession="SHARED")["detail"]
        save_screenshot(page, tmp_path / "held.png")
        page.get_by_role("button", name="Open what the node holds").click()
        assert ConsolePage(page).query.pixel_counts["grey"] > 3
        expect_page(f"accession={later.accession}", "The PACS does not respond")
        expect(page.get_by_role("button", name="Open what the node holds")).to_have_count(0)
    finally:
        pacs.start()
    page.get_by_role("button", name="Try again").click()
    assert ConsolePage(page).query.pixel_counts["grey"] > 3 and later.uid in page.url


def test_a_failed_directory_login_keeps_the_link(node, provider, page, create_study, tmp_path):
    study, images = create_study("Refused")
    node.send(images)
    page.goto(f"/open?study={study.uid}")
    for _ in range(2):
        submit_account(page, USER_WITHOUT_ROLE)
        expect(page.get_by_role("heading")).to_have_text("Your account has no access")
        save_screenshot(page, tmp_path / "refused.png")
        page.get_by_role("link", name="Sign in again").click()
    provider.stop()
    try:
        for _ in range(2):
            page.goto(f"/open?study={study.uid}")
            expect(page.get_by_role("heading")).to_have_text("Directory login is unavailable")
        save_screenshot(page, tmp_path / "unavailable.png")
        page.get_by_role("link", name="Use a token").click()
        page.get_by_label("Token").fill(READER_TOKEN)
        page.keyboard.press("Enter")
        assert ConsolePage(page).query.pixel_counts["grey"] > 3 and study.uid in page.url
    finally:
        provider.start(node.url)
    discard_statuses(page, 403, 502)


@pytest.mark.parametrize("ending", ["sign-out", "expiry"])
def test_every_tab_locks_and_the_next_user_sees_nothing(node, page, create_study, ending, tmp_path):
    study, images = create_study("Locked")
    node.send(images)
    page.clock.install()
    list_page = page.context.new_page()
    page.goto("/")
    page.get_by_role("link", name=DIRECTORY_BUTTON).click()
    submit_account(page, READER)
    for subject, username in ((ADMINISTRATOR, "admin@example.org"), (READER, "reader1")):
        page.get_by_role("link", name="Synthetic, LaunchLocked").click()
        assert ConsolePage(page).query.pixel_counts["grey"] > 3
        list_page.goto("/")
        list_page.get_by_label("Find a study").fill("LaunchLocked")
        list_page.get_by_role("link", name="Synthetic, LaunchLocked").click()
        list_page.get_by_role("link", name="Studies").click()
        expect(list_page.get_by_label("Find a study")).to_have_value("LaunchLocked")

        if ending == "sign-out":
            list_page.get_by_role("button", name="Sign out").click()
        else:
            page.context.clear_cookies()
            page.clock.fast_forward(15_000)
        for tab_page in (page, list_page):
            expect(tab_page.get_by_label("Token")).to_be_visible()
            assert "LaunchLocked" not in tab_page.content() and study.uid not in tab_page.url
        save_screenshot(page, tmp_path / "locked.png")

        page.get_by_role("link", name=DIRECTORY_BUTTON).click()
        submit_account(page, subject)
        for tab_page in (page, list_page):
            expect(tab_page.get_by_role("navigation")).to_contain_text(username)
            expect(tab_page.get_by_label("Find a study")).to_have_value("")
        save_screenshot(page, tmp_path / "next-user.png")
        list_page.go_back()
        expect(list_page.get_by_label("Find a study")).to_have_value("")
        assert study.uid not in list_page.url


def test_an_idle_tab_locks_on_time_without_the_node_and_resumes(node, page, create_study):
    study, images = create_study("Idle")
    node.send(images)
    page.clock.install()
    page.goto(f"/#/study/{study.uid}")
    for _ in range(2):
        page.get_by_label("Token").fill(READER_TOKEN)
        page.keyboard.press("Enter")
        assert ConsolePage(page).query.pixel_counts["grey"] > 3 and study.uid in page.url
        page.route("**/api/session", lambda route: route.fulfill(status=502))
        page.clock.fast_forward("11:59:00")
        expect(page.get_by_role("main")).to_contain_text(study.patient_id)
        page.clock.fast_forward("01:01")
        expect(page.get_by_role("alert")).to_contain_text("session has ended")
        assert study.patient_id not in page.content()
        page.unroute_all()
    discard_statuses(page, 502)


@pytest.mark.parametrize(
    ("settings", "expected_titles"),
    [
        ({}, ["PACS", "VNA"]),
        ({"rules": [{"send_to": "VNA"}]}, ["VNA"]),
        ({"rules": [{"send_to": "VNA"}], "fetch": {"from_peers": ["PACS"]}}, ["PACS"]),
        ({"fetch": {"from_peers": []}}, []),
    ],
)
def test_the_peers_that_a_launch_queries(settings, expected_titles):
    viewer = {"port": 3, "may": ["query", "retrieve"]}
    peers = {"PACS": {"port": 1}, "VNA": {"port": 2}, "VIEWER": viewer, "MODALITY": {}}
    assert list_launch_peers(Settings(peers=peers, **settings)) == expected_titles


def test_sign_out_locks_while_the_node_is_down_and_is_repeated(node, page, create_study):
    study, images = create_study("Offline")
    node.send(images)
    page.goto(f"/#/study/{study.uid}")
    page.get_by_label("Token").fill(READER_TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("main")).to_contain_text(study.patient_id)
    page.route("**/api/session", lambda route: route.fulfill(status=502))
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert study.patient_id not in page.content()

    page.unroute("**/api/session")
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.request.get("/api/session").status == 401
    discard_statuses(page, 502)
