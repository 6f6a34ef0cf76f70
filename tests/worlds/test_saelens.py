"""Imported SAELens synthetic models match the distribution of SAELens's own sampler."""

import pytest
import scipy.stats
import torch
from sae_lens import synthetic as lens
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.worlds import get_preset
from manifold_sae.worlds.gates import build_distribution

pytestmark = pytest.mark.slow

N = 40_000


def make_config(count, roots, **changes):
    """Build the published SynthSAEBench config with `count` features."""
    config = {
        "num_features": count,
        "hidden_dim": 8,
        "firing_probability": lens.ZipfianFiringProbabilityConfig(0.5, 0.4, 5e-4),
        "hierarchy": lens.HierarchyConfig(
            total_root_nodes=roots,
            branching_factor=4,
            max_depth=3,
            mutually_exclusive_portion=1.0,
            compensate_probabilities=True,
            scale_children_by_parent=True,
        ),
        "correlation": lens.LowRankCorrelationConfig(rank=25, correlation_scale=0.1),
        "mean_firing_magnitudes": lens.LinearMagnitudeConfig(5.0, 4.0),
        "std_firing_magnitudes": lens.FoldedNormalMagnitudeConfig(0.5, 0.5),
        "bias": 0.5,
        "seed": 0,
    }
    return lens.SyntheticModelConfig(**config | changes)


def save_and_import(model, directory):
    model.save(directory)
    return ms.load_world(directory)


def assert_same_distribution(model, world):
    torch.manual_seed(0)
    expected, batch = model.activation_generator.sample(N), world.sample(N)
    actual = batch.scalars.to_dense()
    assert_close(batch.x, model.feature_dict(actual), atol=1e-4, rtol=1e-4)
    # The diagonal holds the firing counts. For equal rates, each count is Binomial(a + b, 0.5).
    a, b = ((values > 0).float().T @ (values > 0).float() for values in (actual, expected))
    assert scipy.stats.binom.cdf(torch.minimum(a, b).numpy(), (a + b).numpy(), 0.5).min() > 1e-6
    for actual_column, expected_column in zip(actual.T, expected.T, strict=True):
        if (expected_column > 0).sum() > 50:
            samples = (values[values > 0].numpy() for values in (actual_column, expected_column))
            assert scipy.stats.ks_2samp(*samples, method="asymp").pvalue > 1e-5


def test_imported_published_config_matches_saelens(tmp_path):
    model = lens.SyntheticModel(make_config(110, roots=2))
    assert_same_distribution(model, save_and_import(model, tmp_path))


def test_imported_hierarchy_with_featureless_nodes_matches_saelens(tmp_path):
    def make_node(index, *children, exclusive=False, scale=False):
        return lens.HierarchyNode(index, list(children), exclusive, scale)

    roots = [
        make_node(
            None,
            make_node(9, make_node(0), scale=True),
            make_node(1),
            make_node(None, make_node(2)),
            exclusive=True,
        ),
        make_node(
            8,
            make_node(
                None,
                make_node(3),
                make_node(4, make_node(12), make_node(13), exclusive=True),
                exclusive=True,
                scale=True,
            ),
            make_node(None, make_node(5), make_node(6), exclusive=True),
            make_node(
                7, make_node(None, make_node(None, make_node(10))), make_node(11), scale=True
            ),
        ),
    ]
    config = make_config(
        16,
        roots=1,
        hierarchy=None,
        firing_probability=lens.ZipfianFiringProbabilityConfig(0.5, 0.9, 0.5),
        correlation=lens.LowRankCorrelationConfig(rank=2, correlation_scale=0.6),
        mean_firing_magnitudes=1.0,
    )
    model = lens.SyntheticModel(
        config, hierarchy=lens.Hierarchy(roots, lens.hierarchy_modifier(roots))
    )
    assert_same_distribution(model, save_and_import(model, tmp_path))


def test_imported_model_without_hierarchy_or_correlation_matches_saelens(tmp_path):
    model = lens.SyntheticModel(
        make_config(20, roots=1, hierarchy=None, correlation=None, bias=False)
    )
    assert_same_distribution(model, save_and_import(model, tmp_path))


def test_imported_non_unit_covariance_matches_saelens(tmp_path):
    generator = torch.Generator().manual_seed(0)
    matrix = lens.LowRankCorrelationMatrix(
        torch.randn(9, 2, generator=generator), torch.full((9,), 0.3)
    )
    model = lens.SyntheticModel(make_config(9, roots=1), correlation_matrix=matrix)
    assert_same_distribution(model, save_and_import(model, tmp_path))


@pytest.mark.parametrize(
    "magnitudes",
    [
        2.0,
        lens.ConstantMagnitudeConfig(3.0),
        lens.LinearMagnitudeConfig(5.0, 4.0),
        lens.ExponentialMagnitudeConfig(5.0, 1.0),
        lens.FoldedNormalMagnitudeConfig(1.0, 1.0, min_value=0.5, max_value=2.0),
    ],
    ids=lambda config: type(config).__name__,
)
def test_legacy_magnitudes_are_regenerated_from_config(tmp_path, magnitudes):
    config = make_config(30, 1, mean_firing_magnitudes=magnitudes, std_firing_magnitudes=magnitudes)
    lens.SyntheticModel(config).save(tmp_path)
    path = tmp_path / "synthetic_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if "magnitudes" not in k}, path)
    expected = lens.SyntheticModel.load_from_disk(tmp_path).activation_generator
    actual = ms.load_world(tmp_path).distribution
    assert_close(actual.means, expected.mean_firing_magnitudes)
    assert_close(actual.stds, expected.std_firing_magnitudes)


@pytest.mark.parametrize("name", ["synthsaebench-16k", "manifold-12k"])
def test_preset_rates_and_hierarchy_match_saelens(tmp_path, name):
    count = get_preset(name).scalars.count
    expected = save_and_import(
        lens.SyntheticModel(make_config(count, roots=128)), tmp_path
    ).distribution
    actual = build_distribution(get_preset(name), seed=0)
    assert_close(actual.rates[:count], expected.rates, rtol=1e-4, atol=0)
    assert_close(actual.means[:count], expected.means)
    for field in ("parents", "scaled"):
        assert torch.equal(getattr(actual, field)[:count], getattr(expected, field))
    group_ids = (
        distribution.rivals[:count].unique(return_inverse=True)[1]
        for distribution in (actual, expected)
    )
    assert torch.equal(*group_ids)


def test_orthogonalization_matches_saelens():
    spec = {"d": 16, "scalars": {"count": 100}}
    start = ms.load_world(spec)
    actual = ms.load_world(spec | {"orthogonalisation": {"steps": 20, "rate": 0.01}})
    expected = lens.orthogonalize_embeddings(start.directions, num_steps=20, lr=0.01)
    assert_close(actual.directions, expected, atol=1e-3, rtol=0)
    assert actual.superposition < start.superposition


def test_imported_world_supports_save_train_and_evaluate(tmp_path):
    model = lens.SyntheticModel(make_config(24, 1, hidden_dim=32, hierarchy=None, correlation=None))
    world = save_and_import(model, tmp_path / "theirs")
    world.save(tmp_path / "ours")
    assert torch.equal(ms.load_world(tmp_path / "ours").sample(50).x, world.sample(50).x)
    sae = ms.train(tmp_path / "theirs", width=32, l0=2, samples=50_000, batch_size=256)
    assert ms.evaluate(sae, tmp_path / "theirs", 5000).standard["explained_variance"] > 0.9
