"""Outlines, sites and descriptors decode no more slices than they need, and none twice."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from pydicom import dcmread

import retrieval
from dicomnode.imaging.volume import load_volume
from dicomnode.indexing import lesion_analysis, sites
from dicomnode.indexing.detecting import detect_study_lesions
from dicomnode.indexing.extraction import extract_box, extract_study
from dicomnode.indexing.study_input import collect_study_input
from dicomnode.indexing.voxels import StackVoxels
from dicomnode.jobs import instance_reader
from retrieval import Box
from tests.local_node import start_local_node
from tests.prerequisites import require_data

NODULE = Box((-7.4, -6.5, 1173), (14.2, 11.8, 1189))
LINE_MM = ((-7.00004, 2.0, 1181.0), (14.0, 3.0, 1181.0))


@pytest.fixture(scope="module")
def chest(tmp_path_factory):
    images = [dcmread(path) for path in require_data("ct/nlst-sybil/ct").iterdir()]
    with start_local_node(tmp_path_factory.mktemp("chest")) as node:
        node.send(*images)
        with node.store.read() as txn:
            study = collect_study_input(
                node.store, node.node.indexes, txn, images[0].StudyInstanceUID
            )
        yield study, study.series[0].assembly.stacks[0]


@pytest.fixture
def read_files(monkeypatch):
    files = set()
    monkeypatch.setattr(instance_reader, "READ_LISTENERS", [files.add])
    return files


def test_a_site_from_few_distant_slices_is_that_of_the_whole_scan(chest, read_files):
    study, stack = chest
    volume = load_volume(stack, study.reader.read_image)
    whole = retrieval.compute_site_map(volume)
    centres = volume.bounds.centre + np.array([(-70, 20, 0), (70, 30, -50), (0, -30, 0)])
    for box in (NODULE, *(Box(centre, centre).padded(10) for centre in centres)):
        read_files.clear()

        site_map = sites.load_site_map(StackVoxels(stack, study.reader), box)

        assert site_map.locate(box) == whole.locate(box)
        assert len(read_files) < len(stack.slices) / 3


@pytest.mark.parametrize("missing_count", [0, 6])
def test_a_site_is_found_at_the_end_of_a_scan_and_beside_a_gap(chest, missing_count):
    study, stack = chest
    slices = stack.slices[: 70 - missing_count] + stack.slices[70:72]
    x, y, z = slices[-1].position
    box = Box((x + 65, y + 150, z - 1), (x + 71, y + 156, z + 1))
    voxels = StackVoxels(replace(stack, slices=slices), study.reader)

    assert sites.load_site_map(voxels, box).locate(box).site == "lung"


def test_a_grown_mark_is_outlined_once_and_described_as_any_other(chest):
    study, stack = chest
    rounded_mm = np.round(LINE_MM, 3)
    arguments = stack, study.reader, NODULE, study.method_specs, tuple(map(tuple, rounded_mm))
    expected = extract_box(*arguments)

    with patch.object(lesion_analysis, "outline_seed", wraps=lesion_analysis.outline_seed) as spy:
        box = lesion_analysis.find_figure_box(stack, study.reader, np.array(LINE_MM))
        actual = extract_box(*arguments)

    assert spy.call_count == 1
    assert (actual.indexed_case, box) == (expected.indexed_case, expected.indexed_case.case.box)
    np.testing.assert_equal(actual.descriptors, expected.descriptors)


def test_detections_are_indexed_without_reading_their_images_again(chest, read_files):
    study, _ = chest
    result, descriptors = detect_study_lesions(study)
    detected = replace(study, detections=result.detections, analyses=result.analyses)
    expected = [lesion.descriptors for lesion in extract_study(detected).lesions]
    read_files.clear()

    lesions = extract_study(replace(detected, descriptors=descriptors)).lesions

    assert expected and not read_files
    np.testing.assert_equal([lesion.descriptors for lesion in lesions], expected)
