"""Import of the directories of EleutherAI's sparsify."""

import re
from pathlib import Path

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import read_json
from manifold_sae.interop.imported import Imported
from manifold_sae.interop.weights import WeightReader
from manifold_sae.saes import SAE
from manifold_sae.sources.origin import Origin
from manifold_sae.sources.sites import parse_site

CONFIG_FILE = "cfg.json"
WEIGHTS_FILE = "sae.safetensors"
FILES = (CONFIG_FILE, WEIGHTS_FILE)
RUN_CONFIG_FILE = "config.json"

_EMBEDDING_MODULES = ("embed_tokens", "embed_in", "wte")
_UNSUPPORTED = {
    "transcode": "transcoder, which does not reconstruct its input",
    "skip_connection": "SAE with a skip connection, whose output is not a sum of latents",
    "signed": "signed SAE",
}


def read_sparsify(directory: Path) -> SAE:
    """Read the SAE in a sparsify directory."""
    config = read_json(directory / CONFIG_FILE)
    for key, kind in _UNSUPPORTED.items():
        if config.get(key):
            raise UserError(f"{directory}: cannot import a sparsify {kind}")
    rule = config.get("activation", "topk")
    if rule not in ("topk", "groupmax"):
        raise UserError(f"{directory}: cannot import sparsify's activation '{rule}'")
    weights = WeightReader.from_file(directory / WEIGHTS_FILE)
    decoder = weights.pop_tensor("W_dec", None, None)
    width, d = decoder.shape
    tensors = {
        "W_dec": decoder,
        "b_dec": weights.pop_tensor("b_dec", d),
        "encoder": weights.pop_tensor("encoder.weight", width, d),
        "b_enc": weights.pop_tensor("encoder.bias", width),
    }
    weights.require_consumed()
    sae = Imported.from_tensors(tensors, directory, rule=rule, k=config.get("k"))
    if origin := _read_origin(directory.resolve()).to_dict():
        sae.metadata["source"] = origin
    return sae


def _read_origin(directory: Path) -> Origin:
    """Infer the origin from the directory's name, a module path, and from the run's config."""
    if re.fullmatch(r"seed\d+", directory.name):
        directory = directory.parent
    path = directory.parent / RUN_CONFIG_FILE
    config = read_json(path) if path.is_file() else {}
    run = config if isinstance(config.get("hookpoints"), list) else {}
    is_module = (
        directory.name in run.get("hookpoints", ())
        or directory.name in _EMBEDDING_MODULES
        or parse_site(directory.name).block is not None
    )
    fields = {"model": run.get("model"), "context": run.get("ctx_len")}
    return Origin.parse(fields | {"site": directory.name if is_module else None}, path)
