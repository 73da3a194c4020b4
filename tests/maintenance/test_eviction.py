"""Over its budget the node retains each lesion's slices, and refetches the rest from a PACS."""

import shutil
import time
from copy import deepcopy

import pytest
from pydicom import dcmread
from pydicom.uid import RLELossless

from dicomnode.maintenance import eviction
from dicomnode.maintenance.check import check_data_directory
from dicomnode.network.client import RequestRefusedError
from dicomnode.search.answer_objects import render_contact_sheet
from dicomnode.settings import Settings
from dicomnode.storage.cases import TOTALS
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.commitments import COMMITTED
from dicomnode.storage.diagnostics import PROBLEMS
from dicomnode.storage.eviction import EVICTED_INSTANCES
from dicomnode.storage.reindexing import adopt_models
from dicomnode.util.errors import NotReadyError
from retrieval import Box
from tests.maintenance.helpers import (
    InProcessService,
    create_marked_scan,
    is_idle,
    run_json_command,
    take_snapshot,
)
from tests.network.helpers import create_images, format_peer_settings
from tests.network.scripted_archive import ScriptedArchive
from tests.orthanc import Orthanc
from tests.ports import find_free_port

BUDGET_SETTINGS = '[disk]\nbudget_gb = 1e-6\nsource = "PACS"\nkeep_hours = {}\n'
BOX_IN_EVICTED_SLICES = Box((5, 5, 3), (15, 15, 9))


def create_node(directory, pacs, disk_settings=""):
    return InProcessService(
        directory,
        format_peer_settings("PACS", pacs.port) + format_peer_settings("GETSCU") + disk_settings,
    )


def list_evicted(served, images):
    with served.node.store.read() as txn:
        return [
            instance for instance in images if EVICTED_INSTANCES.has(txn, instance.SOPInstanceUID)
        ]


def test_evicted_series_are_searched_drawn_reindexed_fetched_and_rebuilt(tmp_path):
    scans = [
        create_marked_scan(name, slices=50) for name in ("plain", "recoded", "promised", "unknown")
    ]
    studies, (plain, recoded, committed, unknown) = [s for s, *_ in scans], [i for _, i, _ in scans]
    compressed = deepcopy(recoded)
    for image in compressed:
        image.compress(RLELossless, generate_instance_uid=False)
    with Orthanc(tmp_path / "pacs", {"DICOMNODE": 1}) as pacs:
        pacs.upload(*plain, *compressed, *committed)
        with create_node(tmp_path, pacs) as served:
            served.add_scans(*scans, source="MODALITY")
            with served.node.store.write() as txn:
                for image in committed:
                    COMMITTED.put(txn, image.SOPInstanceUID, "MODALITY")
            before, answer = (
                take_snapshot(served.node, studies),
                served.local.search_similar(studies[0].uid),
            )
            sheet = render_contact_sheet(served.node, answer)
            box_answer = served.local.search_similar(studies[0].uid, box=BOX_IN_EVICTED_SLICES)
            assert not list_evicted(served, plain)

        with create_node(tmp_path, pacs, BUDGET_SETTINGS.format(0)) as served:
            served.wait_until(lambda txn: PROBLEMS.has(txn, "budget"))
            assert len(list_evicted(served, plain)) > 15 and list_evicted(served, recoded)
            assert not list_evicted(served, committed) and not list_evicted(served, unknown)
            files = list(served.data.glob("objects/*/*/*.dcm"))
            with served.node.store.read() as txn:
                assert TOTALS.get(txn, "bytes") == sum(path.stat().st_size for path in files)
                assert len(files) == INSTANCES.count(txn) - EVICTED_INSTANCES.count(txn)
        pacs.stop()
        shutil.rmtree(served.data / "catalogue")

        served = create_node(tmp_path, pacs, BUDGET_SETTINGS.format(24))
        run_json_command(served.config, "check", "--repair")
        with served:
            assert take_snapshot(served.node, studies) == before
            assert render_contact_sheet(served.node, answer) == sheet
            assert adopt_models(served.node.store, ["hist", "size", "ehist"]) == 4
            served.wait_until(is_idle)
            assert len(served.local.find_hit_studies(studies[0].uid, method="ehist")) == 3
            with pytest.raises(NotReadyError, match="evicted"):
                served.local.search_similar(studies[0].uid, box=BOX_IN_EVICTED_SLICES)

            pacs.start()
            assert (
                served.local.search_similar(studies[0].uid, box=BOX_IN_EVICTED_SLICES) == box_answer
            )
            fetched = map(dcmread, served.get(studies[1].uid, recoded[0].SeriesInstanceUID))
            pixels = {
                instance.SOPInstanceUID: instance.pixel_array.tobytes() for instance in fetched
            }
            assert pixels == {instance.SOPInstanceUID: instance.PixelData for instance in recoded}
            served.wait_until(is_idle)
            assert not list_evicted(served, plain + recoded)
            assert take_snapshot(served.node, studies)["answers"] == before["answers"]
            assert [line for line in served.list_problems() if "budget" not in line] == []
            assert check_data_directory(served.node).messages == []


def test_refused_query_for_one_series_does_not_block_eviction(tmp_path, monkeypatch):
    first, second = (create_marked_scan(name)[1] for name in ("declined", "held"))

    def find_retrievable_uids(_settings, _peer, image):
        if image.series_uid == first[0].SeriesInstanceUID:
            raise RequestRefusedError("status A900")
        return {instance.SOPInstanceUID for instance in second}

    monkeypatch.setattr(eviction, "find_retrievable_uids", find_retrievable_uids)
    with InProcessService(tmp_path) as served:
        served.local.send(*first, *second)
        started = time.time()
        with pytest.raises(RequestRefusedError):
            eviction.evict_oldest_series(served.node, "PACS", started)
        assert eviction.evict_oldest_series(served.node, "PACS", started)
        assert (len(list_evicted(served, first)), len(list_evicted(served, second))) == (
            0,
            len(second) - 1,
        )


@pytest.mark.parametrize("series_availability", ["", "NEARLINE", "OFFLINE", "UNAVAILABLE"])
def test_only_images_that_the_pacs_can_send_are_evicted(tmp_path, series_availability):
    values = ["ONLINE", "NEARLINE", "OFFLINE", "UNAVAILABLE", "UNKNOWN", "", None]
    images, port = create_images("availability", count=3 * len(values)), find_free_port()
    availability = dict(zip((image.SOPInstanceUID for image in images), values * 3, strict=True))
    archive = ScriptedArchive(
        node_port=0,
        datasets=images,
        series_attributes={"InstanceAvailability": series_availability},
        image_attributes={
            uid: {"InstanceAvailability": value}
            for uid, value in availability.items()
            if value is not None
        },
    )
    with (
        archive.serve(port),
        InProcessService(tmp_path, format_peer_settings("PACS", port)) as served,
    ):
        served.local.send(*images)
        assert eviction.evict_oldest_series(served.node, "PACS", time.time())
        evicted_values = {
            availability[image.SOPInstanceUID] for image in list_evicted(served, images)
        }
    inherited_values = {"", None} if series_availability in ("", "NEARLINE") else set()
    assert evicted_values == {"ONLINE", "NEARLINE", *inherited_values}


@pytest.mark.parametrize("disk", [{"budget_gb": 1}, {"budget_gb": 1, "source": "NOBODY"}])
def test_a_budget_needs_a_peer_to_fetch_from(disk):
    with pytest.raises(ValueError, match="source"):
        Settings(disk=disk)
