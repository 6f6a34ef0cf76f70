"""The discovery pipeline, which also saves the summary and arrays for the report."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from manifold_sae.core.files import PathLike, write_document
from manifold_sae.core.seeds import derive_seed
from manifold_sae.core.tensors import write_tensors
from manifold_sae.discovery import DEFAULT_FDR, discover
from manifold_sae.evaluation import compute_scores
from manifold_sae.geometry import DoesNotApply
from manifold_sae.language.concepts import CONCEPTS, load_concept
from manifold_sae.language.lobes import lobes
from manifold_sae.language.matching import check_activations
from manifold_sae.language.probes import check_source, probe
from manifold_sae.language.tokens import has_tokens, read_contexts
from manifold_sae.latents import write_feature_pages
from manifold_sae.pipelines.atlas import build_atlas_data
from manifold_sae.pipelines.scorecard import VIEWS_FILE
from manifold_sae.pipelines.views import build_decoder_map
from manifold_sae.saes import SAE
from manifold_sae.saes.checks import QUICK_CHECK_ROWS, check_external_sae
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.origin import Origin
from manifold_sae.worlds import World
from manifold_sae.worlds.planted import PlantedWorld

SUMMARY_FILE, PICTURES_FILE = "summary.json", "pictures.json"

_FIT_ROWS = 4096
_MAX_FEATURE_PAGES = 24
_MAX_EXPLAINED_VARIANCE_GAP = 0.1


def save_discovery(
    out: PathLike,
    sae: SAE,
    source: Source,
    samples: int | None,
    seed: int,
    progress: bool,
    concepts: Iterable[Any] | None = None,
    *,
    fdr: float = DEFAULT_FDR,
    replicate: SAE | None = None,
) -> dict[str, Any]:
    """Run discovery on an SAE, and save the result with its report data.

    Args:
        out: The output directory.
        sae: The SAE to analyze.
        source: The activations to encode.
        samples: The number of rows to read, or None for the default of `discover`.
        seed: The seed that selects the rows.
        progress: Whether to show progress bars.
        concepts: The concepts to probe for afterwards. Defaults to the built-in ones if `source`
            has tokens.
        fdr: The false discovery rate of the ranked features.
        replicate: A second SAE of the same activations, in which each feature is looked for.

    Returns:
        The content of `summary.json`.
    """
    if concepts is None:
        concepts = CONCEPTS if has_tokens(source) else ()
    loaded_concepts = [load_concept(concept) for concept in concepts]
    for concept in loaded_concepts:
        check_source(source, concept)
    origin = Origin.from_record(source.origin)
    warnings = check_activations(sae, origin)
    check_external_sae(sae, source.rows(0, 0, QUICK_CHECK_ROWS))
    if replicate is not None:
        replicate_warnings = check_activations(replicate, origin)
        warnings += [f"the second SAE: {warning}" for warning in replicate_warnings]
        replicate.check_width(source.d)
        check_external_sae(replicate, source.rows(0, 0, QUICK_CHECK_ROWS))
    directory = Path(out).expanduser()
    discovery = discover(
        sae, source, samples, seed=seed, progress=progress, fdr=fdr, replicate=replicate
    )
    # `describe` is slow, so it is skipped here if `save` may reject the directory.
    if not (directory.is_file() or any(directory.glob("[!.]*"))):
        discovery.describe(progress)
    discovery.save(directory)

    summary, shards = discovery.to_dict(), source if has_tokens(source) else None
    plotted, views, contexts = build_atlas_data(summary, discovery, shards)
    views |= build_decoder_map(sae, [feature.latents for feature in discovery.ranked or plotted])
    # Groups are unreliable if the SAE reconstructs these activations poorly.
    is_stored = isinstance(source, ArraySource)
    rows = source if is_stored else source.rows(derive_seed(seed, "fit"), 0, _FIT_ROWS)
    fit = compute_scores(sae, rows, _FIT_ROWS, seed=seed)
    if replicate is not None:
        second_fit = compute_scores(replicate, rows, _FIT_ROWS, seed=seed)
        variances = (each.standard["explained_variance"] for each in (fit, second_fit))
        warnings += _list_replicate_warnings(*variances)
    summary |= {
        "arch": sae.arch,
        "source": source.name if isinstance(source, World) else None,
        "explained_variance": fit.standard["explained_variance"],
        "warnings": warnings + fit.warnings,
    }
    if isinstance(source, PlantedWorld):
        summary["background"] = source.describe()["background"]
    summary["probes"] = [probe(sae, source, c, discovery, seed) for c in loaded_concepts]
    summary["lobes"] = {}
    probe_pictures = [p["group"] and p["group"].pop("picture") for p in summary["probes"]]
    if shards is not None:
        summary["source"] = str(origin)
        for picture in filter(None, probe_pictures):
            picture["contexts"] = read_contexts(shards, torch.tensor(picture["rows"]))
    if loaded_concepts:
        with suppress(DoesNotApply):
            summary["lobes"] = lobes(sae, source, seed=seed)
    top_features = discovery.ranked[:_MAX_FEATURE_PAGES]
    summary["pages"] = write_feature_pages(directory, sae, source, top_features, progress)
    names = [feature.name for feature in plotted]
    pictures = {"probes": probe_pictures, "plotted": names, "contexts": contexts}
    write_tensors(directory / VIEWS_FILE, views)
    write_document(directory / PICTURES_FILE, "pictures", pictures)
    write_document(directory / SUMMARY_FILE, "summary", summary)
    return summary


def _list_replicate_warnings(first: float | None, second: float | None) -> list[str]:
    """Warn if the `second` SAE's explained variance is well below that of the `first`."""
    if first is None or second is None or first - second <= _MAX_EXPLAINED_VARIANCE_GAP:
        return []
    return [
        f"The second SAE explains {second:.2f} of the variance and the first {first:.2f}, so "
        "features may fail to replicate for that reason. Check that both were trained on these "
        "activations, with the same world seed."
    ]
