"""A line on a follow-up brings the comparison with an unmarked baseline that only the PACS has."""

from contextlib import contextmanager
from datetime import date

import pytest

from dicomnode.routing import listing
from dicomnode.storage import outbox
from dicomnode.storage.answers import ANSWERS
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.retention import RETAINED_SERIES
from dicomnode.storage.tracks import PRIOR_REQUESTS
from dicomnode.synthetic.datasets import save_datasets
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc
from tests.routing.helpers import create_modalities, filter_answer_instances, format_rule, is_idle
from tests.running_node import RunningNode
from tests.tracks.scans import create_scan


@contextmanager
def start_site(directory, extra_settings=""):
    pacs = Orthanc(directory / "orthanc")
    settings = 'methods = ["nodule"]\n' + format_peer_settings("PACS", pacs.port)
    settings += format_peer_settings("STORESCU") + format_rule("PACS", min_closeness=None)
    node = RunningNode(directory / "node", more=settings + extra_settings)
    pacs.modalities = create_modalities(node.port)
    with pacs, node:
        yield node, pacs


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with start_site(tmp_path_factory.mktemp("priors")) as node_and_pacs:
        yield node_and_pacs


def wait_for_comparison(node, scan):
    """Return the answer that the PACS has last received for `scan`."""

    def is_done(txn):
        rows = listing.list_outbox_rows(txn, scan.study.uid)
        is_sent = any(row.state == "sent" for row in rows)
        return is_sent and is_idle(txn) and not PRIOR_REQUESTS.count(txn)

    node.wait_until(is_done)
    with node.open_store() as store, store.read() as txn:
        sent = [d for d in outbox.list_study_deliveries(txn, scan.study.uid) if d.sent]
        return ANSWERS.require(txn, sent[-1].kos_uid).answer


def test_follow_up_receives_the_comparison_although_no_hit_is_close(site, tmp_path):
    node, pacs = site
    baseline, follow_up = create_scan("A", "20230101", 11), create_scan("A", "20230521", 14)
    namesake = create_scan("A", "20230301", 11, birth_date="19300101")
    head = create_scan("A", "20230401", 11, description="CT head")
    for image in head.images:
        image.BodyPartExamined = "HEAD"
    pacs.upload(*baseline.images, *namesake.images, *head.images, *follow_up.images)
    save_datasets([*follow_up.images, follow_up.draw_lines()], tmp_path)
    node.send(tmp_path)
    answer = wait_for_comparison(node, follow_up)
    prior = answer.prior
    assert (prior.study_date, prior.change.kind) == (date(2023, 1, 1), "grew")
    assert prior.is_automatic and not answer.hits
    filed = filter_answer_instances(pacs.list_instances(follow_up.study.uid))
    assert answer.derive_series_uid("summary") in {item.SeriesInstanceUID for item in filed}
    assert not filter_answer_instances(pacs.list_instances(baseline.study.uid))
    with node.open_store() as store, store.read() as txn:
        assert {study.uid for study in STUDIES.values(txn)} == {
            baseline.study.uid,
            follow_up.study.uid,
        }


def test_prior_that_an_outage_delays_is_filed_after_the_similar_cases(site, tmp_path):
    node, pacs = site
    baseline, follow_up = create_scan("B", "20230101", 14), create_scan("B", "20230521", 14)
    pacs.upload(*baseline.images)
    pacs.stop()
    save_datasets([*follow_up.images, follow_up.draw_lines()], tmp_path)
    node.send(tmp_path)
    node.wait_until(lambda txn: listing.list_outbox_rows(txn, follow_up.study.uid))
    pacs.start()
    assert wait_for_comparison(node, follow_up).prior.change.kind == "unchanged"


def test_prior_whose_images_were_released_is_fetched_again_and_filed(tmp_path):
    baseline, follow_up = create_scan("C", "20230101", 11), create_scan("C", "20230521", 14)
    save_datasets(baseline.images, tmp_path / "baseline")
    save_datasets([follow_up.draw_lines(), *follow_up.images], tmp_path / "follow-up")
    retention = '\n[disk]\nretention = "cases"\nsource = "PACS"\nkeep_hours = 0\n'
    with start_site(tmp_path, retention) as (node, pacs):
        pacs.upload(*baseline.images, *follow_up.images)
        node.send(tmp_path / "baseline")
        node.wait_until(RETAINED_SERIES.count)
        node.send(tmp_path / "follow-up")
        assert wait_for_comparison(node, follow_up).prior.change.kind == "grew"
