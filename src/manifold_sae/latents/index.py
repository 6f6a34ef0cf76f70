"""The entry points: an index of an SAE's codes, and the pages that it builds."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike
from manifold_sae.discovery import Feature
from manifold_sae.interop import load_sae
from manifold_sae.interop.origin import get_sae_origin
from manifold_sae.language.matching import check_activations
from manifold_sae.latents.cache import open_hashed_rows, resolve_cache_directory
from manifold_sae.latents.code_store import CodeStore, open_code_store
from manifold_sae.latents.content import PageBuilder
from manifold_sae.latents.page import LatentPage
from manifold_sae.latents.subject import PageSubject
from manifold_sae.latents.unembedding import Unembedding, load_unembedding
from manifold_sae.saes import SAE
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.origin import Origin

PAGES_DIRECTORY = "pages"

_DISCOVERY_SAMPLES = 2**17


class LatentIndex:
    """An SAE's codes on stored rows, sorted by latent. `index_latents` creates it."""

    def __init__(
        self,
        sae: SAE,
        source: ArraySource,
        store: CodeStore,
        cache_directory: Path,
        model: str | None,
        warnings: list[str],
    ) -> None:
        self._source, self._store, self._cache_directory = source, store, cache_directory
        # Copies, so that they match the stored codes even if the SAE is modified later.
        self._decoder = sae.W_dec.detach().float().cpu().numpy().copy()
        self._groups = sae.groups.cpu().numpy().copy()
        origin = Origin.from_record(source.origin)
        self._origin = origin if origin.model else get_sae_origin(sae)
        self._model, self._warnings = model, warnings
        self._description = f"{sae.arch} SAE of {sae.width:,} latents"
        self._description += f" on {self._origin}" if str(self._origin) else ""

    def __repr__(self) -> str:
        return f"LatentIndex(rows={self.row_count}, directory='{self.directory}')"

    @property
    def directory(self) -> Path:
        """The directory of the stored codes. It may be deleted while no index is open."""
        return self._store.directory

    @property
    def row_count(self) -> int:
        """The number of indexed rows, which excludes outliers."""
        return len(self._store.rows)

    def build_page(
        self, subject: int | Feature | None = None, *, group: int | None = None
    ) -> LatentPage:
        """Build the page of a latent or a group.

        Args:
            subject: A latent's index, or a feature or family that `discover` found in this SAE.
            group: A label in `sae.groups`, instead of `subject`.

        Returns:
            The page. A notebook displays it, and `save` writes it as HTML.
        """
        resolved = PageSubject.from_request(self._decoder, self._groups, subject, group)
        unembedding, notes = self._unembedding
        if self.row_count < len(self._source):
            notes = [f"{self.row_count:,} of {len(self._source):,} rows are indexed.", *notes]
        builder = PageBuilder(resolved, self._store, self._source)
        return builder.build_page(
            self._decoder, unembedding, self._description, self._warnings + notes
        )

    @cached_property
    def _unembedding(self) -> tuple[Unembedding | None, list[str]]:
        """The unembedding, or else a note on why a language model's page has no logit effects."""
        site = self._origin.parsed_site
        if self._model is None and not (site and self._origin.model):
            return None, []
        if site and site.kind == "module":
            return None, [f"No logit effects: {site} is not added to the residual stream."]
        try:
            unembedding = load_unembedding(self._origin, self._model, self._cache_directory)
            if (d := unembedding.weights.shape[1]) != self._source.d:
                raise UserError(f"the model has d={d}, but the activations have d={self._source.d}")
        except UserError as error:
            if self._model is not None:
                raise
            return None, [
                f"No logit effects: {error}. `model` (--model) loads or downloads a copy."
            ]
        return unembedding, []


def index_latents(
    sae: SAE | PathLike,
    x: Any,
    samples: int | None = None,
    *,
    cache_directory: PathLike | None = None,
    model: str | None = None,
    progress: bool = True,
) -> LatentIndex:
    """Encode stored rows once, or open the codes that an earlier call stored. It resumes.

    Codes are reused only if the hashes of the SAE and of the rows' values are the same.

    Args:
        sae: An SAE, or anything that `load_sae` accepts. It encodes on its own device.
        x: Activations, [n, d]: the output of `collect` or `embed`, a file, a directory or an array.
        samples: Index only about this many rows, in blocks spread evenly. By default, all rows.
        cache_directory: By default $MSAE_CACHE, or else the user's cache directory.
        model: The language model for logit effects. By default, the local files of the model that
            `x` or `sae` records.
        progress: Whether to show a progress bar while encoding.

    Returns:
        The index, whose `build_page` gives the page of a latent or a group.
    """
    if samples is not None and samples < 1:
        raise UserError(f"samples={samples} must be at least 1")
    sae, directory = load_sae(sae), resolve_cache_directory(cache_directory)
    source, row_identity = open_hashed_rows(x, directory)
    sae.check_width(source.d)
    warnings = check_activations(sae, Origin.from_record(source.origin))
    store = open_code_store(sae, source, row_identity, samples, directory, progress)
    return LatentIndex(sae, source, store, directory, model, warnings)


def write_feature_pages(
    directory: Path, sae: SAE, source: Source, features: Sequence[Feature], progress: bool = False
) -> dict[str, str]:
    """Write the pages of discovered features, from a temporary index of a sample of the rows.

    Args:
        directory: The discovery's directory. The pages go to its subdirectory `pages`.
        sae: The SAE in which the features were discovered.
        source: The activations. A world has no stored rows, and gets no pages.
        features: Features and families.
        progress: Whether to show progress bars.

    Returns:
        Each page's path relative to `directory`, by the feature's name.
    """
    if not (features and isinstance(source, ArraySource)):
        return {}
    paths = {}
    with TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
        index = index_latents(
            sae, source, _DISCOVERY_SAMPLES, cache_directory=cache_directory, progress=progress
        )
        with show_progress("writing pages", len(features), visible=progress) as update_progress:
            for feature in features:
                page = index.build_page(feature)
                paths[page.name] = f"{PAGES_DIRECTORY}/{page.file_name}"
                page.save(directory / paths[page.name])
                update_progress(len(paths), "")
    return paths
