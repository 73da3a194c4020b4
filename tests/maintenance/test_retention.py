"""Under `retention = "cases"` only crops stay, and they serve every use but new marks."""

import shutil
from copy import deepcopy
from types import SimpleNamespace

import httpx
import pytest
from pydicom import dcmread
from pydicom.uid import RLELossless

from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.labels.diagnoses import assign_diagnosis
from dicomnode.maintenance.check import check_data_directory
from dicomnode.research.stored_cases import load_stored_cases
from dicomnode.search.answer_objects import render_contact_sheet
from dicomnode.search.browse import find_matches
from dicomnode.settings import Settings
from dicomnode.storage.cases import TOTALS, get_stack
from dicomnode.storage.catalogue import INSTANCES, PACKED_INSTANCES
from dicomnode.storage.commitments import COMMITTED
from dicomnode.storage.reindexing import adopt_models
from dicomnode.storage.retention import RETAINED_SERIES
from dicomnode.synthetic.archive import generate_petct_case
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from dicomnode.util.errors import NotReadyError
from retrieval import Box
from tests.backfill.helpers import create_lesion_scan
from tests.indexing.test_arrival import create_rejection_kos
from tests.maintenance.helpers import (
    InProcessService,
    create_marked_scan,
    is_idle,
    run_json_command,
    take_snapshot,
)
from tests.network.helpers import format_peer_settings
from tests.orthanc import Orthanc

CASES_SETTINGS = '[disk]\nretention = "cases"\nsource = "PACS"\nkeep_hours = {}\n'
WEB_TOKEN = "a-token-for-the-retention-tests-0123456789"
BOX_OUTSIDE_CROPS = Box((5, 5, 3), (15, 15, 9))


def read_coarse_volume(store, txn, series_uid):
    stack = get_stack(txn, series_uid, 0)
    return InstanceReader.from_stacks(store, txn, stack).read_coarse_volume(stack)


def create_node(directory, pacs, disk_settings="", **options):
    peers = format_peer_settings("PACS", pacs.port) + format_peer_settings("GETSCU")
    served = InProcessService(directory, peers + disk_settings, **options)
    settings = served.config.read_text().replace("[web]\n", f'[web]\ntoken = "{WEB_TOKEN}"\n')
    served.config.write_text(settings)
    return served


def get_row_uids(served):
    with served.node.store.read() as txn:
        return {instance.uid for instance in INSTANCES.values(txn)}


def get_uids(datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


def list_answers(served, studies):
    return take_snapshot(served.node, studies)["answers"]


@pytest.fixture(scope="module")
def _released_template(tmp_path_factory):
    """Four marked scans: as sent, recoded by the PACS, partly committed to, and not in the PACS."""
    directory = tmp_path_factory.mktemp("released")
    names = "plain", "recoded", "promised", "unknown"
    scans = [create_marked_scan(name, slices=30, size=48) for name in names]
    plain, recoded, promised, _ = (images for _, images, _ in scans)
    compressed = deepcopy(recoded)
    for image in compressed:
        image.compress(RLELossless, generate_instance_uid=False)
    with Orthanc(directory / "pacs", {"DICOMNODE": 1}) as pacs:
        pacs.upload(*plain, *compressed, *promised)
        studies = [study for study, *_ in scans]
        with create_node(directory, pacs, CASES_SETTINGS.format(24)) as served:
            served.add_scans(*scans, source="MODALITY")
            served.add_labels_and_feedback(studies)
            with served.node.store.write() as txn:
                for image in promised[:3]:
                    COMMITTED.put(txn, image.SOPInstanceUID, "MODALITY")
            answer = served.local.search_similar(studies[0].uid)
            before = SimpleNamespace(
                answers=list_answers(served, studies),
                answer=answer,
                sheet=render_contact_sheet(served.node, answer),
                box_answer=served.local.search_similar(studies[0].uid, box=BOX_OUTSIDE_CROPS),
                row_uids=get_row_uids(served),
            )
        with create_node(directory, pacs, CASES_SETTINGS.format(0)) as served:
            served.wait_until(lambda txn: RETAINED_SERIES.count(txn) == 3)
        yield SimpleNamespace(pacs=pacs, scans=scans, studies=studies, before=before), served.data


@pytest.fixture
def released(_released_template, tmp_path):
    """A stopped node whose series are released, with its PACS running."""
    archive, data = _released_template
    served = create_node(tmp_path, archive.pacs, CASES_SETTINGS.format(24))
    shutil.copytree(data, served.data)
    return SimpleNamespace(served=served, **vars(archive))


@pytest.fixture
def outage(released):
    released.pacs.stop()
    yield
    released.pacs.start()


def test_only_confirmed_and_uncommitted_images_go_with_their_rows(released):
    _, _, (_, promised, _), (_, unknown, _) = released.scans
    kept_uids = get_uids([*promised[:3], *unknown, *(marks for *_, marks in released.scans)])
    assert released.before.row_uids == kept_uids.union(*(get_uids(s[1]) for s in released.scans))
    with released.served as served:
        assert get_row_uids(served) == kept_uids
        files = list(served.data.glob("objects/*/*/*"))
        assert sum(path.suffix == ".dcm" for path in files) == len(kept_uids)
        with served.node.store.read() as txn:
            assert TOTALS.get(txn, "bytes") == sum(path.stat().st_size for path in files)
        assert check_data_directory(served.node).messages == []
        assert served.list_problems() == []


def test_released_series_are_listed_as_nearline(released):
    study, images, _ = released.scans[0]
    keys = {"StudyInstanceUID": study.uid, "InstanceAvailability": ""}
    series_keys = keys | {"SeriesInstanceUID": images[0].SeriesInstanceUID}
    with released.served as served:
        [study_match] = find_matches(served.node.store, "STUDY", keys)
        [series_match] = find_matches(served.node.store, "SERIES", series_keys)
        image_matches = list(find_matches(served.node.store, "IMAGE", series_keys))
        image_keys = series_keys | {"SOPInstanceUID": images[0].SOPInstanceUID}
        [image_match] = find_matches(served.node.store, "IMAGE", image_keys)
    matches = [study_match, series_match, image_match, *image_matches]
    assert {match["InstanceAvailability"] for match in matches} == {"NEARLINE"}
    assert series_match["NumberOfSeriesRelatedInstances"] == str(len(images))
    assert {match["SOPInstanceUID"] for match in image_matches} == get_uids(images)


@pytest.mark.parametrize("damage", ["none", "rebuild", "lost catalogue"])
def test_cases_are_compared_drawn_and_reindexed_with_the_pacs_down(released, outage, damage):
    served, before, (study, images, _) = released.served, released.before, released.scans[0]
    if damage == "lost catalogue":
        shutil.rmtree(served.data / "catalogue")
    if damage != "none":
        run_json_command(served.config, "check", "--repair", *["--rebuild"] * (damage == "rebuild"))
    with served:
        assert list_answers(served, released.studies) == before.answers
        assert render_contact_sheet(served.node, before.answer) == before.sheet
        image_uid = before.answer.query.images[0].sop_instance_uid
        assert served.local.search_similar(image_uid).hits == before.answer.hits
        assert adopt_models(served.node.store, ["nodule", "size", "ehist"]) == 4
        served.wait_until(is_idle)
        assert len(served.local.find_hit_studies(study.uid, method="ehist")) == 3
        assert [line for line in served.list_problems() if "PACS" not in line] == []
        assert get_uids(images).isdisjoint(get_row_uids(served))
        assert check_data_directory(served.node).messages == []
        with pytest.raises(NotReadyError, match="evicted"):
            served.local.search_similar(study.uid, box=BOX_OUTSIDE_CROPS)


def test_released_lesions_are_training_data_with_the_pacs_down(released, outage, monkeypatch):
    monkeypatch.setattr("dicomnode.research.stored_cases.FOLD_COUNT", 4)
    with released.served as served:
        lesions = [served.local.list_lesions(study)[0] for study in released.studies]
        with served.node.store.write() as txn:
            for index, lesion in enumerate(lesions):
                assign_diagnosis(txn, lesion, ("Hamartoma", "Carcinoid")[index % 2])
        collection = load_stored_cases(served.node.store, "lesion", lambda *_: None)
    assert (len(collection.cases), collection.notes) == (4, ())


def test_a_rejection_note_withdraws_a_released_series(released):
    study, images, marks = released.scans[0]
    with released.served as served:
        served.local.send(create_rejection_kos(study, marks, images), settle=False)
        served.wait_until(is_idle)
        assert served.local.list_lesions(study) == []
        assert get_uids(images).isdisjoint(get_row_uids(served))


def test_console_slices_fall_back_on_previews_with_the_pacs_down(released, outage):
    _, images, _ = released.scans[0]
    path = f"/api/series/{images[0].SeriesInstanceUID}/slices/0"
    with released.served as served:
        url = f"http://127.0.0.1:{served.web_port}"
        response = httpx.get(
            url + path, headers={"Authorization": "Bearer " + WEB_TOKEN}, trust_env=False
        )
        with served.node.store.read() as txn:
            coarse = read_coarse_volume(served.node.store, txn, path.split("/")[3])
    assert response.headers["X-Preview"] == "1" and len(response.content) == 2 * 48 * 48
    assert coarse.voxels.shape == (30, 24, 24) and abs(coarse.voxels[0].mean() + 800) < 8


def test_images_are_fetched_again_on_demand_and_released_again(released, tmp_path):
    (plain_study, plain, _), (recoded_study, recoded, _), *_ = released.scans
    with released.served as served:
        box_answer = served.local.search_similar(plain_study.uid, box=BOX_OUTSIDE_CROPS)
        assert box_answer.hits == released.before.box_answer.hits
        fetched = map(dcmread, served.get(recoded_study.uid, recoded[0].SeriesInstanceUID))
        pixels = {image.SOPInstanceUID: image.pixel_array.tobytes() for image in fetched}
        assert pixels == {image.SOPInstanceUID: image.PixelData for image in recoded}
        served.wait_until(is_idle)
        assert get_row_uids(served) >= get_uids(plain + recoded)
        assert list_answers(served, released.studies) == released.before.answers
    with create_node(tmp_path, released.pacs, CASES_SETTINGS.format(0)) as served:
        served.wait_until(lambda txn: PACKED_INSTANCES.count(txn) == 3)
        assert render_contact_sheet(served.node, released.before.answer) == released.before.sheet
        assert check_data_directory(served.node).messages == [] == served.list_problems()


def test_a_new_mark_fetches_its_released_series(released):
    _, images, _ = released.scans[0]
    with released.served as served:
        served.local.send(build_report(images, BOX_OUTSIDE_CROPS, number=101), settle=False)
        served.wait_until(is_idle)
        assert get_row_uids(served) >= get_uids(images)
        assert served.list_problems() == []


def test_one_resent_image_keeps_the_crops_of_the_others(released, tmp_path):
    _, images, _ = released.scans[0]
    with create_node(tmp_path, released.pacs, CASES_SETTINGS.format(0)) as served:
        served.local.send(images[0], source="MODALITY")
        served.wait_until(lambda txn: PACKED_INSTANCES.count(txn) == 3)
        assert render_contact_sheet(served.node, released.before.answer) == released.before.sheet
        with served.node.store.read() as txn:
            assert read_coarse_volume(served.node.store, txn, images[0].SeriesInstanceUID)
        assert check_data_directory(served.node).messages == []


def test_damaged_crops_are_reported_kept_in_the_backup_and_cut_again(released, tmp_path):
    served, backup = released.served, tmp_path / "backup"
    assert run_json_command(served.config, "backup", str(backup))["problems"] == []
    paths = sorted(served.data.glob("objects/*/*/*.retained"))
    originals = [path.read_bytes() for path in paths]
    paths[0].write_bytes(originals[0][:-40] + bytes(40))
    paths[1].unlink()
    assert len(run_json_command(served.config, "backup", str(backup), exit_code=1)["problems"]) == 2
    with served:
        assert len(check_data_directory(served.node).lost_crops) == 2
    run_json_command(served.config, "check", "--repair")
    run_json_command(served.config, "backup", str(backup), exit_code=1)
    copies = sorted(backup.glob("objects/*/*/*.retained"))
    assert [path.read_bytes() for path in copies] == originals
    with create_node(tmp_path, released.pacs, CASES_SETTINGS.format(0)) as served:
        served.wait_until(lambda txn: RETAINED_SERIES.count(txn) == 3)
        assert render_contact_sheet(served.node, released.before.answer) == released.before.sheet
        assert check_data_directory(served.node).messages == []


def test_forget_erases_a_released_study_here_and_in_the_next_backup(released, tmp_path):
    served, backup, (study, images, _) = released.served, tmp_path / "backup", released.scans[0]
    run_json_command(served.config, "backup", str(backup))
    run_json_command(served.config, "forget", "--study", study.uid, "--yes")
    run_json_command(served.config, "backup", str(backup))
    for directory in (served.data, backup):
        assert len(list(directory.glob("objects/*/*/*.retained"))) == 2
        catalogue = (directory / "catalogue/data.mdb").read_bytes()
        assert images[0].SeriesInstanceUID.encode() not in catalogue
    with served:
        assert check_data_directory(served.node).messages == []
        with served.node.store.read() as txn:
            assert PACKED_INSTANCES.count(txn) == RETAINED_SERIES.count(txn) == 2


def test_nothing_is_released_while_the_pacs_is_down(released, outage, tmp_path):
    with create_node(tmp_path, released.pacs, CASES_SETTINGS.format(0)) as served:
        row_uids = get_row_uids(served)
        served.wait_until(lambda _: any("cannot be released" in p for p in served.list_problems()))
        assert get_row_uids(served) == row_uids


def test_line_marks_and_petcts_give_the_same_cards_from_their_crops(tmp_path):
    datasets, methods = [], 'methods = ["size", "hsm"]\n'
    for seed in (1, 2):
        scan = create_lesion_scan(seed)
        images = build_ct_series(scan.ct, SyntheticStudy.from_name(f"Line{seed}"))
        datasets += [*images, build_report(images, scan.box, as_line=True)]
        datasets += generate_petct_case(seed, small=True).datasets
    query_uids = images[0].StudyInstanceUID, datasets[-1].StudyInstanceUID

    def render_sheets(served):
        answers = map(served.local.search_similar, query_uids)
        return [(len(a.hits), render_contact_sheet(served.node, a)) for a in answers]

    with Orthanc(tmp_path / "pacs", {"DICOMNODE": 1}, SyncStorageArea=False) as pacs:
        pacs.upload(*datasets)
        with create_node(tmp_path, pacs, methods=methods) as served:
            served.local.send(*datasets, settle=False)
            served.wait_until(is_idle)
            expected = render_sheets(served)
        with create_node(tmp_path, pacs, CASES_SETTINGS.format(0), methods=methods) as served:
            served.wait_until(lambda txn: INSTANCES.count(txn) == 2)
            pacs.stop()
            adopt_models(served.node.store, ["size", "hsm", "hist"])
            served.wait_until(is_idle)
            assert render_sheets(served) == expected and [count for count, _ in expected] == [1, 1]
            assert [line for line in served.list_problems() if "evicted" in line] == []


def test_retention_of_cases_needs_a_source():
    with pytest.raises(ValueError, match="source"):
        Settings(disk={"retention": "cases"})
