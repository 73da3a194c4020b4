"""A hit's closeness: size, density class, and calibration by kind and site."""

import msgspec
import pytest

from dicomnode.models import Hit, LesionMeasurements
from dicomnode.search import closeness
from dicomnode.search.summary import summarise_answer
from retrieval import Box
from tests.local_node import start_local_node
from tests.rendering.factories import make_hit, make_lesion
from tests.routing.test_closeness_rules import create_ball_study

LIVER_RADII_MM = {"A": 10, "BB": 10.1, "CCC": 13, "DDDD": 7.5, "EEEEE": 5, "FFFFFF": 17}


def make_nodule(long_axis_mm, density="solid"):
    measurements = LesionMeasurements(long_axis_mm, 1, 1, 0, density=density)
    return make_lesion(Box((0, 0, 0), (50, 50, 50)), measurements=measurements)


@pytest.mark.parametrize(
    ("hit", "fraction", "expected"),
    [
        (make_nodule(15), 0.9, True),
        (make_nodule(15), 0.899, False),
        (make_nodule(15.1), 1, False),
        (make_nodule(6.6), 1, False),
        (make_nodule(10, "part-solid"), 1, True),
        (make_nodule(10, "ground-glass"), 1, False),
        (make_nodule(10), None, None),
        (make_nodule(20), None, False),
        (make_lesion(Box((0, 0, 0), (9, 5, 40))), 1, True),
        (make_lesion(Box((0, 0, 0), (9, 16, 9))), 1, False),
    ],
)
def test_verdict_against_a_solid_nodule_of_10_mm(hit, fraction, expected):
    assert closeness.judge_closeness(make_nodule(10), hit, fraction) is expected
    assert closeness.judge_closeness(hit, make_nodule(10), fraction) is expected


@pytest.mark.parametrize(("fraction", "expected"), [(0.95, True), (0.5, False)])
def test_a_hit_of_format_1_keeps_its_verdict(fraction, expected):
    stored = msgspec.msgpack.decode(msgspec.msgpack.encode(make_hit(make_nodule(10))))
    del stored["is_close"]
    encoded = msgspec.msgpack.encode(stored | {"closeness": fraction})
    assert msgspec.msgpack.decode(encoded, type=Hit).is_close is expected


def test_a_site_is_calibrated_once_the_node_has_enough_patients_there(tmp_path, monkeypatch):
    monkeypatch.setattr(closeness, "MIN_REFERENCE_PATIENTS", len(LIVER_RADII_MM))
    *livers, last = (create_ball_study(*item, site="Liver") for item in LIVER_RADII_MM.items())
    kidneys = [create_ball_study(name, 10, site="Kidney") for name in ("K", "KK")]
    with start_local_node(tmp_path, methods=["comb"]) as node:

        def list_hits(study):
            answer = node.search_similar(study.uid)
            with node.store.read() as txn:
                return [(hit.close, hit.closeness) for hit in summarise_answer(txn, answer).hits]

        node.send(*(dataset for _, datasets in livers + kidneys for dataset in datasets))
        query_study = livers[0][0]
        assert list_hits(query_study) == [(None, None)] * 3 + [(False, None)]

        node.send(*last[1])
        verdicts, fractions = zip(*list_hits(query_study), strict=True)
        assert verdicts == (True, True, False, False, False)  # the two nearest of 15 pairs
        assert fractions[1] > 0.9 > fractions[2]
        assert list_hits(kidneys[0][0]) == [(None, None)]

        exclusions = node.store.exclusions
        exclusions.add_entries([exclusions.load().create_entry(last[0].uid, "never-hit", "manual")])
        assert list_hits(query_study)[0] == (None, None)
