"""Backfills from a directory: on the node's own workers, and on a Dask cluster."""

import os
import signal
import subprocess
from datetime import date

import dask
import pytest
from distributed import Client, LocalCluster, Security, WorkerPlugin

from dicomnode.backfill.cluster import connect_cluster
from dicomnode.backfill.runner import run_backfill
from dicomnode.backfill.throttle import Throttle
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.storage.backfills import BackfillRequest
from dicomnode.synthetic.datasets import save_datasets
from dicomnode.synthetic.reports import build_report
from retrieval.errors import InputError, ReportableError
from tests.backfill import helpers
from tests.backfill.helpers import (
    LESION_COUNT,
    METHODS,
    get_indexed_descriptors,
    get_instance_uids,
    get_stored_uids,
    list_expected_datasets,
    list_received_uids,
)
from tests.local_node import create_settings
from tests.prerequisites import require_program
from tests.running_node import run_cli


class StopBackfill(Exception):
    pass


@pytest.fixture(scope="module")
def reference_node(archive_directory, tmp_path_factory):
    """A node filled without Dask, by a backfill that was stopped halfway."""

    def stop_halfway(stage, done, total):
        if stage == "Fetching studies" and done == total // 2:
            raise StopBackfill

    with Node(create_settings(tmp_path_factory.mktemp("reference_node"), METHODS)) as node:
        with pytest.raises(StopBackfill):
            run_backfill(node, BackfillRequest(str(archive_directory)), Throttle(), stop_halfway)
        assert set() < get_stored_uids(node.store) < get_instance_uids(list_expected_datasets())
        run_backfill(node, BackfillRequest(str(archive_directory)), Throttle())
        yield node


def test_only_marks_their_series_and_pet_cts_are_fetched_once_each(reference_node):
    final_status = get_status(reference_node.store)
    assert (final_status.lesions, final_status.petct_studies, final_status.problems) == (
        LESION_COUNT,
        1,
        [],
    )
    assert sorted(list_received_uids(reference_node.store)) == sorted(
        get_instance_uids(list_expected_datasets())
    )


def test_a_second_backfill_fetches_nothing(reference_node, archive_directory):
    progress = run_backfill(
        reference_node,
        BackfillRequest(str(archive_directory), date(2019, 1, 1), date(2019, 12, 31)),
        Throttle(),
    )
    assert (progress.study_count, progress.instance_count) == (1, 0)


def test_marks_without_series_references_and_truncated_files(tmp_path):
    *by_image, on_images = helpers.create_marked_study("ByImage")
    *by_frame, _ = helpers.create_marked_study("ByFrame")
    in_space = build_report(by_frame, helpers.create_lesion_scan(1).box, as_3d=True)
    for marks in (on_images, in_space):
        del marks.CurrentRequestedProcedureEvidenceSequence
    expected = [*by_image, on_images, *by_frame, in_space]
    others = [
        helpers.copy_to_new_series(by_image[0], "unmarked"),
        helpers.copy_to_new_series(by_frame[0], "elsewhere", FrameOfReferenceUID="1.2.3"),
    ]
    path, *_ = save_datasets([*expected, *others], tmp_path / "in")
    path.with_name("cut").write_bytes(path.read_bytes()[:200])

    with Node(create_settings(tmp_path / "data", ("size",))) as node:
        progress = run_backfill(node, BackfillRequest(str(path.parent)), Throttle())
        final_status = get_status(node.store)
        assert (get_stored_uids(node.store), final_status.lesions, progress.failure_count) == (
            get_instance_uids(expected),
            2,
            1,
        )
        assert str(path.with_name("cut")) in final_status.problems[0]


def create_kill_plugin(flag_path):
    class Saboteur(WorkerPlugin):
        """Kills the worker that starts the first study."""

        def transition(self, key, start, finish, **_):
            if finish == "executing" and not flag_path.exists():
                flag_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    return Saboteur()


def test_a_cluster_with_tls_that_loses_a_worker_gives_the_same_index(
    request, archive_directory, tmp_path
):
    openssl_arguments = (
        "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=dask -out crt -keyout key"
    )
    subprocess.run(
        [require_program("openssl"), *openssl_arguments.split()], cwd=tmp_path, capture_output=True
    )
    pair = {"cert": str(tmp_path / "crt"), "key": str(tmp_path / "key")}
    tls = {"ca-file": pair["cert"], **dict.fromkeys(("client", "scheduler", "worker"), pair)}
    tls = dask.config.get("distributed.comm.tls") | tls
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "local_directory": tmp_path,
    }

    def forbid_access(data):
        """Keep the worker from the node's disk."""
        import sys

        def hook(event, arguments):
            if event == "open" and str(arguments[0]).startswith(data):
                raise PermissionError(arguments[0])

        sys.addaudithook(hook)

    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),  # for its replacement
        dask.config.set({"distributed.comm.tls": tls, "distributed.comm.require-encryption": True}),
        LocalCluster(None, 1, 1, protocol="tls", security=Security(), **cluster_options) as cluster,
        Client(cluster, set_as_default=False) as client,
        Node(create_settings(tmp_path / "data", METHODS)) as node,
    ):
        data = str(node.store.directory)
        client.register_worker_callbacks(lambda: forbid_access(data))
        client.register_plugin(create_kill_plugin(tmp_path / "killed"))

        run_backfill(
            node,
            BackfillRequest(str(archive_directory)),
            Throttle(),
            scheduler=cluster.scheduler_address,
        )

        assert (tmp_path / "killed").exists()
        [executed_count] = client.run(lambda dask_worker: dask_worker.state.executed_count).values()
        assert executed_count >= LESION_COUNT + 1
        assert get_status(node.store).problems == []
        assert get_indexed_descriptors(node) == get_indexed_descriptors(
            request.getfixturevalue("reference_node")
        )
        assert not [*tmp_path.glob("dask-*/**/*.dcm")]


@pytest.mark.parametrize(
    ("address", "message"), [("dask.invalid:8786", "unencrypted"), ("tls://:x", "not a scheduler")]
)
def test_an_address_is_checked_before_anything_is_sent(address, message, monkeypatch):
    monkeypatch.setattr("distributed.Client", lambda *_, **__: pytest.fail("it tried to connect"))
    with pytest.raises(InputError, match=message), connect_cluster(address, unencrypted=False):
        pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("PACS", "neither a directory nor"), (". --from 2022 --to 2021", "is after 2021-12-31")],
)
def test_invalid_arguments_give_a_one_line_error(arguments, message, tmp_path):
    result = run_cli("backfill", *arguments.split(), check=False, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("ending", ["interrupted", "scheduler lost"])
def test_a_backfill_that_waits_for_workers_can_end(ending, tmp_path):
    save_datasets(helpers.create_marked_study("Alone"), tmp_path / "in")
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "local_directory": tmp_path,
    }

    def report_progress(stage, done, total):
        if stage == "Indexing" and total - done == 1:  # the study alone is left
            if ending == "interrupted":
                raise StopBackfill
            cluster.close()

    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        LocalCluster(n_workers=0, **cluster_options) as cluster,
        Node(create_settings(tmp_path / "data", ("size",))) as node,
    ):
        backfill_request, address = BackfillRequest(str(tmp_path / "in")), cluster.scheduler_address
        with pytest.raises(StopBackfill if ending == "interrupted" else ReportableError):
            run_backfill(node, backfill_request, Throttle(), report_progress, scheduler=address)
        assert (get_status(node.store).pending, get_status(node.store).lesions) == (1, 0)
