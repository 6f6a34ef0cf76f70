"""The increase in a model's loss when an SAE's reconstruction replaces its activations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import derive_seed
from manifold_sae.evaluation.scores import NotApplicable, attach_reasons
from manifold_sae.language.collection import Collection
from manifold_sae.language.interventions import Splice
from manifold_sae.language.model import DEFAULT_MODEL, LanguageModel
from manifold_sae.language.tokens import StoredWindow, read_windows
from manifold_sae.saes import SAE
from manifold_sae.sources import Shards
from manifold_sae.sources.recognition import select_scoring_rows

SPLICED_TOKENS = 8192


def compute_spliced_loss(
    sae: SAE,
    shards: Shards,
    tokens: int = SPLICED_TOKENS,
    seed: int = 0,
    model: LanguageModel | None = None,
) -> dict[str, Any]:
    """Compute next-token losses in nats: clean, spliced, and with the site zero-ablated.

    Only positions that have rows are replaced, as the SAE was trained on no others. Of those, the
    ones outside the SAE's training set are scored, if there are any.

    Args:
        sae: The SAE whose reconstruction is spliced in.
        shards: The output of `collect`, which supplies the windows.
        tokens: The approximate number of tokens to score.
        seed: The seed of the window sample.
        model: The model that produced `shards`; by default, it is loaded.

    Returns:
        The scores under `language`, which docs/language.md defines.
    """
    spec = Collection.parse(shards.provenance, shards.directory)
    if model is None:
        name = spec.model or DEFAULT_MODEL
        model = LanguageModel(name, spec.layer, spec.precision, sae.device, spec.site)
    if not (spec.is_same_model(model.origin) and spec.is_same_site(model.origin)):
        raise UserError(f"{model.name} is no longer the model that produced {shards.directory}")
    windows, selection = [], select_scoring_rows(sae.metadata, shards).rows
    key = derive_seed(seed, "spliced")
    for window in read_windows(shards, spec.context or len(shards), key, selection):
        # The last row has no next token to predict.
        if window.is_selected[:-1].any():
            windows.append(window)
            if (tokens := tokens - (len(window.positions) - 1)) <= 0:
                break
    results = [_sum_losses(sae, model, window) for window in windows]
    window_sums = [sums for sums, count in results if count]
    position_counts = [count for _, count in results if count]
    names = ("clean_loss", "spliced_loss", "zero_loss", "kl")
    if not window_sums:
        reason = NotApplicable("no window has three tokens")
        return attach_reasons(dict.fromkeys((*names, "loss_added", "loss_recovered"), reason))
    sums, counts = torch.stack(window_sums).double(), torch.tensor(position_counts)
    clean, spliced, zero, _ = means = (sums.sum(0) / counts.sum()).tolist()
    # Tokens of one window are correlated, so the standard error is clustered by window.
    standard_error = (sums[:, 1] - sums[:, 0] - (spliced - clean) * counts).norm() / counts.sum()
    no_ablation_loss = NotApplicable("zeroing the layer does no harm")
    return attach_reasons(
        dict(zip(names, means, strict=True))
        | {
            "loss_added": spliced - clean,
            "loss_added_error": float(standard_error)
            if len(counts) > 1
            else NotApplicable("one window"),
            "loss_recovered": (zero - spliced) / (zero - clean)
            if zero > clean
            else no_ablation_loss,
            "tokens": int(counts.sum()),
        }
    )


def _sum_losses(sae: SAE, model: LanguageModel, window: StoredWindow) -> tuple[Tensor, int]:
    """Sum the three losses, and the KL from clean to spliced; also count the scored positions."""
    tokens = torch.tensor(window.tokens, device=model.device)
    with Splice(model.tap, sae, error=False) as spliced:
        spliced_logits = model.run_network(tokens[None, :-1]).logits
    x, mask = spliced.activations.float(), spliced.mask
    # Shards of earlier releases have rows for special tokens and attention sinks.
    selected = window.positions[:-1][window.is_selected[:-1]]
    scored = selected[mask[0].cpu()[selected]]
    variants = torch.cat([x, x.masked_fill(mask[..., None], 0)])
    clean_logits, zero_logits = model.compute_logits(window.tokens[:-1], variants)
    log_probs = [
        logits[scored].log_softmax(-1) for logits in (clean_logits, spliced_logits[0], zero_logits)
    ]
    targets = tokens[scored + 1].to(clean_logits.device)
    losses = [cross_entropy(variant, targets, reduction="sum") for variant in log_probs]
    kl = kl_div(log_probs[1], log_probs[0], reduction="sum", log_target=True)
    return torch.stack([*losses, kl]).cpu(), len(scored)
