"""A node trains on its own labels, and switches to the new model without downtime."""

import json

import pytest

from dicomnode.labels.diagnoses import assign_diagnosis
from dicomnode.maintenance.status import get_status
from dicomnode.node import Node
from dicomnode.research.stored_cases import load_stored_cases
from dicomnode.routing.triggers import create_pipeline
from dicomnode.storage.generations import GENERATIONS, Generation
from dicomnode.storage.reindexing import adopt_models
from dicomnode.storage.user_labels import CaseLocator, set_feedback
from retrieval import InputError
from retrieval.progress import ignore_progress
from tests.local_node import LocalNode, create_marked_study, create_settings, start_local_node
from tests.running_node import run_cli

KINDS = ("spiculated", "calcified")
COMB = {"methods": ["comb"]}


@pytest.fixture
def archive(tmp_path):
    """A stopped node's settings file, and its ten labelled studies."""
    marked_studies = [create_marked_study(index, index, KINDS[index % 2]) for index in range(10)]
    with start_local_node(tmp_path / "data", **COMB) as node:
        node.send(
            *(dataset for _, images, marks, _ in marked_studies for dataset in (*images, marks))
        )
        lesions = [node.list_lesions(study)[0] for study, *_ in marked_studies]
        with node.store.write() as txn:
            for index, lesion in enumerate(lesions):
                assign_diagnosis(txn, lesion, KINDS[index % 2])
    (config := tmp_path / "node.toml").write_text('data = "data"\n[index]\nmethods = ["comb"]')
    return config, [study for study, *_ in marked_studies]


def test_trained_model_is_used_only_once_its_indexes_are_complete(archive):
    config, studies = archive
    data_directory = config.parent / "data"
    trained = run_cli("train", "--config", config, "--method", "comb", "--force", "--json")
    assert json.loads(trained.stdout)["reindex"]
    with Node(
        create_settings(data_directory, **COMB)
    ) as stopped_node:  # with no pipeline, as if killed at the start
        node = LocalNode(stopped_node)
        before = node.search_similar(studies[0].uid)
        assert (
            adopt_models(stopped_node.store, ["comb"])
            == get_status(stopped_node.store).reindexing
            == 10
        )
        assert node.search_similar(studies[0].uid) == before
    assert json.loads(run_cli("reindex", "--config", config, "--json").stdout)["left"] == 0
    with Node(create_settings(data_directory, **COMB)) as stopped_node:
        after = LocalNode(stopped_node).search_similar(studies[0].uid)
    assert after.hits[0].distance != before.hits[0].distance
    assert {h.case_code: h.label for h in after.hits} == {h.case_code: h.label for h in before.hits}
    assert after.hits[0].label.text == KINDS[0]


def test_method_that_is_enabled_or_changed_by_a_release_is_indexed_automatically(archive):
    config, studies = archive
    data_directory = config.parent / "data"
    with Node(create_settings(data_directory)) as stopped_node:
        before = LocalNode(stopped_node).find_hit_studies(studies[0].uid)
        with stopped_node.store.write() as txn:
            GENERATIONS.put(txn, "current", Generation("", {"comb": ("comb of a past release",)}))
        with pytest.raises(InputError):
            LocalNode(stopped_node).search_similar(studies[0].uid)
    with start_local_node(data_directory, methods=["comb", "hist"]) as node:
        assert node.store.wait_until(lambda: "hist" in get_status(node.store).methods, 200)
        assert node.find_hit_studies(studies[0].uid) == before
        assert len(node.find_hit_studies(studies[0].uid, method="hist")) == 9


def test_pipeline_that_waited_for_its_lock_keeps_a_newer_reindex(tmp_path):
    _, images, marks, _ = create_marked_study("waited")
    with Node(create_settings(tmp_path, **COMB)) as stopped_node:
        pipeline_lock = stopped_node.store.try_lock("pipeline")
        adopt_models(stopped_node.store, ["comb", "hist"])
        with create_pipeline(stopped_node) as pipeline:
            pipeline_lock.close()
            LocalNode(stopped_node, pipeline).send(*images, marks)
        assert get_status(stopped_node.store).methods == ["comb", "hist"]


def test_feedback_overrules_labels_in_training(archive):
    config, studies = archive
    with Node(create_settings(config.parent / "data")) as stopped_node:
        locators = [
            CaseLocator.from_case(LocalNode(stopped_node).list_lesions(study)[0].case)
            for study in studies
        ]
        with stopped_node.store.write() as txn:
            set_feedback(txn, locators[0], locators[1], alike=True)
        collection = load_stored_cases(stopped_node.store, None, ignore_progress)
    index_by_name = {case.name: n for n, case in enumerate(collection.cases)}
    first, second, third, fourth = (index_by_name[f"study {study.uid}"] for study in studies[:4])
    assert collection.truth.compute_similarities(first)[[second, third, fourth]].tolist() == [
        1,
        1,
        0,
    ]
