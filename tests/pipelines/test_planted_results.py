"""Scores, reports and discoveries on a planted world."""

import pytest
import torch

import manifold_sae as ms
from manifold_sae.cli.printing import print_comparison
from manifold_sae.evaluation import evaluate as evaluation
from manifold_sae.pipelines.exploration import save_discovery
from manifold_sae.report.contents import read_comparison

pytestmark = pytest.mark.slow

TRAINING = {"width": 32, "l0": 4, "samples": 2048, "progress": False}


@pytest.fixture(scope="module")
def background():
    return torch.randn(6000, 48, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def world(background):
    manifolds = [{"shape": "circle", "rate": 0.2, "magnitude": 1.5}]
    return ms.plant(background, {"manifolds": manifolds}, seed=100)


def describe_rows(world):
    training, selection, test = map(len, world.background.splits.values())
    return f"{training:,} training, {selection:,} selection and {test:,} test rows"


def test_bench_describes_background_and_raises_no_warning_for_controls(world, tmp_path, capsys):
    ms.bench(world, ["topk"], out=tmp_path, geometry=False, **TRAINING)
    comparison = read_comparison(tmp_path)
    assert [entry.name for entry in comparison.entries] == ["topk", "frozen-random", "oracle"]
    assert comparison.warnings == []
    print_comparison(comparison)
    report = ms.write_report(tmp_path).read_text("utf-8")
    for text in (report, capsys.readouterr().out):
        assert describe_rows(world) in text
        assert "models only the planted features" in text


def test_oracle_with_fvu_above_one_raises_no_warning(world):
    oracle = world.oracle_sae()
    oracle.W_dec.mul_(-1)
    scores = ms.evaluate(oracle, world, geometry=False, discover=False)
    assert scores.standard["fvu"] > 1
    assert scores.warnings == []


def test_scores_warn_only_if_test_background_trained_the_sae(world, background):
    def get_warnings(rows):
        sae = ms.train(rows, "topk", **TRAINING)
        return ms.evaluate(sae, world, geometry=False, discover=False).warnings

    (warning,) = get_warnings(background)
    assert "partly in-sample" in warning
    training = world.background.splits["training"]
    assert get_warnings(training.take(torch.arange(len(training)))) == []


def test_evaluation_discovers_on_training_rows_only(world, background, monkeypatch):

    source, indices = world.background.source, []
    take, discover_groups = source.take, evaluation.discover_groups

    def record_indices(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(source, "take", lambda rows: indices.append(rows) or take(rows))
            return discover_groups(*arguments, **options)

    monkeypatch.setattr(evaluation, "discover_groups", record_indices)
    ms.evaluate(ms.build_random_sae(world, 32, 4), world.get_split("test"), geometry=False)
    training = world.background.splits["training"]
    expected = training.get_parent_indices(torch.arange(len(training)))
    assert torch.cat(indices).unique().equal(expected)


def test_discovery_numbers_rows_by_background_index(world, background, tmp_path):
    oracle = world.oracle_sae()
    (feature,) = ms.discover(oracle, world).features.values()
    indices = world.get_background_indices(0, 0, count := world.distinct(len(background)))
    x = torch.zeros_like(background).index_copy_(0, indices, world.rows(0, 0, count))
    codes = oracle.encode(x[feature.rows]).to_dense()[:, feature.latents]
    torch.testing.assert_close(codes, torch.from_numpy(feature.activations))

    save_discovery(tmp_path, oracle, world, None, seed=0, progress=False)
    assert describe_rows(world) in ms.write_report(tmp_path).read_text("utf-8")
