"""Tests of the difficulty study on data with known effects."""

import numpy as np
import pandas as pd
import pytest

import manifold_sae as ms
from manifold_sae.pipelines.difficulty import study_difficulty
from manifold_sae.report.sentences import build_difficulty_tables

pytestmark = pytest.mark.slow

SETTINGS = {"widths": [24, 48], "seeds": [0, 1], "l0": 2, "samples": 20_000, "batch_size": 200}


def test_difficulty_study_recovers_planted_effects(tmp_path):
    rng = np.random.default_rng(0)
    atoms = np.pad(rng.standard_normal((24, 15)), ((0, 0), (0, 1)))

    def sample_embeddings(n):
        return atoms[rng.integers(24, size=n)] * rng.uniform(1, 2, (n, 1))

    # Length and `noise` both raise the error. Length lies on an axis that is 0 in training.
    lengths, noise = rng.integers(2, 40, 300), rng.uniform(0, 1, 300)
    x = (
        sample_embeddings(300)
        + noise[:, None] * rng.standard_normal((300, 16)) * np.r_[[1] * 15, 0]
    )
    x[:, -1] = np.log(lengths) ** 1.3
    confounded = np.log(lengths) + 0.2 * rng.standard_normal(300)
    table = pd.DataFrame({"text": ["a " * n for n in lengths], "noise": noise, "by": confounded})
    training = sample_embeddings(2000)
    findings = study_difficulty(training, x, table, out=tmp_path, progress=False, **SETTINGS)

    verdicts = {(k["b"], k["verdict"]) for k in findings["links"] if k["a"] == "cosine"}
    assert {("noise", "survives"), ("by", "does not survive")} <= verdicts
    for probe in findings["probes"]["widths"]:
        assert probe["residual"]["low"] > 0.8
        assert probe["reconstruction"]["high"] < 0.2
    assert findings["probes"]["shuffled"]["value"] < 0.05
    agreement = {
        (pair["a"], pair["b"]): pair["spearman"]["value"] for pair in findings["agreement"]
    }
    assert list(agreement) == [(24, 24), (24, 48), (24, "PCA"), (48, 48), (48, "PCA")]
    assert 0.5 < agreement[24, 48] < 1
    narrow, wide = (row["mean(m90)"]["value"] for row in findings["widths"])
    assert findings["m90_exponent"]["value"] == pytest.approx(np.log2(wide / narrow), abs=0.01)
    assert (
        build_difficulty_tables(findings)["exponent"][0][1] in ms.write_report(tmp_path).read_text()
    )

    with pytest.raises(ms.UserError, match="holds a different difficulty"):
        study_difficulty(training, x, table, out=tmp_path, **SETTINGS | {"l0": 3})
    with pytest.raises(ms.UserError, match="with text"):
        study_difficulty(training, x, out=tmp_path / "other", **SETTINGS)
