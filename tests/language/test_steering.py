from dataclasses import replace

import numpy as np
import pytest

import manifold_sae as ms
from manifold_sae.language.concepts import CONCEPTS, Prompt
from manifold_sae.language.latent_sets import LatentSet
from manifold_sae.language.prompting import encode_template
from manifold_sae.language.splines import SteeringSpline

WEEKDAYS = CONCEPTS["weekdays"].replace(prompts=[Prompt(text="Today is {}. Tomorrow is")])


def embed_on_ellipse(coordinates):
    angles = 2 * np.pi * np.asarray(coordinates) / 12
    return np.stack([2 * np.cos(angles), np.sin(angles), 0 * angles + 3], -1)


def test_spline_interpolates_midpoints_and_held_out_words():
    spline = SteeringSpline(embed_on_ellipse(range(12)), cyclic=True)
    assert spline.interpolate_point(11.5) == pytest.approx(embed_on_ellipse(11.5), abs=1e-3)
    spline.means[0] = 100
    assert spline.hold_out_word(0).means[0] == pytest.approx(embed_on_ellipse(0), abs=0.02)


def test_spline_deltas_respect_component_and_rank(build_identity_sae):
    component = LatentSet.parse(build_identity_sae(3), [0, 1, 3, 4])  # the first two dimensions
    spline = SteeringSpline(embed_on_ellipse(range(12)) * [1, 1, 0], True, component)
    x = embed_on_ellipse(0)
    expected = pytest.approx(embed_on_ellipse(3), abs=1e-6)  # the SAE computes in float32
    assert x + spline.compute_deltas(x, spline.means[[3]])[0] == expected
    assert replace(spline, rank=1).compute_deltas(x, spline.means[[3]])[0] == pytest.approx(
        [-2, 0, 0], abs=1e-6
    )


def test_encode_template_locates_last_token_of_word(toy_model):
    encoded = encode_template(toy_model, "It is {}, then", ["red", "aquamarine"], bos=True)
    prefixes = [
        toy_model.tokenizer.decode(t[: p + 1])
        for t, p in zip(encoded.tokens, encoded.positions, strict=True)
    ]
    assert prefixes == ["<|endoftext|>It is red", "<|endoftext|>It is aquamarine"]


@pytest.mark.extended
def test_steering_with_all_latents_matches_span_method(gpt2, build_identity_sae):
    sae = build_identity_sae(768)
    sae.groups[:] = 0
    result = ms.steer(sae, WEEKDAYS, gpt2, progress=False)
    methods = result["methods"]
    assert (result["pairs"], result["group"]["name"]) == (42, "group 0")
    assert methods["group"] == methods["span"]
    assert methods["patch"]["success"] == 1
    assert methods["group"]["success"] > 0.9
    assert max(methods["random"]["success"], result["ranks"]["1"]) < 0.3
    assert np.sum(result["answers"]) == 42


def test_steer_rejects_invalid_arguments(toy_model, build_identity_sae):
    sae = build_identity_sae(16)
    with pytest.raises(ms.UserError, match="no prompts"):
        ms.steer(sae, "a,b,c,d", toy_model)
    with pytest.raises(ms.UserError, match="does not record its layer"):
        ms.steer(sae)
    with pytest.raises(ms.UserError, match="takes 8 dimensions"):
        ms.steer(build_identity_sae(8), WEEKDAYS, toy_model)
    with pytest.raises(ms.UserError, match="same token"):
        ms.steer(sae, WEEKDAYS.replace(words=["a", "b", "big cat", "big dog"]), toy_model)
    sae.metadata["hook_name"] = "blocks.1.hook_resid_post"
    with pytest.raises(ms.UserError, match="trained on layer 2, not 1"):
        ms.steer(sae, WEEKDAYS, toy_model)
