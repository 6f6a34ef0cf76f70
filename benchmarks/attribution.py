"""Compare the estimates of `attribute` with real interventions on single latents.

    python -m benchmarks background
    msae train runs/backgrounds/distilgpt2 --arch batchtopk --width 2048 --l0 32 --out runs/sae
    python -m benchmarks attribution runs/sae

The metric is the logit of a prompt's answer minus that of another prompt's, which differs in one
token. Each latent with an effect at that token or at the last is set to its baseline, alone.
"""

from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import manifold_sae as ms
from benchmarks.tables import print_table
from manifold_sae.interop.origin import get_sae_origin

TASKS = [
    ("The storm began on {} night and ended on", ("Monday", "Friday"), (" Tuesday", " Saturday")),
    ("The war began in {} and ended in", ("March", "October"), (" April", " November")),
    ("When the {} came home,", ("woman", "man"), (" she", " he")),
    ("The {} near the old table", ("keys", "key"), (" are", " is")),
    ("He was born in {} and speaks fluent", ("France", "Germany"), (" French", " German")),
    ("Profits {} sharply, and the shares closed", ("rose", "fell"), (" higher", " lower")),
]
METHODS, TOP_COUNT = ("gradient", "integrated"), 5


def compare_task(model, tokenizer, sae, task, has_baseline):
    """Return each method's correlation, top overlap and relative error of the total."""
    template, words, answers = task
    tokens, other = tokenizer([template.format(w) for w in words], return_tensors="pt").input_ids
    answer_ids = [tokenizer.encode(answer)[0] for answer in answers]

    def compute_metric(output):
        return output.logits[:, -1, answer_ids[0]] - output.logits[:, -1, answer_ids[1]]

    options = {"baseline": other[None] if has_baseline else None}
    inputs = {"input_ids": tokens[None], "logits_to_keep": 1}
    results = [
        ms.attribute(model, sae, inputs, compute_metric, method=method, **options)
        for method in METHODS
    ]
    codes = results[0].codes.to_dense()
    baseline = results[0].baseline_codes.to_dense() if has_baseline else torch.zeros_like(codes)
    is_measured = (tokens != other) | (torch.arange(len(tokens)) == len(tokens) - 1)
    positions, latents = ((codes != baseline)[0] & is_measured[:, None]).nonzero().T
    # One sequence for each latent, and a last one for all latents at all tokens.
    values = torch.cat([codes.repeat(len(latents), 1, 1), baseline])
    values[torch.arange(len(latents)), positions, latents] = baseline[0, positions, latents]
    with torch.no_grad(), ms.splice(model, sae).set_latents(range(sae.width), values):
        output = model(tokens.expand(len(values), -1), logits_to_keep=1, use_cache=False)
    real, real_total = (results[0].metric - compute_metric(output)).split([len(latents), 1])
    scores = []
    for method, result in zip(METHODS, results, strict=True):
        estimates = result.effects.to_dense()[0, positions, latents]
        top, real_top = (each.abs().topk(TOP_COUNT).indices for each in (estimates, real))
        joint = ms.attribute(
            model, sae, inputs, compute_metric, method=method, latents=range(sae.width), **options
        )
        scores.append(
            (
                float(torch.corrcoef(torch.stack([estimates, real]))[0, 1]),
                float(torch.isin(top, real_top).float().mean()),
                float((joint.effects.values.sum() / real_total - 1).abs()),
            )
        )
    return scores


def tabulate_accuracy(sae):
    name = get_sae_origin(sae).model
    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    yield "Baseline", "Method", "Correlation (lowest)", "Top 5 found", "Error of the total"
    for has_baseline in (False, True):
        tasks = [compare_task(model, tokenizer, sae, task, has_baseline) for task in TASKS]
        for method, scores in zip(METHODS, zip(*tasks, strict=True), strict=True):
            correlations, overlaps, errors = zip(*scores, strict=True)
            yield (
                "another prompt" if has_baseline else "zero",
                f"`{method}`",
                f"{median(correlations):.2f} ({min(correlations):.2f})",
                f"{sum(overlaps) / len(overlaps):.0%}",
                f"{median(errors):.1%}",
            )


def run_benchmark(parser, arguments):
    parser.add_argument("sae", help="an SAE of a model with GPT-2's tokenizer")
    print_table(tabulate_accuracy(ms.load_sae(parser.parse_args(arguments).sae)))
