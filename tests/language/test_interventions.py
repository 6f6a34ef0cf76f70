"""`splice` and `attribute`, on tiny random models, against plain PyTorch hooks."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import manifold_sae as ms
from manifold_sae.discovery import Family, Feature
from manifold_sae.language.model import LanguageModel
from manifold_sae.saes import SAESpec

D, WIDTH = 16, 32
TEXTS = ["It rained today", "Snow</s>fell"]
OTHER_TEXTS = ["It poured again", "Hail</s>came"]
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 1}


@pytest.fixture(scope="module")
def directory(save_tiny_model):
    return save_tiny_model("llama")


@pytest.fixture(scope="module")
def model(directory):
    return AutoModelForCausalLM.from_pretrained(directory)


@pytest.fixture(scope="module")
def tokenizer(directory):
    return AutoTokenizer.from_pretrained(directory, padding_side="left", pad_token="</s>")


@pytest.fixture(scope="module")
def batch(tokenizer):
    return tokenizer(TEXTS, return_tensors="pt", padding=True, return_token_type_ids=False)


def build_sae(site="blocks.1.hook_resid_pre", arch="topk", **options):
    sae = SAESpec(arch=arch, d_in=D, width=WIDTH, l0=8, options=options).build()
    directions = normalize(torch.randn(WIDTH, D, generator=torch.Generator().manual_seed(0)))
    sae.load_state_dict(sae.state_dict() | {"W_dec": directions, "encoder": directions / 2})
    sae.metadata = {"source": {"site": site}}
    return sae.requires_grad_(False)


@pytest.fixture(scope="module")
def sae():
    return build_sae()


@pytest.fixture(scope="module")
def feature(sae):
    """A feature without a shape, whose coordinates are its output along two axes."""
    latents = np.array([2, 5, 9])
    axes = np.linalg.svd(sae.W_dec[latents].numpy())[2][:2]
    arrays = {"cloud": (0, 2), "activations": (0, 3), "center": 2}
    fields = {name: np.zeros(shape, np.float32) for name, shape in arrays.items()}
    fields |= {"label": 2, "rate": 0.1, "threshold": 0.5, "seed": 0}
    return Feature(latents=latents, axes=axes, sae=sae, **fields)


@pytest.fixture(scope="module")
def family(feature):
    """The same latents, gated by one of them, with coordinates about another origin."""
    inherited = {field.name: getattr(feature, field.name) for field in dataclasses.fields(feature)}
    inherited |= {"center": np.float32([0.5, 2]), "threshold": 0.1}
    unused = dict.fromkeys(("tokens", "examples", "means", "coverage", "reliability", "flatness"))
    return Family(gate=np.array([5]), **inherited, **unused)


def run_with_reference_hook(model, batch, edit):
    with model.model.layers[1].register_forward_pre_hook(lambda _, args: (edit(args[0]),)):
        return model(**batch).logits


def compute_expected_mask(batch):
    return (batch.attention_mask.cumsum(1) > 1) & (batch.input_ids != 1)


def compute_metric(output):
    return output.logits[:, -1].log_softmax(-1)[:, 40]


def count_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("site", ["1.hook_resid_pre", "2.hook_resid_post", "1.hook_mlp_out"])
def test_error_term_preserves_logits_and_input_gradients(model, batch, site, dtype):
    model = copy.deepcopy(model).to(dtype)
    embeddings = model.get_input_embeddings()(batch.input_ids).detach().requires_grad_()

    def compute_outputs():
        logits = model(inputs_embeds=embeddings, attention_mask=batch.attention_mask).logits
        return logits, *torch.autograd.grad(logits[:, -1].square().sum(), embeddings)

    expected = compute_outputs()
    with ms.splice(model, build_sae(f"blocks.{site}")) as spliced:
        assert_close(compute_outputs(), expected, rtol=0, atol=0)
    assert spliced.codes.l0 > 4


@pytest.mark.parametrize("all_positions", [False, True])
def test_reconstruction_replaces_only_ordinary_tokens(model, batch, sae, all_positions):
    mask = batch.attention_mask.bool() if all_positions else compute_expected_mask(batch)
    with ms.splice(model, sae, error=False, all_positions=all_positions) as spliced:
        logits = model(**batch).logits
    expected = run_with_reference_hook(model, batch, lambda x: sae(x).where(mask[..., None], x))
    assert_close(logits, expected)
    assert torch.equal(spliced.mask, mask)
    expected_codes = sae.encode(spliced.activations).to_dense() * mask[..., None]
    assert_close(spliced.codes.to_dense(), expected_codes)


@pytest.mark.parametrize("options", [{}, {"arch": "imported", "normalise": "layer_norm"}], ids=str)
def test_gradients_cover_inactive_latents_of_frozen_model(model, batch, options):
    model, sae = copy.deepcopy(model).requires_grad_(False), build_sae(**options)
    with ms.splice(model, sae) as spliced:
        compute_metric(model(**batch)).sum().backward()
    gradients = spliced.gradients
    offsets = torch.zeros_like(gradients, requires_grad=True)
    with spliced.set_latents(range(WIDTH), lambda codes: codes + offsets[spliced_mask]):
        spliced_mask = compute_expected_mask(batch)
        compute_metric(model(**batch)).sum().backward()
    assert_close(gradients, offsets.grad)
    assert gradients[spliced_mask].all()


def test_interventions_match_reference_hook(model, batch, sae):
    mask, per_sequence = compute_expected_mask(batch), torch.tensor([3.0, -2.0]).view(2, 1, 1)

    def edit_reference(x):
        codes = sae.encode(x).to_dense()
        edited = codes.clone()
        edited[..., :8] = 0
        edited[:, -1:, 3:4] = per_sequence
        edited[:, -2:, [20, 3]] *= 2
        return x + (edited - codes) @ sae.W_dec * mask[..., None]

    with ms.splice(model, sae) as spliced:
        spliced.ablate(torch.arange(WIDTH) < 8).set_latents(3, per_sequence, positions=-1)
        spliced.set_latents([20, 3], lambda codes: 2 * codes, positions=slice(-2, None))
        logits, codes = model(**batch).logits, spliced.codes.to_dense()
        cleared = spliced.clear() and model(**batch).logits
    assert_close(logits, run_with_reference_hook(model, batch, edit_reference))
    assert codes[:, -1, 3].tolist() == [6, -4]
    assert torch.equal(cleared, model(**batch).logits)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (2, [[2], [2]]),
        ([1, -1], [[1, 5], [1, 3]]),
        (slice(-3, -1), [[3, 4], [1, 2]]),
        (slice(1, None, 2), [[1, 3, 5], [1, 3]]),
    ],
)
def test_positions_ignore_padding(model, tokenizer, sae, side, positions, expected):
    batch = tokenizer(["abcdef", "abcd"], return_tensors="pt", padding=True, padding_side=side)
    with ms.splice(model, sae).set_latents(0, -1, positions) as spliced:
        model(batch.input_ids, batch.attention_mask)
    is_edited, indices = spliced.codes.to_dense()[..., 0] == -1, batch.attention_mask.cumsum(1) - 1
    assert [row[mask].tolist() for row, mask in zip(indices, is_edited, strict=True)] == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 14}],
    ids=str,
)
@pytest.mark.parametrize("site", ["blocks.1.hook_resid_pre", "blocks.1.hook_attn_out"])
@pytest.mark.filterwarnings("error")
def test_generate_matches_one_pass_over_its_output(model, batch, site, options):
    sae, outputs = build_sae(site), {"return_dict_in_generate": True, "output_logits": True}
    with ms.splice(model, sae, error=False) as spliced:
        spliced.set_latents(0, 9, positions=-1).set_latents(1, 7, positions=slice(-2, None))
        generated = model.generate(**batch, **GREEDY, **outputs, **options)
        codes, mask = spliced.codes.to_dense(), spliced.mask
        attention_mask = torch.nn.functional.pad(batch.attention_mask, (0, 3), value=1)
        columns = torch.arange(attention_mask.shape[1]) - batch.input_ids.shape[1]
        spliced.clear().set_latents(0, 9, columns == -1).set_latents(1, 7, columns >= -2)
        logits = model(generated.sequences[:, :-1], attention_mask).logits
    assert_close(torch.stack(generated.logits, 1), logits[:, -4:], atol=1e-3, rtol=1e-3)
    assert_close(codes, spliced.codes.to_dense(), atol=1e-3, rtol=1e-3)
    assert torch.equal(mask, spliced.mask)


@pytest.mark.parametrize(
    ("model_type", "site"),
    [("gemma2", "hook_mlp_out"), ("gpt_neox", "hook_attn_out"), ("gpt2", "hook_resid_mid")],
)
def test_bfloat16_generation_of_other_architectures(save_tiny_model, batch, model_type, site):
    directory, sae = save_tiny_model(model_type), build_sae(f"blocks.1.{site}")
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16)
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    with ms.splice(model, sae) as spliced:
        logits = model.generate(**batch, **options).logits
    assert_close(logits, model.generate(**batch, **options).logits, rtol=0, atol=0)
    expected = LanguageModel(directory, site=f"blocks.1.{site}", device="cpu")
    x = expected.compute_activations([batch.input_ids[0].tolist()])[0].x
    assert (spliced.activations[0, : len(x)] - x).norm() < 0.1 * x.norm()


def test_position_mask_applies_to_each_beam(model, batch, sae):
    positions = torch.zeros_like(batch.input_ids, dtype=torch.bool)
    positions[1, -1] = True
    with ms.splice(model, sae).set_latents(0, -1, positions) as spliced:
        model.generate(**batch, **GREEDY, num_beams=2)
    assert (spliced.codes.to_dense()[..., 0] == -1).nonzero().tolist() == [[2, 14], [3, 14]]


@pytest.mark.parametrize("site", ["blocks.0.hook_attn_out", "blocks.2.hook_resid_pre"])
def test_attention_sinks_are_those_of_collect(directory, tokenizer, site):
    """The sink arises in the MLP of block 0, which runs after the first site."""
    language_model = LanguageModel(directory, site=site, device="cpu")
    network, tokens = language_model.network, tokenizer.encode("ab~cd~")
    network.get_input_embeddings().weight[tokens[2]] = 15 * torch.eye(D)[0]
    network.model.layers[0].mlp.register_forward_hook(
        lambda _, args, output: output + 1e4 * (normalize(args[0], dim=-1)[..., :1] > 0.9)
    )
    expected = language_model.compute_activations([tokens])[0].is_ordinary
    with ms.splice(network, build_sae(site)) as spliced:
        cache = network(torch.tensor([tokens[:4]])).past_key_values
        output = network(torch.tensor([tokens[4:]]), past_key_values=cache)
    assert spliced.mask[0].tolist() == expected.tolist() == [0, 1, 0, 1, 1, 0]
    assert output.past_key_values.get_seq_length() == len(tokens)


@pytest.mark.parametrize("name", ["feature", "family"])
def test_set_coordinate_moves_active_group_along_its_axes_only(model, batch, sae, name, request):
    group, point = request.getfixturevalue(name), torch.tensor([1.5, -0.5])
    with torch.no_grad(), ms.splice(model, sae).set_coordinate(group, point) as spliced:
        model(**batch)
    x = spliced.activations
    is_moved = group.active(x) & spliced.mask
    assert 0 < is_moved.sum() < spliced.mask.sum()
    expected = (point - group.project(x)) @ torch.from_numpy(group.axes) * is_moved[..., None]
    assert_close(spliced.output - x, expected, atol=1e-4, rtol=0)


def test_family_is_ablated_and_attributed_only_where_active(model, batch, sae, family):
    with torch.no_grad(), ms.splice(model, sae).ablate(family) as spliced:
        model(**batch)
    is_active = family.active(spliced.activations)
    codes = sae.encode(spliced.activations).to_dense()[..., family.latents]
    expected = codes * (spliced.mask & ~is_active)[..., None]
    assert expected.any()
    assert_close(spliced.codes.to_dense()[..., family.latents], expected)
    result = ms.attribute(model, sae, batch, compute_metric)
    assert_close(result.sum_effects(family), result.sum_effects(family.latents) * is_active)


def test_set_coordinate_sets_codes_of_own_group(model, batch):
    sae = build_sae(arch="grouped", sizes=(2,))
    with ms.splice(model, sae).set_coordinate(3, [1.0, -2.0], positions=-1) as spliced:
        model(**batch)
    assert spliced.codes.to_dense()[:, -1, 6:8].tolist() == [[1, -2]] * 2


def test_nested_splices_in_one_block_do_not_depend_on_their_order(model, batch):
    sites = [f"blocks.1.hook_{name}" for name in ("resid_pre", "resid_mid", "mlp_out")]
    first, second, third = (ms.splice(model, build_sae(site), error=False) for site in sites)
    with first, second, third:
        expected = model(**batch).logits
    with third, second, first:
        assert torch.equal(model(**batch).logits, expected)


def test_hooks_are_removed_after_an_error(model, batch, sae):
    expected, hook_count = model(**batch).logits, count_hooks(model)
    spliced = ms.splice(model, sae, error=False).set_latents([0, 1], [1.0, 2.0, 3.0])
    with pytest.raises(ms.UserError, match="does not broadcast"), spliced:
        model.generate(**batch, **GREEDY)
    assert (count_hooks(model), "generate" in vars(model)) == (hook_count, False)
    assert torch.equal(model(**batch).logits, expected)


def test_splice_rejects_invalid_arguments(model, batch, sae, feature):
    spliced, unplaced = ms.splice(model, sae), build_sae(site=None)
    other = dataclasses.replace(feature, sae=copy.deepcopy(sae))
    other.sae.W_dec.neg_()
    for message, call in {
        "Hugging Face model": lambda: ms.splice("gpt2", sae),
        "does not record its site": lambda: ms.splice(model, unplaced),
        "trained on layer 1, not layer 2": lambda: ms.splice(model, sae, layer=2),
        "latent 32 is out of range": lambda: spliced.ablate(WIDTH),
        "latents must be an index": lambda: spliced.ablate(0.5),
        "distinct": lambda: spliced.set_latents([1, 1], 0),
        "positions must be": lambda: spliced.ablate(0, "last"),
        "label in sae.groups": lambda: spliced.set_coordinate(99, 0),
        "must have 2 coordinates": lambda: spliced.set_coordinate(feature, [1, 2, 3]),
        "another SAE": lambda: spliced.ablate(other),
        "has not run": lambda: spliced.codes,
    }.items():
        with pytest.raises(ms.UserError, match=message):
            call()
    with ms.splice(model, unplaced, layer=2) as finished:
        model(**batch)
    with pytest.raises(ms.UserError, match="backward"):
        _ = finished.gradients


def test_splice_warns_of_ineffective_interventions_and_foreign_inputs(model, batch):
    sae = build_sae()
    with pytest.warns(UserWarning, match="selected no token"), ms.splice(model, sae).ablate(0, 99):
        model(**batch)
    with pytest.warns(UserWarning, match="skips a first"), ms.splice(model, sae).ablate(0, [0, 1]):
        model(**batch)
    for message, origin in {"context=4": {"context": 4}, "no BOS": {"bos": True}}.items():
        sae.metadata["source"] = {"layer": 1} | origin
        with pytest.warns(UserWarning, match=message), ms.splice(model, sae):
            model(**batch)


# Attribution


@torch.no_grad()
def measure_effect(spliced, model, batch):
    with spliced:
        edited = compute_metric(model(**batch))
    return compute_metric(model(**batch)) - edited


def test_gradient_attribution_is_derivative_of_real_ablation(model, tokenizer, batch, sae):
    with torch.inference_mode():
        result = ms.attribute(model, sae, TEXTS, compute_metric)
    assert all(parameter.grad is None for parameter in model.parameters())
    table = result.rank_latents(5)
    assert table.effect.abs().tolist() == result.effects.values.abs().topk(5).values.tolist()
    for row in table.itertuples():
        assert row.token == tokenizer.decode(tokenizer.encode(TEXTS[row.sequence])[row.position])
        effects = [
            measure_effect(
                ms.splice(model, sae).set_latents(
                    row.latent, factor * row.activation, row.position
                ),
                model,
                batch,
            )[row.sequence]
            for factor in (0.99, 1.01)
        ]
        assert row.effect == pytest.approx(float(effects[0] - effects[1]) / 0.02, rel=0.01)


def test_integrated_effects_sum_to_real_ablation(model, batch, sae, feature):
    result = ms.attribute(model, sae, batch, compute_metric, method="integrated", latents=feature)
    expected = measure_effect(ms.splice(model, sae).ablate(feature), model, batch)
    assert_close(result.sum_effects(feature).sum(1), expected, atol=1e-3, rtol=0)
    assert expected.abs().min() > 0.01
    assert not result.error.any()


def test_integrated_effects_and_error_sum_to_difference_from_baseline(model, sae):
    result, other = (
        ms.attribute(model, sae, texts, compute_metric, baseline=baseline, method=method, steps=32)
        for texts, baseline, method in [
            (TEXTS[0], OTHER_TEXTS[0], "integrated"),
            (OTHER_TEXTS[0], None, "gradient"),
        ]
    )
    expected = float(result.metric - other.metric)
    assert abs(expected) > 0.1
    assert float(result.effects.values.sum() + result.error.sum()) == pytest.approx(expected, 0.01)


def test_group_ranking_sums_latent_effects(model, feature, sae):
    result = ms.attribute(model, sae, TEXTS[0], compute_metric)
    top = result.rank_groups([feature]).iloc[0]
    sums = result.effects.to_dense()[0][:, feature.latents].sum(1)
    assert (top.group, top.position) == (feature, sums.abs().argmax())
    assert top.effect == pytest.approx(float(sums[top.position]))
    result = ms.attribute(model, build_sae(arch="grouped"), TEXTS[0], compute_metric)
    top = result.rank_groups().iloc[0]
    sums = result.effects.to_dense()[0].unflatten(1, (-1, 4)).sum(2)
    assert top.effect == pytest.approx(float(sums[top.position, top.group]))
    assert abs(top.effect) == pytest.approx(float(sums.abs().max()))


def test_metric_can_be_latent_of_later_sae(model, tokenizer, sae):
    batch = tokenizer(TEXTS[0], return_tensors="pt")
    with ms.splice(model, build_sae("blocks.2.hook_resid_pre")) as later:
        model(**batch)
        latent = later.codes.to_dense()[0, -1].argmax()

        def read_latent(_):
            return later.codes.to_dense()[0, -1, latent]

        row = ms.attribute(model, sae, batch, read_latent).rank_latents(1).iloc[0]
        with ms.splice(model, sae) as earlier:
            value = read_latent(model(**batch))
            earlier.set_latents(row.latent, 0.99 * row.activation, row.position)
            change = (value - read_latent(model(**batch))).item()
    assert row.effect == pytest.approx(change / 0.01, rel=0.02)


def test_attribute_rejects_invalid_arguments(model, sae):
    for message, arguments in {
        "method": {"method": "shapley"},
        "steps=0": {"steps": 0},
        r"lengths \[2\] and \[3\]": {"baseline": "ab"},
        "differentiable": {"metric": lambda output: output.logits.argmax()},
        "inputs must be": {"inputs": 3},
        "no empty one": {"inputs": ["a", ""]},
    }.items():
        with pytest.raises(ms.UserError, match=message):
            ms.attribute(model, sae, **{"inputs": "abc", "metric": compute_metric} | arguments)
