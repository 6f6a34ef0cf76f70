"""Conformance checks of an SAE that need no training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.ops import Codes
from manifold_sae.saes.base import SAE

BORDERLINE_FRACTION = 0.02
"""The fraction of rows in which rounding may move an entry across a threshold."""
QUICK_CHECK_ROWS = 64

_TOLERANCE = 1e-3
_QUICK_CHECK_GROUPS = 8
_BATCH_ROWS = 5


class ConformanceError(Exception):
    """A failed conformance check. The message states the requirement."""


def require_condition(condition: Any, requirement: str) -> None:
    """Raise `ConformanceError` with the message `requirement` unless `condition` is true."""
    if not condition:
        raise ConformanceError(requirement)


@contextmanager
def report_conformance_error(arch: str) -> Iterator[None]:
    """Convert a `ConformanceError` to a `UserError` that names the architecture `arch`."""
    try:
        yield
    except ConformanceError as error:
        raise UserError(f"'{arch}' fails check_sae: {error}") from None


def are_rows_close(
    a: Tensor, b: Tensor, outlier_fraction: float = 0.0, tolerance: float = _TOLERANCE
) -> bool:
    """Compare two tensors row by row.

    Args:
        a: The reference rows, [n, d].
        b: The rows to compare, [n, d].
        outlier_fraction: The fraction of rows that may exceed the tolerance.
        tolerance: The maximum distance, relative to the root mean square norm of `a`.

    Returns:
        Whether enough rows are within the tolerance.
    """
    is_close = (a - b).norm(dim=-1) <= tolerance * a.square().sum(-1).mean().sqrt()
    return bool(is_close.float().mean() >= 1 - outlier_fraction)


def sample_noise(sae: SAE, row_count: int) -> Tensor:
    """Return seeded Gaussian rows, [row_count, d], at about the scale of the SAE's inputs."""
    noise = torch.randn(row_count, sae.d_in, generator=torch.Generator().manual_seed(0))
    return sae.input_mean + 2 * sae.input_scale * noise.to(sae.device)


def check_external_sae(sae: SAE, x: Tensor | None = None) -> None:
    """Quickly check an imported, adapted or user-defined SAE. Any other passes unchecked.

    Args:
        sae: The SAE that is about to be scored.
        x: Rows of its data, [n, d]. Without them it is checked on noise, on which it need not fire.
    """
    is_user_defined = not type(sae).__module__.startswith("manifold_sae.")
    is_foreign = sae.arch in ("imported", "adapted")
    if is_user_defined or is_foreign:
        # A foreign SAE that never fires was read in the wrong units; a trained one may be dead.
        must_fire = is_foreign and x is not None
        rows = sample_noise(sae, QUICK_CHECK_ROWS) if x is None else x[:QUICK_CHECK_ROWS]
        with report_conformance_error(sae.arch):
            check_inference(sae, rows, must_fire, _QUICK_CHECK_GROUPS)


@torch.no_grad()
def check_inference(
    sae: SAE, x: Tensor, must_fire: bool = True, max_groups: int | None = None
) -> None:
    """Raise `ConformanceError` for the first inference requirement that `sae` violates.

    Args:
        sae: The SAE to check.
        x: The rows to encode, [n, d].
        must_fire: Whether at least one latent must fire on `x`.
        max_groups: The maximum number of groups to decode separately.
    """
    weights = (sae.W_dec, sae.b_dec)
    require_condition(all(w.isfinite().all() for w in weights), "the decoder must be finite")
    codes = sae.encode(x)
    dense = codes.to_dense()
    require_condition(dense.isfinite().all(), "codes must be finite")
    require_condition(dense.any() or not must_fire, "some latent must fire")
    _check_shapes(sae, x, codes)
    _check_decoder(sae, codes, max_groups)
    batches = x.flip(0).split(_BATCH_ROWS)
    rebatched = torch.cat([sae.encode(batch).to_dense() for batch in batches]).flip(0)
    # An adapted SAE may compute in half precision, where near ties are common.
    rounding = 8 * torch.finfo(getattr(sae, "compute_dtype", torch.float32)).eps
    require_condition(
        are_rows_close(
            dense, rebatched, max(BORDERLINE_FRACTION, 2 * rounding), max(_TOLERANCE, rounding)
        ),
        "a row's code must not depend on its batch",
    )


def _check_shapes(sae: SAE, x: Tensor, codes: Codes) -> None:
    width, d = sae.width, sae.d_in
    require_condition(sae.W_dec.shape == (width, d), "W_dec must be [width, d]")
    require_condition(sae.b_dec.shape == (d,), "b_dec must be [d]")
    has_labels = sae.groups.shape == (width,) and not sae.groups.is_floating_point()
    require_condition(has_labels, "groups must be [width] integers")
    require_condition(sae.freedom().shape == (width,), "freedom must be [width]")
    require_condition(codes.shape == (len(x), width), "codes must be [rows, width]")
    entries = codes.rows * width + codes.columns
    require_condition(
        len(entries.unique()) == len(entries), "a latent may appear only once in a row's code"
    )
    for rows in (x[:0], x[0], x[None, :3]):
        require_condition(
            sae(rows).shape == rows.shape, f"an input of shape {tuple(rows.shape)} must work"
        )


def _check_decoder(sae: SAE, codes: Codes, max_groups: int | None) -> None:
    unscaled = codes.to_input_units()
    dense = unscaled.to_dense()
    require_condition(
        are_rows_close(dense @ sae.W_dec + sae.b_dec, sae.decode(unscaled)),
        "decode must be codes @ W_dec + b_dec",
    )
    groups = sae.groups[codes.columns].unique()[:max_groups]
    is_member = torch.isin(sae.groups, groups)
    expected = dense[:, is_member] @ sae.W_dec[is_member]
    group_outputs = sum(
        (sae.decode_group(codes, group) for group in groups), torch.zeros_like(expected)
    )
    require_condition(
        are_rows_close(expected, group_outputs),
        "the groups' parts must add up to the decoded output",
    )
