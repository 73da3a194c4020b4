"""Rules file only close hits, and a shadow rule files nothing."""

import json

import pytest

from dicomnode.maintenance.exclusions import add_exclusions
from dicomnode.settings.sections import Rule
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, save_datasets
from dicomnode.synthetic.reports import build_report
from retrieval import Box, InputError
from tests.network.helpers import format_peer_settings
from tests.retrieval.balls import make_ball
from tests.routing.helpers import RoutingNode, count_answer_modalities, format_rule
from tests.routing.test_evaluation import create_correction


def create_ball_study(name, radius_mm, description="", site="Lung", hu=40):
    background_hu = -850 if site == "Lung" else 130
    ct, box = make_ball(radius_mm, hu, background_hu, seed=len(name))
    study = SyntheticStudy.from_name(name, description=description)
    images = build_ct_series(ct, study)
    return study, [*images, build_report(images, box, site=site)]


@pytest.fixture(scope="module")
def node(tmp_path_factory, peers):
    settings = [
        'methods = ["nodule", "comb"]\n',
        format_peer_settings("SINK", peers.ports["SINK"]),
        format_rule("SINK", "shadow = true", None, StudyDescription="*shadow*"),
        format_rule("SINK", min_closeness=0, StudyDescription="every"),
        format_rule("SINK", 'measurements = ["sr"]', None, StudyDescription="measured"),
        format_rule("SINK", 'method = "nodule"', None, StudyDescription="*default*"),
        "[fetch]\nfrom_peers = []\n",
    ]
    with RoutingNode(tmp_path_factory.mktemp("rules"), more="".join(settings)) as node:
        node.receive_live(*create_ball_study("Ten", 10)[1], *create_ball_study("Three", 3)[1])
        yield node


def send_ball(node, *arguments, **keywords):
    study, datasets = create_ball_study(*arguments, **keywords)
    node.receive_live(*datasets)
    return study


def list_states(node, study):
    return [(row.state, row.cards) for row in node.list_outbox_rows(study)]


def show_answer(node, row):
    return json.loads(node.run_command("outbox", "--show", row.id, "--json").stdout)


def test_only_close_hits_are_filed_unless_min_closeness_is_0(node):
    def list_verdicts(study):
        [row] = node.list_outbox_rows(study)
        assert row.state == "sent"
        return [hit["close"] for hit in show_answer(node, row)["hits"]]

    assert list_verdicts(send_ball(node, "Default", 9.5, "default")) == [True]
    assert list_verdicts(send_ball(node, "Every", 9.7, "every")) == [True, True, False]


def test_without_a_close_hit_nothing_is_filed_until_asked_again(node, peers):
    study = send_ball(node, "Glass", 10, "default", hu=-550)
    node.run_command("answer", study.uid)
    [row] = node.list_outbox_rows(study)
    assert (row.state, row.cards) == ("withheld", 0)
    assert "close" in node.run_command("outbox").stdout
    with pytest.raises(InputError, match="withheld"):
        node.run_command("resend", row.id)

    send_ball(node, "Other glass", 10.3, hu=-560)
    assert not count_answer_modalities(peers.received, study)
    node.run_command("answer", study.uid)
    assert list_states(node, study) == [("sent", 1)]


def test_measurements_are_filed_without_a_close_hit(node, peers):
    study = send_ball(node, "Measured", 18, "measured", hu=-550)
    assert list_states(node, study) == [("sent", 0)]
    assert count_answer_modalities(peers.received, study)["SR"] == 1


def test_hits_of_unknown_closeness_are_filed_if_alike_in_size(node):
    for name, radius_mm in (("Cyst", 10), ("Small cyst", 4)):
        send_ball(node, name, radius_mm, site="Liver")
    [row] = node.list_outbox_rows(send_ball(node, "New cyst", 9, "default", site="Liver"))
    answer = show_answer(node, row)
    assert [(hit["close"], hit["closeness"]) for hit in answer["hits"]] == [(None, None)]
    assert answer["method"] == "comb"  # the rule's method does not apply outside the lung


def test_a_filed_answer_is_superseded_even_if_no_hit_is_close_any_more(node):
    only_hit = send_ball(node, "Only hit", 5.5, hu=-550)
    study, (*images, marks) = create_ball_study("Corrected", 5.5, "default", hu=-550)
    node.receive_live(*images, marks)
    add_exclusions(node.node.store, [], [only_hit.uid], "", "never-hit", "test")
    node.receive_live(create_correction(marks, images, Box((-8,) * 3, (8,) * 3), number=101))
    first, *later = node.list_outbox_rows(study)
    assert [(row.state, row.cards, row.replaces) for row in later] == [("sent", 0, first.kos)]


def test_a_shadow_rule_files_nothing_and_shows_its_answer(node, peers, tmp_path):
    study, datasets = create_ball_study("Shadow", 3.1, "shadow")
    node.receive_live(*datasets)
    node.run_command("answer", study.uid)
    [row] = node.list_outbox_rows(study)
    assert (row.state, row.cards, row.who) == ("shadow", 1, "rule 1")
    node.run_command("outbox", "--show", row.id, "--save", tmp_path / "objects")
    assert {"summary.dcm", "card-1.dcm"} < {path.name for path in tmp_path.glob("objects/*")}
    for options in ((), ("--replace",)):
        with pytest.raises(InputError, match="shadow"):
            node.run_command("resend", row.id, *options)
    [path] = save_datasets(datasets[-1:], tmp_path)
    [report] = json.loads(node.run_command("try-rules", path, "--json").stdout)["files"]
    assert report["rules"][0]["matches"] and not report["rules"][0]["sends"]
    assert not count_answer_modalities(peers.received, study)

    forgotten = node.run_command("forget", "--study", study.uid, "--yes", "--json")
    assert row.kos not in forgotten.stdout and not node.list_outbox_rows(study)


def test_a_shadow_rule_does_not_displace_a_later_rule(node):
    study = send_ball(node, "Both", 10.1, "shadow default")
    assert [state for state, _ in list_states(node, study)] == ["shadow", "sent"]


@pytest.mark.parametrize("value", [-0.1, 1.1, 90, float("nan"), True, "high"])
def test_min_closeness_must_be_a_fraction(value):
    with pytest.raises(ValueError, match="min_closeness"):
        Rule(send_to="PACS", min_closeness=value)
