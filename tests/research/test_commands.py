import json
import re
from itertools import combinations

import numpy as np
import pytest
from typer.testing import CliRunner

import retrieval
from dicomnode.cli.main import create_cli_app
from dicomnode.synthetic.archive import TUMOURS, generate_petct_case
from retrieval import InputError
from retrieval.model import SHIPPED_MODEL_DIRECTORY, load_model, save_model
from tests import prerequisites
from tests.retrieval.balls import make_ball


def run_command(*arguments):
    result = CliRunner().invoke(create_cli_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_comb_on_real_nodules():
    manifest = prerequisites.require_data("lidc-nodules/lesions.csv")
    output = run_command("evaluate", manifest, "--method", "comb", "--jitter", 0.15, "--json")
    chance, size, comb = output["methods"].values()
    assert (output["cases"], output["patients"], output["truth"]) == (616, 336, "ratings")
    assert chance["MAP"]["mean"] == pytest.approx(0.255, abs=0.001)
    assert size["MAP"]["mean"] == pytest.approx(0.334, abs=0.001)
    assert comb["MAP"]["low"] >= 0.40
    assert 0 < comb["MAP"]["mean"] - comb["jittered"]["MAP"]["mean"] < 0.03
    assert "refitted" in comb["how"]


def test_train_reproduces_shipped_comb_model(tmp_path):
    manifest = prerequisites.require_data("lidc-nodules/lesions.csv")
    run_command("train", manifest, "--method", "comb", "--out", tmp_path, "--force")
    trained, shipped = (
        load_model(tmp_path / "comb.npz"),
        load_model(SHIPPED_MODEL_DIRECTORY / "comb.npz"),
    )
    np.testing.assert_array_equal(trained["seen"], shipped["seen"])
    for name in ("scales", "reference"):
        np.testing.assert_allclose(trained[name], shipped[name], rtol=1e-3)


def test_evaluate_prints_table_and_writes_escaped_report(rows, write_table, tmp_path):
    for row in rows:
        row |= {"label": f"<script>{row['label']}", "texture": 1 + 4 * (row["label"] == "solid")}
    text = run_command(
        "evaluate", write_table(rows), "--method", "EHIST,hist", "--report", tmp_path / "r.html"
    )
    assert re.findall(r"^(\w+) +[01]\.", text, re.M) == ["chance", "SIZE", "EHIST", "HIST"]
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "Not a diagnosis" in page and "&lt;script&gt;solid<br>rated 5" in page
    assert page.count('src="') == page.count('src="data:image/') == 1 + 2 * 3 * 6
    assert not re.search("<script|href|SYN0", re.sub('base64,[^"]*', "", page))


def test_pair_scores_as_truth(rows, write_table):
    pairs = [
        {"a": a["image"], "b": b["image"], "score": 75 if a["label"] == b["label"] else 25}
        for a, b in combinations(rows, 2)
    ]
    manifest = write_table([row | {"label": ""} for row in rows])
    output = run_command(
        "evaluate", manifest, "--pairs", write_table(pairs, "p.csv"), "--method", "d10", "--json"
    )
    assert output["truth"] == "pair scores"
    assert output["methods"]["d10"]["MAP"]["mean"] > 0.95 > output["methods"]["size"]["MAP"]["high"]


def test_petcts_are_evaluated_and_drawn(write_table, tmp_path, save_nifti):
    rows = []
    for n in range(2):
        case = generate_petct_case(n, TUMOURS[2 + n], small=True)
        ct, pet = (save_nifti(v, tmp_path / f"{n}{id(v)}.nii") for v in (case.ct, case.suv))
        rows += [{"patient": f"{n}{m}", "ct": ct, "pet": pet, "label": n} for m in range(3)]
    output = run_command("evaluate", write_table(rows), "--json", "--report", tmp_path / "r.html")
    assert list(output["methods"]) == ["chance", "hsm"]
    assert output["methods"]["hsm"]["MAP"]["mean"] == 1
    assert "Worst answers of HSM" in (tmp_path / "r.html").read_text(encoding="utf-8")
    rows[0]["ct"] = save_nifti(make_ball(5, 40, 40)[0], tmp_path / "liver.nii")
    with pytest.raises(InputError, match=r"row 2 of cases.csv"):
        run_command("evaluate", write_table(rows))


def test_passing_model_is_saved_for_node_with_reindex_hint(rows, write_table, tmp_path):
    (config := tmp_path / "node.toml").write_text('data = "data"')
    (directory := tmp_path / "data" / "models").mkdir(parents=True)
    size_alone = {
        **load_model(SHIPPED_MODEL_DIRECTORY / "comb.npz"),
        "scales": np.array([1e3, 1e3, 1]),
    }
    save_model(directory / "comb.npz", size_alone)
    before = retrieval.method("comb", directory).version
    assert "dicomnode reindex" in run_command(
        "train", write_table(rows), "--method", "comb", "--config", config
    )
    assert retrieval.method("comb", directory).version != before
    assert [path.name for path in directory.iterdir()] == ["comb.npz"]
    output = run_command(
        "evaluate", write_table(rows), "--method", "comb", "--config", config, "--json"
    )
    assert "refitted" in output["methods"]["comb"]["how"]


def test_worse_model_is_saved_only_with_force(rows, write_table, tmp_path):
    by_size = [row | {"label": n // 10} for n, row in enumerate(rows)]
    size_alone = {
        **load_model(SHIPPED_MODEL_DIRECTORY / "comb.npz"),
        "scales": np.array([1e3, 1e3, 1]),
    }
    save_model(tmp_path / "comb.npz", size_alone)
    before = (tmp_path / "comb.npz").read_bytes()
    command = "train", write_table(by_size), "--method", "comb", "--out", tmp_path
    outcome = run_command(*command, "--json")["methods"]["comb"]
    assert outcome["MAP"]["gain"]["high"] < 0 and not outcome["kept"]
    assert (tmp_path / "comb.npz").read_bytes() == before
    assert "Kept as" in run_command(*command, "--force")
    assert (tmp_path / "comb.npz").read_bytes() != before


def test_unvalidated_model_is_saved_only_with_force(rows, write_table, tmp_path):
    manifest = write_table([row | {"label": ""} for row in rows])
    command = "train", manifest, "--method", "comb", "--out", tmp_path / "models"
    assert "not compared" in run_command(*command)
    assert not (tmp_path / "models").exists()
    run_command(*command, "--force")
    assert (tmp_path / "models" / "comb.npz").exists()


def test_liver_lesions_do_not_replace_the_nodule_model(rows, write_table, tmp_path, save_nifti):
    liver = save_nifti(make_ball(8, 40, 100)[0], tmp_path / "liver.nii")
    manifest = write_table([row | {"image": liver} for row in rows])
    assert "NODULE: not trained" in run_command("train", manifest, "--out", tmp_path, "--force")
    assert not (tmp_path / "nodule.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "--method", "cmob"], "unknown method"),
        (["evaluate", "--method", "hsm"], "HSM is not a method for lesions"),
        (["evaluate", "--jitter", "15"], "from 0 to 0.4"),
        (["evaluate", "--report", "cases.csv"], "ends in .html"),
        (["evaluate", "--report", "nowhere/r.html"], "no directory at nowhere"),
        (["evaluate", "--models", "nowhere"], "no directory at nowhere"),
        (["evaluate", "--models", SHIPPED_MODEL_DIRECTORY.parent], "holds no models"),
        (["train"], "say where the models go"),
    ],
)
def test_invalid_arguments_raise_input_error(rows, write_table, arguments, message):
    with pytest.raises(InputError, match=message):
        run_command(*arguments, write_table(rows))
