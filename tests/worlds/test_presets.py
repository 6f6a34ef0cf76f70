import hashlib
import json
from collections import Counter

import pytest
import torch

import manifold_sae as ms
from manifold_sae.worlds import PRESETS, get_preset

# Scores on a modified preset are not comparable with earlier ones.
DIGESTS = {
    "tiny": "37c10c3b931279d5",
    "quick": "a408ff5b794e386c",
    "small": "d6a227d5e4220561",
    "synthsaebench-16k": "c0b8c463bd218d14",
    "manifold-12k": "7564b739c47fefd5",
    "manifold-16k": "c57dc809cd5430b7",
    "zoo": "a09849fcec9607ca",
    "linear": "929f078bb5953339",
    "manifolds": "614148e57897ccac",
    "superposed": "094ab0fa089348af",
    "hierarchical": "183d0f559c72d2a5",
    "compositional": "5cc9a144e98733dc",
    "calendar": "85bb61ddefca4181",
    "linear:small": "5e6a5a873771138a",
    "linear:full": "068e2e93b04bc4e3",
    "manifolds:small": "deb67a7bb874abb4",
    "manifolds:full": "5dfd83d28dd98002",
    "superposed:small": "d21bca5f3734bb5d",
    "superposed:full": "58b26a26364cb8f2",
    "hierarchical:small": "1c7f851f3f77686d",
    "hierarchical:full": "282f9a31642da4e7",
    "compositional:small": "3228744c518e3286",
    "compositional:full": "1c4f5d999fde6a57",
    "calendar:small": "371b2738c53f08b5",
    "calendar:full": "d7e739b19c4c9a52",
    "anisotropic": "1a7d9a8ab5d48420",
    "anisotropic:small": "47387d428b44cb0b",
    "anisotropic:full": "c4e1dc26468d9389",
    "clustered": "a93c91ce0c5372be",
    "clustered:small": "72a70a33389493f8",
    "clustered:full": "e62a9e9995c5614d",
    "lopsided": "6c62436172f6fd07",
    "lopsided:small": "20e051cf8d0b821d",
    "lopsided:full": "fa5ef9abfde97136",
    "overlapping": "e5607c4e2f18cd3d",
    "overlapping:small": "7724917b6329c750",
    "overlapping:full": "82b4ed51753d47fc",
    "realistic": "106780196218a553",
    "realistic:small": "66778595d095e344",
    "realistic:full": "131d61b954431d84",
}


def compute_full_digest(name):
    """Hash a preset with its default values, which `Spec.digest` omits."""
    return hashlib.sha256(
        json.dumps(get_preset(name).to_dict(), sort_keys=True).encode()
    ).hexdigest()[:16]


def load_without_orthogonalization(name):
    """Load a preset at d=32, without the slow orthogonalization. Its firings are unchanged."""
    return ms.load_world(get_preset(name).replace(orthogonalisation=None, d=32))


def test_preset_digests_are_unchanged():
    assert set(PRESETS) <= DIGESTS.keys()
    assert {name: compute_full_digest(name) for name in DIGESTS} == DIGESTS


@pytest.mark.parametrize("name", DIGESTS)
def test_preset_round_trips_through_dict(name):
    spec = get_preset(name)
    assert ms.WorldSpec.parse(spec.to_dict()) == spec


def test_quick_preset_has_documented_parameters(quick, quick_batch):
    distribution = quick.distribution
    assert (quick.d, len(quick.directions), quick.spec.noise) == (128, 384, 0.05)
    assert quick.bias.norm() == pytest.approx(0.5)
    assert distribution.rates[[0, 383]].tolist() == pytest.approx([0.2, 0.003])
    assert distribution.means[[0, 383, 384]].tolist() == pytest.approx([5, 4, 6])
    assert distribution.stds[[0, 383, 384]].tolist() == pytest.approx([0.5, 0.5, 0.6])
    assert (
        (distribution.parents[:384] >= 0).sum() == (distribution.rivals >= 0).sum() == 6 * (3 + 9)
    )
    assert distribution.factors.shape == (396, 8)
    assert distribution.factors.std() == pytest.approx(0.15, rel=0.05)
    assert quick_batch.l0 == pytest.approx(7, abs=0.5)
    assert (quick.spec.defaults.width, quick.spec.defaults.l0) == (512, 8)


def test_quick_preset_has_twelve_documented_manifolds(quick, quick_batch):
    expected = [  # kind, span, offset, points, rate, parent
        ("circle", 2, 0, None, 0.12, None),
        ("circle", 4, 0, None, 0.08, None),
        ("circle", 7, 0.5, 7, 0.06, 0),
        ("circle", 9, 0.5, 12, 0.04, 0),
        ("circle", 2, 0, None, 0.03, None),
        ("sphere", 3, 0, None, 0.10, None),
        ("sphere", 4, 0.3, 64, 0.04, None),
        ("torus", 4, 0, None, 0.07, None),
        ("interval", 3, 0.5, None, 0.06, None),
        ("disk", 3, 0.5, None, 0.05, None),
        ("simplex", 4, 0.5, None, 0.04, 1),
        ("hyperbolic_disk", 3, 0, None, 0.03, None),
    ]
    specs = [manifold.spec for manifold in quick.manifolds]
    actual = [
        (m.shape.kind, m.shape.span, m.shape.offset, m.points, m.rate, m.parent) for m in specs
    ]
    assert actual == expected
    for spec, firings in zip(specs, quick_batch.manifolds, strict=True):
        # Under a parent, correlation with it moves the rate a little.
        tolerance = 0.1 if spec.parent is None else 0.25
        assert firings.active.float().mean() == pytest.approx(spec.rate, rel=tolerance)
        assert firings.magnitudes.mean() == pytest.approx(6, rel=0.02)


def test_synthsaebench_preset_has_published_parameters():
    spec, world = (
        get_preset("synthsaebench-16k"),
        load_without_orthogonalization("synthsaebench-16k"),
    )
    assert (spec.d, len(world.directions), world.manifolds) == (768, 16_384, [])
    assert (spec.orthogonalisation.steps, spec.orthogonalisation.rate) == (100, 3e-4)
    assert [len(level) for level in world.distribution.levels[1:]] == [512, 2048, 8192]
    assert world.distribution.stds.mean() == pytest.approx(0.5833, rel=0.02)  # E|N(0.5, 0.5²)|
    assert world.sample(4096).l0 == pytest.approx(34.5, abs=0.5)


def test_manifold_12k_preset_has_documented_manifolds():
    world = load_without_orthogonalization("manifold-12k")
    kinds = Counter((m.shape.kind, m.spec.points, m.spec.tangent_noise) for m in world.manifolds)
    assert kinds == {("circle", 32, 0.05): 6, ("sphere", 64, 0.05): 2, ("torus", 64, 0.05): 2}
    rates, means = world.distribution.rates[12_000:], world.distribution.means[12_000:]
    assert rates[[0, -1]].tolist() == pytest.approx([0.2, 0.02])
    assert 15 <= means.min() < means.max() <= 25
    assert (world.distribution.stds[12_000:] == 1).all()


def test_manifold_16k_preset_replicates_quick_manifolds():
    world = load_without_orthogonalization("manifold-16k")
    assert world.spec.scalars == get_preset("synthsaebench-16k").scalars
    assert [m.shape for m in world.manifolds] == [
        m.shape for m in get_preset("quick").manifolds
    ] * 8
    distribution = {
        name: tensor[16_384:] for name, tensor in world.distribution.get_tensors().items()
    }
    assert distribution["parents"].unique().tolist() == list(range(-1, 16))
    marginal_rates = distribution["rates"] * torch.where(
        distribution["parents"] < 0, 1, world.distribution.rates[distribution["parents"]]
    )
    assert marginal_rates.min() == pytest.approx(0.002)
    assert marginal_rates.max() <= 0.1 + 1e-6
    assert (marginal_rates.diff() > 0).sum() > 30  # assigned in random order
    assert 5 <= distribution["means"].min() < distribution["means"].max() <= 10
    torch.testing.assert_close(distribution["stds"], distribution["means"] / 10)


def test_zoo_preset_has_four_active_standardized_manifolds_per_row():
    world = ms.load_world("zoo")
    batch = world.sample(16_000)
    kinds = Counter(manifold.shape.kind for manifold in world.manifolds)
    assert (world.d, kinds["interval"], kinds["circle"], kinds["helix"]) == (128, 64, 10, 9)
    assert (sum(firings.active.int() for firings in batch.manifolds) == 4).all()
    for kind in kinds:
        t = torch.cat([f.in_frame for f in batch.manifolds if f.manifold.shape.kind == kind])
        assert t.mean(0).norm() < 0.05
        assert t.square().sum(1).mean() == pytest.approx(1, abs=0.04)


def test_variations_modify_documented_fields():
    assert get_preset("linear").manifolds == ()
    assert get_preset("linear:small").d == 256
    for name in ("manifolds", "superposed"):
        assert (ms.load_world(name).distribution.parents < 0).all()
    assert ms.load_world("superposed").superposition == pytest.approx(0.3, rel=0.03)
    assert (ms.load_world("hierarchical").distribution.parents[384:] >= 0).all()
    assert [m.coupling for m in get_preset("compositional").manifolds] == [0, 0, 0, 0.8]
    parents = ms.load_world("calendar").distribution.parents
    assert parents[384:].tolist() == [6, 6, 7]
    assert parents[[6, 7]].tolist() == [0, 0]


def test_preset_names_are_case_insensitive_and_typos_get_suggestions():
    assert get_preset("Linear:FULL") == get_preset("linear:full")
    with pytest.raises(ms.UserError, match="did you mean 'quick'"):
        ms.load_world("quik")
    with pytest.raises(ms.UserError, match="unknown scale 'huge'"):
        ms.load_world("linear:huge")
