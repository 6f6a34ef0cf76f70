"""Sites in a transformer, and the names that different libraries give to them."""

import re
from typing import Literal, NamedTuple

SiteKind = Literal["resid_pre", "resid_mid", "attn_out", "mlp_out", "module"]

# sparsify's paths start below these modules; the paths of Transformers and SAELens include them.
_BASE_MODEL_PREFIX = re.compile(r"^((model|transformer|gpt_neox|decoder|language_model)\.)+")
_BLOCK_PATH = re.compile(r"(?:layers|h|blocks)\.(?P<block>\d{1,6})(?:\.(?P<path>.+))?")
_BLOCK_OUTPUT_PATHS = ("", "hook_resid_post", "hook_out")
_KINDS_BY_HOOK: dict[str, SiteKind] = {
    "hook_resid_pre": "resid_pre",
    "hook_in": "resid_pre",
    "hook_resid_mid": "resid_mid",
    "hook_attn_out": "attn_out",
    "hook_mlp_out": "mlp_out",
}
_STANDARD_MODULE_KINDS: dict[str, SiteKind] = {
    "mlp": "mlp_out",
    "attn": "attn_out",
    "self_attn": "attn_out",
    "attention": "attn_out",
}


class Site(NamedTuple):
    """A location in a model at which activations are read. All its names parse to equal values.

    The output of block N is `resid_pre` of block N + 1, even if N is the last block.
    """

    kind: SiteKind
    block: int | None
    """The block index, or None for a module outside the blocks."""
    path: str = ""
    """The module path, relative to its block or to the base model."""

    @property
    def layer(self) -> int | None:
        """The index of the block whose input this is, or None for any other kind of site."""
        return self.block if self.kind == "resid_pre" else None

    def __str__(self) -> str:
        if self.kind == "resid_pre":
            return f"layer {self.block}"
        if self.kind != "module":
            return f"blocks.{self.block}.hook_{self.kind}"
        return self.path if self.block is None else f"blocks.{self.block}.{self.path}"


def parse_site(name: str) -> Site:
    """Parse the name of a site.

    Args:
        name: A TransformerLens hook name, or a module path, which denotes that module's output.

    Returns:
        The site in canonical form.
    """
    relative_name = _BASE_MODEL_PREFIX.sub("", name)
    match = _BLOCK_PATH.fullmatch(relative_name)
    if not match:
        return Site("module", None, relative_name)
    block, path = int(match["block"]), match["path"] or ""
    if path in _BLOCK_OUTPUT_PATHS:
        return Site("resid_pre", block + 1)
    if path in _KINDS_BY_HOOK:
        return Site(_KINDS_BY_HOOK[path], block)
    return Site("module", block, path)


def assume_standard_block(site: Site) -> Site:
    """Map an attention or MLP module to the block's `attn_out` or `mlp_out`.

    They differ in a block that normalizes these outputs, so use this only without the model.
    """
    if site.block is not None and site.path in _STANDARD_MODULE_KINDS:
        return Site(_STANDARD_MODULE_KINDS[site.path], site.block)
    return site
