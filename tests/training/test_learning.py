import numpy as np
import pytest
import torch
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.saes import Edit, SAESpec
from manifold_sae.training import Trainer, TrainSpec

SCALARS = {"d": 32, "noise": 0.02, "scalars": {"count": 24, "rates": {"max": 0.2, "min": 0.05}}}


def build_trainer(world, arch="batchtopk", **settings):
    spec = SAESpec(arch=arch, d_in=world.d, width=32, l0=4)
    return Trainer(spec, TrainSpec(batch_size=256, **settings), world, torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_training_recovers_true_features(short_run, precision):
    world = ms.load_world(SCALARS)
    sae = ms.train(
        world,
        "batchtopk",
        **short_run | {"width": 24, "l0": 2, "samples": 150_000},
        precision=precision,
    )
    scores = ms.evaluate(sae, world, 5000, discover=False).standard
    assert scores["mcc"] > 0.95
    assert scores["feature_f1"] > 0.9
    assert scores["l0"] == pytest.approx(2, rel=0.05)
    assert_close(sae.W_dec.norm(dim=1), torch.ones(24))


@pytest.mark.slow
@pytest.mark.pitfall("bfloat16 threshold")
def test_threshold_update_in_bfloat16_matches_float32(tiny_world):
    updates = []
    for precision in ("float32", "bfloat16"):
        trainer = build_trainer(
            tiny_world, "jumprelu", samples=30 * 256, lr=1e-4, precision=precision
        )
        start = trainer.sae.threshold.detach().clone()
        while not trainer.is_done:
            trainer.advance()
        updates.append(trainer.sae.threshold.detach() - start)
    assert (updates[1] - updates[0]).norm() < 0.1 * updates[0].norm()


@pytest.mark.slow
def test_seed_determines_weights(tiny_world, short_run, assert_same_weights):
    first, repeated, other = (
        ms.train(tiny_world, "batchtopk", seed=seed, **short_run) for seed in (0, 0, 1)
    )
    assert_same_weights(first, repeated)
    assert not torch.equal(first.W_dec, other.W_dec)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["topk", "batchtopk", "grouped"])
def test_training_is_invariant_to_input_scale_and_offset(tiny_world, short_run, tmp_path, arch):
    x = tiny_world.sample(8000).x
    baseline = ms.evaluate(ms.train(x, arch, **short_run), x).standard
    for scale, offset in ((50, 1000), (1e-6, 0), (1e6, -1e7)):
        raw = x * scale + offset
        sae = ms.train(raw, arch, **short_run)
        scores = ms.evaluate(sae, raw).standard
        assert scores["fvu"] == pytest.approx(baseline["fvu"], abs=0.02)
        assert scores["l0"] == pytest.approx(baseline["l0"], rel=0.02)
        assert sae.input_scale == pytest.approx(float(raw.var(0).mean().sqrt()), rel=0.02)
        sae.save(tmp_path / str(scale))
        assert torch.equal(ms.load_sae(tmp_path / str(scale))(raw[:99]), sae(raw[:99]))


@pytest.mark.slow
def test_training_on_file_matches_training_on_array(
    tiny_world, short_run, assert_same_weights, tmp_path
):
    x = tiny_world.sample(1000).x.half()
    np.save(tmp_path / "x.npy", x.numpy().reshape(10, 100, -1))
    saes = (ms.train(source, "batchtopk", **short_run) for source in (tmp_path / "x.npy", x))
    assert_same_weights(*saes)


@pytest.mark.slow
@pytest.mark.parametrize("revise", [True, False])
def test_dead_latents_are_resampled_only_with_revise(tiny_world, revise):
    trainer = build_trainer(tiny_world, samples=100 * 256, revise=revise)
    trainer.sae.b_enc.detach()[:10] = -1e3
    while not trainer.is_done:
        record = trainer.advance()
    firings = trainer.export().encode(tiny_world.sample(4000).x).count_firings()
    assert (firings[:10] > 0).tolist() == [revise] * 10
    assert (record["dead_fraction"] >= 10 / 32) != revise


def test_edit_resets_optimizer_state_of_edited_rows_only(tiny_world):
    trainer = build_trainer(tiny_world)
    trainer.advance()
    rows, states = torch.eye(2, tiny_world.d), trainer.optimizer.states
    trainer.optimizer.apply_edit(
        Edit(torch.tensor([3, 5]), {"W_dec": rows, "groups": torch.tensor(3)})
    )
    assert torch.equal(trainer.sae.W_dec[[3, 5]], rows)
    assert trainer.sae.groups[3:7].tolist() == [3, 4, 3, 6]
    assert (~states["W_dec"].statistics.any(1)).nonzero()[:, 0].tolist() == [3, 5]
    assert states["encoder"].statistics.any(1).all()


def test_reduced_dense_gradients_match_deferred_sparse_gradients(tiny_world):
    lazy, reduced = build_trainer(tiny_world, samples=2560), build_trainer(tiny_world, samples=2560)
    reduced.reduce = torch.clone
    for _ in range(3):
        lazy.advance()
        reduced.advance()
    assert_close(lazy.state_dict(), reduced.state_dict(), atol=1e-4, rtol=1e-3)


def test_learning_rate_has_warmup_constant_and_decay_phases():
    spec = TrainSpec(samples=1000, batch_size=10, lr=1, warmup=0.1, decay=0.2)
    rates = [spec.get_learning_rate(step) for step in (0, 9, 50, 80, 90, 99)]
    assert rates == pytest.approx([0.1, 1, 1, 1, 0.5, 0.05])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("tiny", {"arch": "batchtop"}, "did you mean 'batchtopk'"),
        ("tiny", {"sampels": 5}, "did you mean 'samples'"),
        ("tiny", {"samples": 0}, "samples: .*greater than 0"),
        ("tiny", {"width": 4, "l0": 8}, "cannot exceed the width"),
        ("tiny", {"arch": "topk", "l0": 2.5}, "whole number"),
        ("tiny", {"arch": "dictionary"}, "not trained"),
        ("tiny", {"width": 10**12}, "GB of memory"),
        (torch.ones(9, 4), {}, "every row of the data is the same"),
        (torch.full((9, 4), torch.nan), {}, "NaN"),
    ],
)
def test_invalid_argument_raises_and_leaves_output_directory_usable(
    tmp_path, source, settings, message
):
    with pytest.raises(ms.UserError, match=message):
        ms.train(source, out=tmp_path, progress=False, **settings)
    assert ms.train("tiny", "TopK", out=tmp_path, samples=1, progress=False).arch == "topk"
