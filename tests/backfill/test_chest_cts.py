"""Unmarked chest CTs: which series is fetched, the survey, and the cache."""

import json
from functools import cache

import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from msgspec.structs import replace

from dicomnode.backfill.descriptions import find_body_region, is_described_as_non_axial
from dicomnode.backfill.listing import scan_directory
from dicomnode.backfill.petct_selection import select_petct_series
from dicomnode.dicom.building import encode_file
from dicomnode.imaging.series_sample import shows_lung
from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.storage.backfills import BackfillRequest
from dicomnode.storage.catalogue import INSTANCES, SERIES, STUDIES
from dicomnode.storage.detections import DETECTIONS
from dicomnode.storage.retention import RETAINED_SERIES
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, save_datasets
from retrieval import Volume
from retrieval.detection import DETECTOR_VERSION
from tests.backfill.helpers import get_instance_uids, list_received_uids
from tests.local_node import create_settings
from tests.maintenance.helpers import run_json_command
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.prerequisites import require_data
from tests.routing.helpers import run_command
from tests.running_node import RunningNode

EXPECTED_SKIPS = {"no_ct": 1, "other_region": 1, "no_lung": 1, "unsuitable_series": 1}


def create_trunk(slice_count, step_mm, lung_slices=np.s_[:]):
    """Return a small body in 4 mm pixels, with lungs in `lung_slices` and bowel gas elsewhere."""
    y, x = np.indices((40, 48)) * 4.0 - np.reshape((78, 94), (2, 1, 1))
    voxels = np.full((slice_count, 40, 48), -1000, np.int16)
    voxels[:, np.hypot(x / 85, y / 65) < 1] = 30
    voxels[:, np.hypot(x - 35, y) < 20] = -1000
    voxels[lung_slices, np.hypot((np.abs(x) - 37) / 27, y / 42) < 1] = -850
    return Volume(voxels, [[0, 0, 4, 0], [0, 4, 0, 0], [step_mm, 0, 0, 0], [0, 0, 0, 1]])


def create_series(name, number, volume, description="", **values):
    images = build_ct_series(volume, SyntheticStudy.from_name(name, date="20210304"), number=number)
    for image in images:
        image.pop("BodyPartExamined", None)
        image.update({"SeriesDescription": description, "StudyDescription": "", **values})
    return images


@cache
def create_archive():
    """Return the series to fetch, and the others."""
    chest, abdomen = create_trunk(40, 5.0), create_trunk(40, 5.0, np.s_[-4:])
    coronal = Volume(chest.voxels, chest.affine[[0, 2, 1, 3]])
    expected = [
        create_series("Unlabelled", 3, create_trunk(80, 2.5), "Σειρά 3"),
        create_series(
            "Mislabelled", 2, create_trunk(80, 5.0, np.s_[45:]), BodyPartExamined="ABDOMEN"
        ),
    ]
    others = [
        create_series("Unlabelled", 1, chest)[:2],
        create_series("Unlabelled", 2, chest),
        create_series("Unlabelled", 4, coronal),
        create_series("Unlabelled", 5, create_trunk(120, 1.25, np.s_[:0])),
        create_series("Head", 1, chest, StudyDescription="CT Schädel nativ"),
        create_series("Abdomen", 1, abdomen),
        create_series("Thick", 1, create_trunk(24, 10.0), "Thorax"),
        create_series("Other", 1, chest, Modality="MR", SOPClassUID="1.2.840.10008.5.1.4.1.1.4")[
            :1
        ],
    ]
    return [i for series in expected for i in series], [i for series in others for i in series]


@pytest.fixture(scope="module")
def chest_pacs(tmp_path_factory):
    with Orthanc(tmp_path_factory.mktemp("pacs"), {"DICOMNODE": find_free_port()}) as pacs:
        pacs.upload(*create_archive()[0], *create_archive()[1])
        yield pacs


def create_node(directory, pacs, fetch_by="get", extra_settings=""):
    peer = f'[peers.PACS]\nport = {pacs.port}\nfetch_by = "{fetch_by}"\n'
    node = RunningNode(
        directory, f'methods = ["size"]\n{peer}{extra_settings}', quiet_seconds=5, detection=True
    )
    settings = node.config.read_text()
    node.config.write_text(
        settings.replace(f"= {node.port}\n", f"= {pacs.modalities['DICOMNODE']}\n")
    )
    return node


def run_backfill_command(node, source, *options):
    result = run_command(node.config, "backfill", str(source), "--rate", "0", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in options else result.stdout


@pytest.mark.parametrize("source", ["get", "move", "directory"])
def test_one_series_per_chest_is_surveyed_and_then_fetched(chest_pacs, tmp_path, source):
    expected, others = create_archive()
    node, name = create_node(tmp_path, chest_pacs, source.replace("directory", "get")), "PACS"
    if source == "directory":
        save_datasets([*expected, *others], name := tmp_path / "archive")

    survey = run_backfill_command(node, name, "--survey", "--json")

    with node.open_store() as store, store.read() as txn:
        assert not STUDIES.count(txn) and not list(store.files.incoming_directory.iterdir())
    assert (survey["studies"], survey["images"]) == (6, len(expected))
    assert 0 < survey["disk_gb"] <= survey["peak_disk_gb"] and survey["hours"] > 0

    report = run_backfill_command(node, name, "--json")

    assert (
        report["found"]
        == survey["found"]
        == {"chest_cts": 2, "marked_studies": 0, "petct_studies": 0}
    )
    assert report["skipped"] == survey["skipped"] == EXPECTED_SKIPS
    with node.open_store() as store:
        assert sorted(list_received_uids(store)) == sorted(get_instance_uids(expected))


def test_cached_series_go_after_keep_hours_and_return_only_for_a_new_detector(chest_pacs, tmp_path):
    node = create_node(tmp_path, chest_pacs, extra_settings="[disk]\nkeep_hours = 0\n")

    lines = run_backfill_command(node, "PACS").splitlines()

    assert "Found 2 chest CTs, 0 marked studies, 0 PET-CT studies." in lines
    assert "Skipped 1 study of another body region, by description." in lines
    with node.open_store() as store, store.read() as txn:
        assert (INSTANCES.count(txn), SERIES.count(txn), RETAINED_SERIES.count(txn)) == (0, 2, 2)
    assert not list(tmp_path.glob("dicomnode-data/objects/*/*/*.dcm"))
    assert run_backfill_command(node, "PACS", "--json")["fetched"] == 0

    with node.open_store() as store, store.write() as txn:
        study_uid, image_count = create_archive()[0][0].StudyInstanceUID, 80
        DETECTIONS.put(txn, study_uid, replace(DETECTIONS.require(txn, study_uid), version="old"))
    assert run_backfill_command(node, "PACS", "--json")["fetched"] == image_count
    with node.open_store() as store, store.read() as txn:
        assert DETECTIONS.require(txn, study_uid).version == DETECTOR_VERSION
        assert not INSTANCES.count(txn)


def test_detection_runs_on_a_cluster(chest_pacs, tmp_path):
    def list_results(dask_worker):
        return [type(returned[0]).__name__ for _, returned in dask_worker.results]

    class ResultRecorder(WorkerPlugin):
        def setup(self, worker):
            self.worker, worker.results = worker, []

        def transition(self, key, start, finish, **_):
            if (start, finish) == ("executing", "memory"):
                self.worker.results.append(self.worker.data[key])

    node = create_node(tmp_path, chest_pacs)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        LocalCluster(None, 1, 1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.register_plugin(ResultRecorder())
        report = run_backfill_command(
            node, "PACS", "--scheduler", cluster.scheduler_address, "--json"
        )
        [result_types] = client.run(list_results).values()
    assert result_types.count("DetectionResult") == report["found"]["chest_cts"] == 2
    with node.open_store() as store, store.read() as txn:
        assert DETECTIONS.count(txn) == 2


def test_a_cached_series_that_a_peer_then_forwards_is_kept(chest_pacs, tmp_path):
    expected, _ = create_archive()
    node = create_node(tmp_path, chest_pacs)
    run_backfill_command(node, "PACS")
    with Node(load_settings(node.config)) as opened:
        opened.receive(encode_file(expected[0]), source="PACS", live=True)
    node.config.write_text(node.config.read_text() + "[disk]\nkeep_hours = 0\n")

    run_backfill_command(node, "PACS")

    with node.open_store() as store, store.read() as txn:
        assert {row.series_uid for row in INSTANCES.values(txn)} == {expected[0].SeriesInstanceUID}


def test_scouts_and_uncorrected_pet_are_left_out_of_a_real_petct(tmp_path):
    request = BackfillRequest(str(require_data("petct/acrin-nsclc-042")))
    with Node(create_settings(tmp_path)) as node:
        archive, listed = scan_directory(node, request, lambda *_: None)
        [study] = listed.weights
        all_series, _ = archive.list_series(study.study_uid, None)
        selected = select_petct_series(archive, node.foreground_workers, all_series)
    assert sorted(series.modality for series in all_series) == ["CT", "CT", "PT", "PT", "SEG"]
    assert [(s.modality, s.instance_count > 100) for s in selected] == [("CT", True), ("PT", True)]


def test_an_index_that_a_backfill_leaves_empty_is_a_problem(chest_pacs, tmp_path):
    node = create_node(tmp_path, chest_pacs)
    assert run_command(node.config, "reindex").exit_code == 0
    assert run_json_command(node.config, "status")["problems"] == []

    run_backfill_command(node, "PACS", "--from", "2022")

    [problem] = run_json_command(node.config, "status")["problems"]
    assert problem.startswith("the index is empty")


@pytest.mark.parametrize(
    ("text", "region"),
    [
        ("CT Thorax/Abdomen mit KM", "chest"),
        ("TC TÓRAX", "chest"),
        ("Органы грудной клетки", "chest"),
        ("Лёгкие 1.0", "chest"),
        ("TK płuc", "chest"),
        ("胸部CT", "chest"),
        ("Neck_CAP", "chest"),
        ("CT Schädel", "distant"),
        ("HEAD^1_Routine", "distant"),
        ("Abdomen/Pelvis", "adjacent"),
        ("Longitudinal recap, overhead", "unknown"),
        ("", "unknown"),
    ],
)
def test_descriptions_give_a_body_region(text, region):
    assert find_body_region(text) == region


def test_only_whole_terms_mean_a_reformat():
    descriptions = ["Thorax cor 3mm", "SAG", "Topogram 0.6", "Low Dose corrected", "Coronary"]
    assert list(map(is_described_as_non_axial, descriptions)) == [True, True, True, False, False]


def test_lung_is_told_from_air_and_gas():
    voxels = create_trunk(2, 5.0, np.s_[:1]).voxels
    assert [shows_lung(plane, (4.0, 4.0)) for plane in voxels] == [True, False]
    assert not shows_lung(np.full((40, 48), -900), (4.0, 4.0))
