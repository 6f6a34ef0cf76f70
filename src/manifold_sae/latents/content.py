"""Computation of a page's content from the stored codes."""

from dataclasses import replace

import numpy as np
import scipy.sparse
import torch

from manifold_sae.discovery import Family
from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.language.tokens import has_tokens
from manifold_sae.latents.code_store import CodeStore
from manifold_sae.latents.coordinate import assign_outputs, assign_tokens, project_to_plane
from manifold_sae.latents.examples import ExampleReader, count_tokens, summarize_firings
from manifold_sae.latents.page import (
    ActivationHistogram,
    CoordinateSegment,
    LatentPage,
    RelatedLatent,
)
from manifold_sae.latents.subject import PageSubject
from manifold_sae.latents.unembedding import Unembedding
from manifold_sae.sources import ArraySource

_BIN_COUNT = 40
_TOKEN_COUNT, _SEGMENT_TOKEN_COUNT = 12, 5
_NEIGHBOR_COUNT, _MAX_LISTED_MEMBERS = 8, 24
_MIN_COORDINATE_ROWS, _MAX_COORDINATE_ROWS = 20, 3000
_SEGMENT_POINT_COUNT = 50


class PageBuilder:
    """The codes of one subject, and each part of its page. A position is a row of the store."""

    def __init__(self, subject: PageSubject, store: CodeStore, source: ArraySource) -> None:
        self._subject, self._store, self._source = subject, store, source
        self._codes, self._activations = subject.read_codes(store)
        self._is_active = abs(self._activations) > subject.threshold
        self._active = np.flatnonzero(self._is_active)
        self._examples = ExampleReader(source, store.rows, self._activations)

    def build_page(
        self, decoder: Array, unembedding: Unembedding | None, description: str, notes: list[str]
    ) -> LatentPage:
        """Build the page, given the SAE's whole `decoder` and a `description` of the source."""
        subject, cosines = self._subject, self._subject.compute_cosines(decoder)
        ranked = np.argsort(-cosines, kind="stable")
        ranked = ranked[~np.isin(ranked, subject.latents) & decoder.any(1)[ranked]]
        active_codes = self._codes[self._active]
        # The sum has the direction of the mean, and is also defined without active rows.
        direction = (active_codes.sum(0) if subject.is_group else np.ones(1)) @ subject.decoder
        page = LatentPage(
            name=subject.name,
            source=description,
            latents=subject.latents.tolist(),
            row_count=len(self._store.rows),
            active_count=len(self._active),
            threshold=subject.threshold,
            histogram=self._compute_histogram(),
            tokens=count_tokens(self._source, self._store.rows[self._active], _TOKEN_COUNT),
            top=self._examples.select_top(self._active),
            typical=self._examples.select_typical(self._active),
            neighbors=self._describe_latents(ranked[:_NEIGHBOR_COUNT], cosines),
            logits=unembedding.compute_effects(direction[None])[0] if unembedding else None,
            notes=notes,
        )
        if not subject.is_group:
            return page
        by_energy = np.argsort(-active_codes.power(2).sum(0) * np.square(subject.decoder).sum(1))
        members = self._describe_latents(subject.latents[by_energy[:_MAX_LISTED_MEMBERS]], cosines)
        shape = subject.feature.shape if subject.feature else None
        page = replace(page, members=members, shape=shape.kind if shape else None)
        return self._add_segments(page, unembedding)

    def _compute_histogram(self) -> ActivationHistogram:
        values = self._activations[self._activations != 0].astype(np.float64)
        limits = values.min(initial=0), values.max(initial=0)
        counts, edges = np.histogram(values, _BIN_COUNT, limits)
        return ActivationHistogram(edges.tolist(), counts.tolist())

    def _describe_latents(self, latents: Indices, cosines: Array) -> list[RelatedLatent]:
        descriptions = []
        for latent in latents.tolist():
            positions, values = self._store.read_latent(latent)
            rate = len(positions) / len(self._store.rows)
            cofiring = int(self._is_active[positions].sum()) / max(len(self._active), 1)
            texts = summarize_firings(self._source, self._store.rows[positions], values)
            cosine = float(cosines[latent])
            descriptions.append(RelatedLatent(latent, cosine, rate, cofiring, texts))
        return descriptions

    def _add_segments(self, page: LatentPage, unembedding: Unembedding | None) -> LatentPage:
        """Return `page` with the segments of the coordinate, if enough rows are active."""
        subject, feature, rng = self._subject, self._subject.feature, np.random.default_rng(0)
        if isinstance(feature, Family) and has_tokens(self._source):
            rows = torch.from_numpy(self._store.rows[self._active])
            tokens = self._source.read_numbers("token", rows).numpy()
            is_member = np.isin(tokens, feature.tokens)
            positions = self._active[is_member]
            coordinates = assign_tokens(tokens[is_member], feature)
        elif len(self._active) >= _MIN_COORDINATE_ROWS:
            feature = None if isinstance(feature, Family) else feature  # its frame is centered
            positions = rng.permutation(self._active)[:_MAX_COORDINATE_ROWS]
            axes = feature.axes if feature else subject.basis
            cloud = self._codes[positions] @ (subject.decoder @ axes.T)
            coordinates = assign_outputs(cloud, feature)
        else:
            return page
        members = [np.flatnonzero(coordinates.labels == i) for i in np.unique(coordinates.labels)]
        if len(members) < 2:
            return page
        mixing = subject.decoder @ subject.basis.T
        means = np.stack([_compute_mean(self._codes[positions[m]]) for m in members]) @ mixing
        segments = []
        for indices in members:
            selected = positions[indices]
            by_strength = selected[self._activations[selected].argsort()]
            plotted = self._codes[rng.permutation(selected)[:_SEGMENT_POINT_COUNT]] @ mixing
            segment = CoordinateSegment(
                coordinate=float(coordinates.values[indices].mean()),
                fraction=len(indices) / len(positions),
                tokens=count_tokens(self._source, self._store.rows[selected], _SEGMENT_TOKEN_COUNT),
                example=self._examples.read_examples(by_strength[[len(selected) // 2]])[0],
                points=project_to_plane(plotted, means).tolist(),
            )
            segments.append(segment)
        if unembedding:
            effects = unembedding.compute_effects((means - means.mean(0)) @ subject.basis)
            segments = [replace(s, logits=e) for s, e in zip(segments, effects, strict=True)]
        definition, is_cyclic = coordinates.definition, coordinates.is_cyclic
        return replace(page, coordinate=definition, is_cyclic=is_cyclic, segments=segments)


def _compute_mean(codes: scipy.sparse.csr_array) -> Array:
    return codes.astype(np.float64).mean(0)
