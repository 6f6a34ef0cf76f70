"""The provenance of activations: model, site, BOS and context length."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt

from manifold_sae.core.spec import Spec
from manifold_sae.sources.model_names import is_model_path, resolve_model_name
from manifold_sae.sources.sites import Site, assume_standard_block, parse_site


class Origin(Spec):
    """The provenance of activations. None means unknown, and is compatible with every value."""

    model: str | None = None
    """A Hugging Face name or a directory."""
    weights: str | None = None
    """A fingerprint of a sample of each of the model's parameters."""
    weights_checksum: str | None = None
    """A hash of all parameter values. Older records have only `weights`."""
    layer: NonNegativeInt | None = None
    """For the residual stream between blocks, the index of the next block."""
    site: str | None = None
    """A TransformerLens hook name or a module path. Not needed for a block's input."""
    module: str | None = None
    """The path of the module that outputs the site, if the model was inspected."""
    bos: bool | None = None
    """Whether each window starts with the BOS token."""
    tokenizer_bos: bool | None = None
    """Whether the tokenizer adds the BOS token by default."""
    context: PositiveInt | None = None
    """The maximum number of tokens in a window."""

    @classmethod
    def from_record(cls, record: Mapping[str, Any], location: object = None) -> Self:
        """Parse the origin fields of `record`, ignoring other keys. An error names `location`."""
        fields = {key: record[key] for key in cls.model_fields if key in record}
        # Before `tokenizer_bos` was recorded, bos=False meant the tokenizer's default.
        if "weights" in fields and "tokenizer_bos" not in fields and fields.get("bos") is False:
            del fields["bos"]
        return cls.parse(fields, location)

    @property
    def parsed_site(self) -> Site | None:
        """The site in canonical form, in which all of its names compare equal."""
        if self.site is not None:
            return parse_site(self.site)
        return None if self.layer is None else Site("resid_pre", self.layer)

    def __str__(self) -> str:
        return ", ".join(str(part) for part in (self.model, self.parsed_site) if part)

    def is_same_model(self, other: "Origin") -> bool | None:
        """Compare the fingerprints, or else the names. Return None if they are inconclusive."""
        if self.weights_checksum and other.weights_checksum:
            return self.weights_checksum == other.weights_checksum
        if self.weights and other.weights:
            return self.weights == other.weights
        if not (self.model and other.model):
            return None
        names = [resolve_model_name(name).lower() for name in (self.model, other.model)]
        if names[0] == names[1]:
            return True
        # A directory, or another owner's repository of the same name, may hold a copy.
        if any(map(is_model_path, names)) or len({PurePath(name).name for name in names}) == 1:
            return None
        return False

    def is_same_site(self, other: "Origin") -> bool | None:
        """Compare the sites. Return None if either is unknown."""
        sites = [site for site in (self.parsed_site, other.parsed_site) if site]
        if len(sites) < 2:
            return None
        modules = [parse_site(path) for path in (self.module, other.module) if path]
        if not modules:
            return assume_standard_block(sites[0]) == assume_standard_block(sites[1])
        return not self._get_site_aliases().isdisjoint(other._get_site_aliases())

    def _get_site_aliases(self) -> set[Site | None]:
        return {self.parsed_site, parse_site(self.module) if self.module else self.parsed_site}

    def find_mismatches(self, data: "Origin") -> list[str]:
        """Describe each way in which `data` differs from this, the origin of an SAE's inputs.

        A shorter context is no mismatch: in a causal model its rows also occur in a longer one.
        """
        mismatches = []
        if self.is_same_model(data) is False:
            detail = ", which has other weights" if self.weights and data.weights else ""
            mismatches.append(f"on {self.model}, not {data.model}{detail}")
        if self.is_same_site(data) is False:
            expected, actual = str(self.parsed_site), str(data.parsed_site)
            actual = actual.removeprefix("layer ") if expected.startswith("layer ") else actual
            mismatches.append(f"on {expected}, not {actual}")
        bos = self.get_bos(data.tokenizer_bos)
        if None not in (bos, data.bos) and bos != data.bos:
            mismatches.append(f"with bos={bos}, not bos={data.bos}")
        if self.context and data.context and data.context > self.context:
            mismatches.append(f"with context={self.context}, not context={data.context}")
        return mismatches

    def get_bos(self, tokenizer_bos: bool | None) -> bool | None:
        """Return `bos`, or `tokenizer_bos` for a collection that left it to the tokenizer."""
        return tokenizer_bos if self.bos is None and self.weights else self.bos
