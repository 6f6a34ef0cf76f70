"""Known features planted in stored rows."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.evaluation import examine
from manifold_sae.sources import ArraySource, Shards, write_shards
from manifold_sae.sources.moments import estimate_moments
from manifold_sae.worlds.loading import load_planting_spec

D = 64
CIRCLE = {"manifolds": [{"shape": "circle", "rate": 0.05, "magnitude": 1.0}]}


def sample_background(row_count=20_000, d=D):
    """Return anisotropic rows with an offset."""
    noise = torch.randn(row_count, d, generator=torch.Generator().manual_seed(0))
    return noise * torch.arange(1, d + 1) ** -0.5 + 3


@pytest.fixture(scope="module")
def background():
    return sample_background()


@pytest.fixture(scope="module")
def world(background):
    return ms.plant(background, "strong", seed=1)


def list_indices(world, split):
    view = world.get_split(split)
    return view.get_background_indices(0, 0, view.distinct(10**9))


def test_row_is_its_background_plus_the_truth(world, background):
    batch = world.generate_batch(5, 100, 3000)
    planted = batch.scalars.to_dense() @ world.directions
    planted += sum(firings.contribution for firings in batch.manifolds)
    assert_close(batch.x - planted, background[world.get_background_indices(5, 100, 3000)])
    assert planted.any(1).float().mean() > 0.1


def test_background_is_not_modified(world, background):
    world.rows(0, 0, 5000).zero_()
    assert torch.equal(background, sample_background())


def test_rows_do_not_depend_on_the_order_of_reads(world):
    expected = world.generate_batch(7, 0, 9000).x
    for start, count in [(0, 100), (100, 100), (200, 300), (500, 8000), (150, 10), (600, 0)]:
        assert_close(world.rows(7, start, count), expected[start : start + count])


def test_table_of_a_large_background_is_bounded_and_holds_no_test_row(background, monkeypatch):
    monkeypatch.setattr("manifold_sae.worlds.planted._MAX_TABLE_ROWS", 1000)
    world = ms.plant(background, CIRCLE)
    training, test = (world.get_split(s).generate_batch(0, 0, 3000) for s in ("training", "test"))
    assert_close(world.rows(0, 0, 3000), training.x)
    assert world._training_table.row_count == 1000
    magnitudes = [batch.manifolds[0].magnitudes for batch in (test, training)]
    assert len(magnitudes[0].unique()) == len(magnitudes[0])
    assert not torch.isin(*magnitudes).any()


def test_second_epoch_repeats_the_planted_rows(world):
    count = world.distinct(10**9)
    epochs = [
        world.rows(key, start, count)[world.get_background_indices(key, start, count).argsort()]
        for key, start in [(1, 0), (1, count), (2, 0)]
    ]
    assert_close(epochs[1:], [epochs[0]] * 2)


def test_splits_partition_the_background_independently_of_the_seed(world, background):
    parts = [list_indices(world, split) for split in ("training", "selection", "test")]
    assert torch.equal(torch.cat(parts).sort().values, torch.arange(len(background)))
    assert [len(part) / len(background) for part in parts] == pytest.approx(
        [0.7, 0.1, 0.2], abs=0.02
    )
    assert torch.equal(list_indices(ms.plant(background, "rare", seed=2), "test"), parts[2])


def test_splits_keep_documents_whole(tmp_path):
    documents = torch.arange(300).repeat_interleave(torch.arange(300) % 40 + 5)
    with write_shards(tmp_path, {}) as writer:
        writer.add(sample_background(len(documents)), {}, document=documents)
        writer.finish()
    world = ms.plant(Shards(tmp_path), CIRCLE)
    splits = ("training", "selection", "test")
    assert sum(len(documents[list_indices(world, split)].unique()) for split in splits) == 300


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["batchtopk", "adaptive"])
def test_no_held_out_row_reaches_training_or_discovery(background, monkeypatch, arch):
    world, read_indices, take = ms.plant(background, "strong"), [], ArraySource.take

    def record_take(source, indices):
        read_indices.append(indices)
        return take(source, indices)

    monkeypatch.setattr(ArraySource, "take", record_take)
    sae = ms.train(world, arch, 64, 4, samples=60 * 256, batch_size=256, progress=False)
    ms.discover(sae, world)
    assert torch.equal(torch.cat(read_indices).unique(), list_indices(world, "training").sort()[0])
    read_indices.clear()
    scores = examine(sae, world).scores(geometry=False)
    assert torch.isin(list_indices(world, "test"), torch.cat(read_indices)).all()
    assert scores.samples == len(list_indices(world, "test"))


def test_magnitudes_are_fractions_of_the_centered_rms_norm(world, background):
    norm = (background - background.mean(0)).square().sum(1).mean().sqrt()
    batch = world.generate_batch(0, 0, 14_000)
    magnitudes = torch.cat([firings.magnitudes for firings in batch.manifolds]) / norm
    assert magnitudes.mean() == pytest.approx(0.5, rel=0.02)
    assert magnitudes.std() == pytest.approx(0.05, rel=0.1)
    assert batch.scalars.values.mean() / norm == pytest.approx(0.4, rel=0.02)


def test_rates_span_the_preset_range_in_an_order_that_depends_on_the_seed(world, background):
    rates = [w.distribution.rates[48:] for w in (world, ms.plant(background, "strong", seed=2))]
    assert (rates[0].min(), rates[0].max()) == pytest.approx((0.005, 0.03))
    assert torch.equal(rates[0].sort().values, rates[1].sort().values)
    assert not torch.equal(*rates)


def test_rare_rings_have_the_offset_and_radius_of_real_weekdays(background):
    world = ms.plant(background, "rare")
    assert len(world.manifolds) == 12
    for manifold in world.manifolds:
        points = manifold.shape.embed(manifold.shape.grid(manifold.spec.points))
        points *= manifold.spec.magnitude
        assert points.mean(0).norm() == pytest.approx(0.85, rel=1e-4)
        assert (points - points.mean(0)).norm(dim=1) == pytest.approx(0.35, rel=1e-4)


def test_frames_are_orthonormal_and_follow_the_covariance(world, background):
    for manifold in world.manifolds:
        assert_close(manifold.frame @ manifold.frame.T, torch.eye(len(manifold.frame)))
    fractions = background.var(0) / background.var(0).sum()
    assert world.directions[:, :8].square().sum(1).mean() == pytest.approx(
        float(fractions[:8].sum()), abs=0.08
    )


def test_oracle_error_matches_generalized_least_squares(background):
    """With Gaussian noise, the estimate's covariance is (U·Σ⁻¹·Uᵀ)⁻¹."""
    world = ms.plant(background, {"manifolds": [{"shape": "circle", "rate": 0.2, "magnitude": 1}]})
    frame, variances = world.manifolds[0].frame, background.var(0)
    error = torch.linalg.inv(frame / variances @ frame.T).trace() / variances.sum()
    scores = ms.evaluate(world.oracle_sae(), world, geometry=False)
    assert 1 - scores.summary["isolation"] == pytest.approx(float(error), rel=0.15)
    assert scores.summary["detection"] > 0.99
    assert not scores.warnings


def test_latent_scores_do_not_apply_to_a_planted_world(world):
    standard = ms.evaluate(world.oracle_sae(), world, geometry=False).standard
    assert standard["mcc"] == pytest.approx(1)
    assert standard["f1"] is None
    assert "background" in standard["not_applicable"]["f1"]


def test_saved_world_references_its_background(background, tmp_path):
    np.save(path := tmp_path / "x.npy", background.numpy())
    world = ms.plant(path, "faint", seed=3)
    world.save(tmp_path / "world")
    assert sum(file.stat().st_size for file in (tmp_path / "world").iterdir()) < 50_000
    loaded = ms.load_world(tmp_path / "world")
    assert loaded.identity() == world.identity()
    assert torch.equal(loaded.sample(500).x, world.sample(500).x)

    moved = path.rename(tmp_path / "moved.npy")
    with pytest.raises(ms.UserError, match="no longer at"):
        ms.load_world(tmp_path / "world")
    assert torch.equal(ms.plant(moved, tmp_path / "world").sample(500).x, world.sample(500).x)
    with pytest.raises(ms.UserError, match="differs from the background"):
        ms.plant(background.flip(0), tmp_path / "world")


def test_identity_covers_background_spec_and_seed(world, background):
    others = [(background * 2, "strong", 1), (background, "faint", 1), (background, "strong", 2)]
    assert all(ms.plant(*arguments).identity() != world.identity() for arguments in others)
    assert ms.plant(background.numpy(), "Strong", 1).identity() == world.identity()


def test_toml_spec_extends_a_preset(background, tmp_path):
    (path := tmp_path / "mine.toml").write_text('extends = "faint"\nscalars.count = 0\n')
    world = ms.plant(background, path)
    assert (world.name, len(world.directions), len(world.manifolds)) == ("mine", 0, 12)


def test_synthetic_world_can_be_the_background():
    world = ms.plant("tiny", CIRCLE)
    assert world.sample(100).x.shape == (100, 48)
    assert [manifold.shape.kind for manifold in world.manifolds] == ["circle"]


def test_rank_deficient_background_confines_frames_to_its_range():
    basis = torch.linalg.qr(sample_background(D, 32)).Q.T
    world = ms.plant(sample_background(5000, 32) @ basis, CIRCLE)
    assert_close(world.dictionary @ basis.T @ basis, world.dictionary, atol=1e-4, rtol=0)
    assert ms.evaluate(world.oracle_sae(), world, geometry=False).summary["isolation"] > 0.85


def test_outlier_rows_do_not_change_the_magnitudes(world, background):
    spoiled = background.index_fill(0, torch.tensor([10, 5000, 12_000]), 1000)
    means = ms.plant(spoiled, "strong", seed=1).distribution.means
    assert_close(means, world.distribution.means, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("rows", "spec", "message"),
    [
        (sample_background(50), "strong", "has 50 rows"),
        (torch.ones(1000, D), "strong", "constant"),
        (sample_background(1000, 3).repeat(1, 10), "strong", "has rank 3"),
        (sample_background(1000, 4), "strong", "but d=4"),
        (sample_background(1000), "storng", "did you mean 'strong'"),
        (sample_background(1000), {"noise": 1}, "unknown key 'noise'"),
    ],
)
def test_invalid_input_names_the_cause(rows, spec, message):
    with pytest.raises(ms.UserError, match=message):
        ms.plant(rows, spec)


def test_moments_match_torch_under_a_large_offset(background):
    moments = estimate_moments(ArraySource.from_data(background.double().add(1000).float()))
    assert_close(moments.compute_power(1).float(), background.T.cov(), atol=1e-3, rtol=0)
    assert math.isclose(moments.mean.mean(), 1003, abs_tol=0.01)


def test_planting_presets_are_unchanged():
    digests = {
        name: load_planting_spec(name).to_world_spec(768).digest()
        for name in ("strong", "faint", "rare")
    }
    assert digests == {
        "strong": "c42e4da1d9627c73",
        "faint": "22ae349341d81a23",
        "rare": "8c299b2489933df0",
    }
