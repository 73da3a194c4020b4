"""Delivery by C-STORE and STOW-RS, and peers that fail."""

import json
import subprocess
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, HTTPSServer
from threading import Thread

import pytest
from pydicom import dcmread
from pydicom.uid import JPEG2000Lossless

from dicomnode.dicom.building import encode_file
from dicomnode.network.peer_check import check_peers
from dicomnode.search.engine import search_similar
from dicomnode.search.query import SimilarityQuery
from dicomnode.settings import Settings
from dicomnode.storage.tasks import TASKS, get_lane
from dicomnode.synthetic.datasets import build_pet_series
from retrieval import Volume
from retrieval.errors import ReportableError
from tests.local_node import create_marked_study
from tests.network.helpers import AFFINE
from tests.orthanc import Orthanc
from tests.prerequisites import require_program
from tests.routing.helpers import (
    ONE_ANSWER,
    count_answer_modalities,
    filter_answer_instances,
    is_sent,
    run_dcmtk_server,
)


def test_answer_is_sent_by_stow_rs(site, orthanc):
    study, images, marks, _ = create_marked_study("Stowed", 13, description="WEB")
    site.receive_live(*images, marks)
    assert [(row.peer, row.state) for row in site.list_outbox_rows(study)] == [("WEB", "sent")]
    assert count_answer_modalities(orthanc.list_instances(study.uid)) == ONE_ANSWER


def test_failing_peers_are_retried_and_block_no_other(site, peers, tmp_path):
    """The peers are silent, out of resources, without a storage context, and down."""
    study, images, marks, _ = create_marked_study(
        "Stuck", 14, description="SILENT FLAKY ECHOONLY DOWN SINK"
    )
    peers.statuses += [0xA700] * 100
    for item in (*images, marks):
        site.node.receive(encode_file(item), source="MODALITY", live=True)

    def has_retried(txn):
        failures = [task for task in TASKS.values(txn) if task.peer in ("FLAKY", "ECHOONLY")]
        failures.append(get_lane(txn, "deliver", "DOWN").outage)
        return len(failures) == 3 and all(item and item.failure_count > 1 for item in failures)

    site.wait_until(has_retried)
    site.wait_until(lambda _: count_answer_modalities(peers.received, study) == ONE_ANSWER)
    states = {row.peer: row.state for row in site.list_outbox_rows(study) if row.peer != "SINK"}
    assert states == {"SILENT": "queued", "FLAKY": "stuck", "ECHOONLY": "stuck", "DOWN": "stuck"}
    for expected_message in ("status A700", "ECHOONLY does not accept", "DOWN is down"):
        assert len(site.list_problems(expected_message)) == 1

    peers.silent.close()
    peers.statuses.clear()
    with run_dcmtk_server("storescp", "+xi", "-od", tmp_path, port=peers.ports["DOWN"]):
        with pytest.raises(ReportableError, match="kept in the outbox"):
            site.run_command("resend")
        assert count_answer_modalities(map(dcmread, tmp_path.iterdir())) == ONE_ANSWER
    stuck = {row.peer: row.id for row in site.list_outbox_rows(study) if row.state != "sent"}
    assert set(stuck) == {"SILENT", "ECHOONLY"}
    site.run_command("resend", "--drop", *stuck.values())
    assert json.loads(site.run_command("status", "--json").stdout)["outbox"] == 0
    assert not site.list_problems("answer")


def test_only_unacknowledged_instances_are_resent_after_an_abort(site, peers):
    study, images, marks, _ = create_marked_study("Dropped", 15, description="FLAKY")
    peers.statuses += [0, "drop"]
    site.receive_live(*images, marks)
    site.wait_until(is_sent(study))
    offered = [
        (item.SeriesNumber, item.InstanceNumber)
        for item in filter_answer_instances(peers.offered, study)
    ]
    assert offered == [(9000, 1), (9002, 1), (9002, 1), (9002, 2), (9002, 3), (9001, 1)]


def test_answer_that_always_causes_an_abort_blocks_no_other(site, peers):
    failing_study, *first, _ = create_marked_study("Poison", 25, description="FLAKY")
    valid_study, *second, _ = create_marked_study("Sound", 26, description="FLAKY")
    peers.abort_study_uids.add(failing_study.uid)
    for images, marks in (first, second):
        site.receive_live(*images, marks)
    site.wait_until(is_sent(valid_study))
    [row] = site.list_outbox_rows(failing_study)
    assert row.state == "stuck" and site.list_problems(
        f"{failing_study.uid}: answer {row.id} is not sent"
    )
    site.run_command("resend", "--drop", row.id)


def test_jpeg_2000_is_transcoded_for_a_move_destination_without_it(site, peers, tmp_path):
    study, ct, marks, _ = create_marked_study("Compressed", 16)
    pet = build_pet_series(Volume(ct[0].pixel_array[None].clip(1, 9).repeat(2, 0), AFFINE), study)
    compressed = deepcopy([ct[0], *pet])
    for item in compressed:
        item.compress(JPEG2000Lossless, generate_instance_uid=False)
    site.store_datasets([*compressed, *ct[1:], marks])
    answer = search_similar(site.node, SimilarityQuery(marks.SOPInstanceUID, count=1), actor="test")
    uids = [answer.kos_uid, *(item.SOPInstanceUID for item in compressed)]
    keys = ["QueryRetrieveLevel=IMAGE", f"StudyInstanceUID={study.uid}"]
    keys.append("SOPInstanceUID=" + "\\".join(uids))
    with run_dcmtk_server("storescp", "-od", tmp_path, port=peers.ports["DCMTK"]):
        site.run_dcmtk(
            "movescu", "-S", "-aem", "DCMTK", *(part for k in keys for part in ("-k", k))
        )
    received = {item.SOPInstanceUID: item for item in map(dcmread, tmp_path.iterdir())}
    assert set(received) == set(uids)
    for item in (ct[0], *pet):
        assert (received[item.SOPInstanceUID].pixel_array == item.pixel_array).all()


def test_peers_command_reports_each_failed_service(site, orthanc):
    result = site.run_command("peers", "BYGET", "WEB", "VIEWER", "ECHOONLY", "DOWN", "--json")
    failed = [
        (f["peer"], f["service"]) for f in json.loads(result.stdout)["findings"] if not f["ok"]
    ]
    refused = [("ECHOONLY", service) for service in ("store", "query", "fetch")]
    assert (result.exit_code, failed) == (1, [*refused, ("DOWN", "connect")])
    assert site.run_command("peers", "BYGET").exit_code == 0


def test_stow_rs_distinguishes_a_wrong_password_from_a_wrong_url(tmp_path):
    users = {"AuthenticationEnabled": True, "RegisteredUsers": {"node": "right"}}
    pacs = Orthanc(tmp_path, plugins=["OrthancDicomWeb"], **users)
    pacs._is_ready = lambda: "Orthanc has started" in pacs.read_log()
    cases = {"GOOD": ("dicom-web/", "right"), "USER": ("dicom-web", "wrong"), "URL": ("x", "right")}
    peers = {
        ae_title: {"url": f"{pacs.url}/{path}", "user": "node", "password": password}
        for ae_title, (path, password) in cases.items()
    }
    with pacs:
        good, user, url = check_peers(Settings(peers=peers))
    assert good.ok and "check its user" in user.text and "check its url" in url.text


def test_stow_rs_by_https_trusts_a_site_s_own_authority_and_no_other(tmp_path):
    for options in (
        "-subj /CN=site -out site.crt -keyout site.key",
        "-subj /CN=other -out other.crt -keyout other.key",
        "-subj /CN=pacs -out pacs.pem -keyout pacs.pem -CA site.crt -CAkey site.key "
        "-addext subjectAltName=IP:127.0.0.1",
    ):
        command = [
            require_program("openssl"),
            *f"req -x509 -newkey rsa:2048 -nodes {options}".split(),
        ]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    class AcceptingHandler(
        BaseHTTPRequestHandler
    ):  # Debian's Orthanc crashes on a request by HTTPS
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()

    with HTTPSServer(("127.0.0.1", 0), AcceptingHandler, certfile=tmp_path / "pacs.pem") as pacs:
        Thread(target=pacs.serve_forever, daemon=True).start()
        url = f"https://127.0.0.1:{pacs.server_port}/dicom-web"
        peers = {n: {"url": url, "trusted": tmp_path / f"{n}.crt"} for n in ("site", "other")}
        site, other = check_peers(Settings(peers=peers))
        pacs.shutdown()
    assert site.ok, site.text
    assert "certificate verify failed" in other.text
