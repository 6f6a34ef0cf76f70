"""Settings of published SAEs that are in SAELens's registry and not in their own files.

The tests compare this table with the registry of the installed SAELens.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_CENTERED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
_GPT2_MLP_FACTORS = (
    (1, 1.049317316132615),
    (0, 2.3693984005104283),
    (0, 1.6411934982190302),
    (0, 1.8958522157897557),
    (0, 1.81673478700627),
    (0, 1.550234472245924),
    (0, 1.3237742807210804),
    (0, 1.1042905114723296),
    (1, 0.9123762783479742),
    (0, 0.6955335635232373),
    (0, 0.3619728926727644),
    (2, 0.2851548652550073),
)
"""For each block, the version of its SAE and that SAE's scaling factor."""


class Release(NamedTuple):
    """One repository of SAEs."""

    repository: str
    config_overrides: Mapping[str, Any]
    scaling_factors: Mapping[str, float | None]
    """By SAE directory. Only directories whose names occur in no other release are listed."""


_RELEASES = (
    Release("jbloom/GPT2-Small-SAEs-Reformatted", _CENTERED, {}),
    Release("jbloom/GPT2-Small-Feature-Splitting-Experiment-Layer-8", _CENTERED, {}),
    Release(
        "tommmcgrath/gpt2-small-mlp-out-saes",
        _CENTERED,
        {
            f"sae_group_gpt2_blocks.{block}.hook_mlp_out_24576:v{version}": factor
            for block, (version, factor) in enumerate(_GPT2_MLP_FACTORS)
        },
    ),
    Release(
        "JoshEngels/Mistral-7B-Residual-Stream-SAEs",
        {"normalize_activations": "constant_norm_rescale"},
        {f"mistral_7b_layer_{layer}": None for layer in (8, 16, 24)},
    ),
    Release(
        "jbloom/Gemma-2b-Residual-Stream-SAEs",
        {},
        {"gemma_2b_blocks.12.hook_resid_post_16384": 0.21381938399317255},
    ),
)


def find_overrides(directory: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the registry's additions to `config`, the config of the SAE in `directory`.

    The release is recognized in the Hugging Face cache, in a clone, or by the SAE directory's own
    name. A scaling factor is returned under `norm_scaling_factor`.
    """
    directory = directory.resolve()
    parent_names = {parent.name.lower() for parent in directory.parents[:3]}
    for repository, overrides, factors in _RELEASES:
        owner, name = repository.lower().split("/")
        # All of these releases predate `metadata`, so a config that has it was saved again since.
        is_named = directory.name in factors and "metadata" not in config
        if is_named or parent_names & {name, f"models--{owner}--{name}"}:
            return {**overrides, "norm_scaling_factor": factors.get(directory.name)}
    return {}
