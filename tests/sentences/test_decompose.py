import hashlib
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import manifold_sae as ms
from manifold_sae.cli.app import app
from manifold_sae.sentences import decompose

EXAMPLE_PLAN = Path(__file__).parents[2] / "examples" / "sonar-plan.toml"
GATE_TEMPLATE = '[[gates]]\nname = "fit"\nmeasure = "mean(cosine)"\nabove = {}\n'


@pytest.fixture
def msae(tmp_path, monkeypatch, checkpoint, x, table):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x)
    table.to_csv("table.csv", index=False)

    def run_command(line, code=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run_command


def get_gate_outcomes(result):
    return {gate["name"]: gate["outcome"] for gate in result.summary["plan"]["gates"]}


def test_example_plan_evaluates_all_gates_and_predictions(checkpoint, x, table):
    result = decompose(checkpoint, x, table.assign(tokens=range(60)), plan=EXAMPLE_PLAN)
    plan, rows = result.summary["plan"], result.rows
    assert plan["sha256"] == hashlib.sha256(EXAMPLE_PLAN.read_bytes()).hexdigest()
    assert set(get_gate_outcomes(result)) == {"finite", "deterministic", "l0", "cosine", "fvu"}
    expected = np.corrcoef(rows["cosine"], rows["fabrication"] == "Yes")[0, 1]
    assert plan["predictions"][3]["values"] == [pytest.approx(expected)]
    assert None not in [prediction["outcome"] for prediction in plan["predictions"]]
    assert result.summary["final_metrics"]["fvu"] == 0.5


@pytest.mark.slow
def test_report_lists_failed_gate_first_and_flags_changed_gate(msae):
    command = "decompose sae.pt x.npy --table table.csv --plan plan.toml --out"
    Path("plan.toml").write_text(GATE_TEMPLATE.format(0.999))
    assert msae(f"{command} a", code=1).stdout.startswith("Gate FAILED: fit")
    page = Path("a/report.html").read_text()
    assert page.index("Gate FAILED: fit") < page.index("Mean cosine")
    Path("plan.toml").write_text(GATE_TEMPLATE.format(0.5))
    for directory in ("a", "a", "b"):
        stdout = msae(f"{command} {directory}").stdout
        assert "recalibrated from mean(cosine) > 0.999, which did not hold" in stdout
        assert "recalibrated" in Path(directory, "report.html").read_text()
    runs = json.loads(Path("b/plans.json").read_text())["runs"]
    assert [run["passed"] for run in runs] == [False, True]
    assert (
        "Withdrawn after a run: fit" in msae(command.replace("--plan plan.toml", "") + " a").stdout
    )


def test_decompose_does_not_overwrite_different_results(msae, x):
    summary = json.loads(msae("decompose sae.pt x.npy --out a --json").stdout)
    before = Path("a/rows.csv").read_bytes()
    np.save("x.npy", x[::-1])
    assert "holds a different decomposition" in msae("decompose sae.pt x.npy --out a", 2).stderr
    assert (summary["rows"], Path("a/rows.csv").read_bytes()) == (60, before)
    msae("report a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("narrow.npy", "takes 24 dimensions, but the embeddings have 5"),
        ("nan.npy", "nan.npy holds NaN"),
        ("few.npy --table table.csv", "has 60 rows, but there are 7 embeddings"),
        ("x.npy --pair few.npy", "aligned row by row"),
        ("x.npy --table table.csv --join text", "join the table by row"),
        ("x.npy --table table.csv --column txt", "did you mean 'text'"),
        ("x.npy --column text", "none was given"),
        ("x.npy --plan typo.toml", "did you mean mean(cosine)?"),
    ],
)
def test_decompose_command_rejects_invalid_arguments(msae, x, arguments, message):
    for name, array in {"narrow": x[:, :5], "nan": x * np.nan, "few": x[:7]}.items():
        np.save(name, array)
    Path("typo.toml").write_text(GATE_TEMPLATE.format(0.5).replace("cosine", "cosin"))
    assert message in msae(f"decompose sae.pt {arguments} --out a", code=2).stderr
    msae("decompose sae.pt x.npy --out a")  # the failed run did not corrupt the directory


def test_each_default_gate_detects_its_failure(checkpoint, x, tmp_path):
    passing = {"finite": True, "deterministic": True, "l0": True}
    sae = ms.load_sae(checkpoint)
    assert get_gate_outcomes(decompose(sae, x)) == passing
    sae.b_enc -= 1
    assert get_gate_outcomes(decompose(sae, x)) == passing | {"l0": False}
    sae = ms.load_sae(checkpoint)
    sae.W_dec[sae.encode(x).columns[0]] = torch.inf
    assert get_gate_outcomes(decompose(sae, x, out=tmp_path / "out")) == passing | {"finite": False}
    assert "Gate FAILED: finite" in ms.write_report(tmp_path / "out").read_text()
    sae = ms.load_sae(checkpoint)
    scores = sae.scores
    sae.scores = lambda u: scores(u + 1e-7 * torch.randn_like(u))
    assert get_gate_outcomes(decompose(sae, x)) == passing | {"deterministic": False}


@pytest.mark.parametrize("case", ["one row", "equal rows", "zeros", "silent SAE"])
def test_decompose_writes_report_for_degenerate_input(checkpoint, x, tmp_path, case):
    sae = ms.load_sae(checkpoint)
    sae.b_enc -= 100 * (case == "silent SAE")
    x = {"one row": x[:1], "equal rows": x[[0] * 8], "zeros": 0 * x}.get(case, x)
    result = decompose(sae, x, ["!"] * len(x), pair=x, out=tmp_path / "out")
    assert result.passed == (case != "silent SAE")
    assert len(result.rows) == len(x)
    assert result.measures["pearson(cosine, words)"] is None
    assert ms.write_report(tmp_path / "out").exists()


def test_decompose_warns_about_collinear_predictors(checkpoint, x, table):
    density = decompose(checkpoint, x).rows["density"]
    result = decompose(checkpoint, x, table.assign(tokens=(-200 * density).rank()))
    assert [(pair["a"], pair["b"]) for pair in result.summary["collinear"]] == [
        ("tokens", "density")
    ]
    assert "tokens and density are too collinear" in result.summary["warnings"][-1]
    terciles = result.summary["groups"]["tokens"]
    assert [tercile["group"] for tercile in terciles] == ["1 to 20", "21 to 40", "41 to 60"]
    assert terciles[0]["cosine"] == pytest.approx(
        result.rows.query("tokens <= 20")["cosine"].mean()
    )


def test_atom_table_lists_keywords_and_near_universal_atoms(checkpoint, x):
    sae = ms.load_sae(checkpoint)
    sae.b_enc[5] = 10
    is_active = sae.encode(x).to_dense()[:, 9] > 0
    result = decompose(
        sae, x, [f"the {'zebra' if active else 'horse'} ran" for active in is_active]
    )
    assert result.atoms["words"][9] == "zebra"
    assert result.summary["atoms"]["near_universal"] == [5]


@pytest.mark.slow
def test_atom_table_links_discovered_manifolds(checkpoint, tmp_path):
    ring = {"name": "ring", "shape": "circle", "rate": 0.3}
    world = ms.load_world({"extends": "tiny", "manifolds": [ring]})
    sae, rows = world.oracle_sae(), world.sample(1500).x
    discovery = ms.discover(sae, rows)
    discovery.save(tmp_path / "my found")
    result = decompose(sae, rows[:200], discovery=tmp_path / "my found", out=tmp_path / "out")
    linked = result.atoms.dropna(subset="manifold")
    assert dict(zip(linked["atom"], linked["shape"], strict=True)) == {
        group: feature.kind for group, feature in discovery.features.items()
    }
    assert "circle" in set(linked["shape"])
    assert 'href="./../my%20found/report.html"' in ms.write_report(tmp_path / "out").read_text()
    with pytest.raises(ms.UserError, match="another SAE"):
        decompose(checkpoint, np.ones((2, 24)), discovery=discovery)


@pytest.mark.pitfall("cut sentences")
@pytest.mark.slow
def test_embed_train_decompose_commands_run_end_to_end(msae, minilm, table):
    table.loc[3, "text"], table.loc[4, "text"] = "", "the cat " * 20
    table.assign(back=table["text"][::-1].to_numpy()).to_csv("table.csv", index=False)
    stderr = msae(f"embed table.csv --model {minilm} --out e").stderr
    assert "limit of 16 tokens: 1." in stderr
    assert "no text: 1." in stderr
    msae(f"embed table.csv --model {minilm} --column back --out back")
    settings = "--samples 5000 --batch-size 100 --set validation_fraction=0"
    msae(f"train e --arch topk --width 32 --l0 4 {settings} --out run")
    summary = json.loads(msae("decompose run e --pair back --out d --json").stdout)
    assert (summary["rows"], summary["pair"]["all"]["n"], summary["length"]) == (59, 58, "tokens")
    assert summary["distributions"]["chrf"]["mean"] == pytest.approx(table["chrf"].drop(3).mean())
