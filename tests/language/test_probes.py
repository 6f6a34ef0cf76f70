import numpy as np
import pytest
import torch

import manifold_sae as ms
from manifold_sae.language.concepts import load_concept
from manifold_sae.language.ordering import score_ordering


def build_circle_points(count):
    angles = 2 * np.pi * np.arange(count) / count
    return np.c_[np.cos(angles), np.sin(angles)]


def test_score_ordering_finds_circle_in_non_leading_plane():
    noise = np.random.default_rng(0).normal(size=(12, 2))
    result = score_ordering(
        np.c_[5 * noise[:, 0], build_circle_points(12) * [3, -1], noise[:, 1]], np.arange(12), 12
    )
    assert (result.axes, result.neighbours, result.p) == ((1, 2), 1, pytest.approx(1e-4))


def test_p_value_of_seven_point_cycle_equals_symmetry_bound():
    assert score_ordering(build_circle_points(7), np.arange(7), 7).p == pytest.approx(
        14 / 5040, abs=0.002
    )


@pytest.mark.parametrize("period", [9, None])
def test_p_values_are_calibrated_on_random_means(period):
    clouds = np.random.default_rng(1).normal(size=(60, 9, 4))
    values = np.array([score_ordering(cloud, np.arange(9), period).p for cloud in clouds])
    assert (values < 0.05).sum() <= 7
    assert 0.35 < values.mean() < 0.65


def test_monotonic_axis_has_perfect_agreement():
    result = score_ordering(
        np.c_[build_circle_points(20)[:, 0], -np.exp(np.arange(20) / 4)], np.arange(20), None
    )
    assert (result.axes, result.neighbours, result.agreement) == ((1,), 1, pytest.approx(1))


@pytest.fixture(scope="module")
def calendar():
    world = ms.load_world("calendar")
    sae = world.oracle_sae()
    return sae, world, ms.discover(sae, world, 20_000)


@pytest.mark.parametrize("concept", ["weekdays", "months", "years"])
@pytest.mark.slow
def test_probe_finds_calendar_concept_in_oracle_sae(calendar, concept):
    sae, world, discovery = calendar
    group = ms.probe(sae, world, concept, discovery)["group"]
    assert min(group["recall"], group["agreement"]) > 0.9
    assert group["share"] > 0.7  # the word means also contain sampling noise from other features
    assert group["p"] < 0.02
    assert concept == "years" or group["neighbours"] == 1


@pytest.mark.slow
def test_probe_finds_no_group_in_untrained_sae(calendar):
    _, world, _ = calendar
    untrained = ms.train(world, "batchtopk", samples=1, progress=False)
    result = ms.probe(untrained, world, "months", ms.discover(untrained, world, 2000))
    assert result["group"] is None
    assert "no group" in result["not_applicable"]["group"]
    assert result["activations"]["neighbours"] == 1


@pytest.mark.slow
def test_probe_rejects_source_without_tokens(calendar):
    sae, _, discovery = calendar
    with pytest.raises(ms.UserError, match="`collect` wrote"):
        ms.probe(sae, torch.randn(100, sae.d_in), "months", discovery)


def test_lobes_detects_only_aligned_cofiring_latents(build_identity_sae):
    generator = torch.Generator().manual_seed(0)
    lobe = torch.arange(64) // 8
    is_in_lobe = torch.randint(8, (4000, 1), generator=generator) == lobe
    x = (is_in_lobe & (torch.rand(4000, 64, generator=generator) < 0.5)).float()
    sae = build_identity_sae(64)
    sae.W_dec.normal_(generator=generator)
    assert abs(ms.lobes(sae, x)["rows"]["z"]) < 3.5
    sae.W_dec[:64] += torch.randn(8, 64, generator=generator)[lobe]
    assert ms.lobes(sae, x)["rows"]["z"] > 10


def test_load_concept_parses_word_list_and_toml(tmp_path):
    seasons = load_concept("spring, summer,autumn,winter,spring")
    assert (seasons.words[1], len(seasons.words), seasons.cyclic) == ("summer", 4, True)
    path = tmp_path / "count.toml"
    path.write_text('words = ["a", "b", "c", "d"]\nprompts = [{text = "After {} comes"}]')
    count = load_concept(str(path))
    assert [count.get_answer_index(word, count.prompts[0]) for word in (0, 3)] == [1, None]


@pytest.mark.parametrize(
    ("concept", "message"),
    [
        ("weekday", "did you mean 'weekdays'"),
        ("a,b,c", "at least 4"),
        ("a,b,b,c,d", "listed 2 times"),
        ({"words": list("abcd"), "prompts": [{"text": "{} is"}]}, "some text before"),
    ],
)
def test_load_concept_rejects_invalid_concept(concept, message):
    with pytest.raises(ms.UserError, match=message):
        load_concept(concept)
