"""The adaptive SAE: its training step, and the schedule of its structural edits."""

import math
from collections.abc import Collection
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import normalize

from manifold_sae.ops import Codes
from manifold_sae.ops.frames import orthonormalize_groups
from manifold_sae.saes.adaptive import gradient, histogram
from manifold_sae.saes.adaptive.encoded_sample import EncodedSample
from manifold_sae.saes.adaptive.pruning import prune_ancestors
from manifold_sae.saes.adaptive.search import find_groups
from manifold_sae.saes.adaptive.unwhitened import UnwhitenedAdaptive, add_whitening
from manifold_sae.saes.adaptive.update_builder import DictionaryUpdateBuilder
from manifold_sae.saes.base import SAE, SAESpec, select_worst_rows
from manifold_sae.saes.dictionary import Dictionary, UsedLatents
from manifold_sae.saes.frames import ORTHONORMALIZATION_INTERVAL, sort_by_group
from manifold_sae.saes.hooks import Edit, Outcome, Review, Step

# The schedule, in fractions of training.
_GROWTH_END = 0.2
_WHITENING_END = 0.27  # searches for groups start here
_NESTING_END = 0.5
_REVIVAL_END = 0.65
_LAST_SEARCH, _MIN_SEARCH_INTERVAL = 0.74, 0.1
_PRUNING_END = 0.9

_INITIAL_FRACTION = 1 / 16  # of the width
_WHITENING_RIDGE = 0.05  # of the mean variance
_WEIGHT_OFFSET = 0.8  # of the threshold: an entry moves its atom by its excess over this
_MAX_THRESHOLD_RATIO = 0.55  # of the root mean square activation
_SAMPLED_FIRINGS = 3.3  # of an average latent, per dimension
_MIN_SAMPLED_ROWS, _MAX_SAMPLED_VALUES = 4096, 2**27
_BLOCK_ROWS = 2048
_GOLDEN_RATIO = 0.618034
_CALIBRATION_ROUNDS, _L0_TOLERANCE = 12, 0.005

Part = Literal[
    "whitening", "growth", "nesting", "pruning", "parents", "merge", "join", "refit", "complete"
]


class Adaptive(Dictionary):
    """A dictionary, coded by pursuit in a whitened space, that learns its own groups.

    Gradients move only `encoder`, the unit atoms of that space. `calibrate` derives `W_dec`.
    """

    arch = "adaptive"
    trainable = True
    l0_is_ceiling = True
    has_static_shapes = True
    longest_review_gap = 0.06
    in_input_units = ("threshold", "level", "gates")
    unit_norm_parameter = "encoder"
    whitening: Tensor
    """[d, d], with orthogonal columns."""
    gains: Tensor
    """[width]: the norm of each atom in the input space."""
    level: Tensor
    """The threshold that all latents share."""
    gates: Tensor
    """[width]: a group's own threshold. It is infinite for an unused latent."""
    slack: Tensor
    """The recent fraction of steps in which noise, and not `l0`, set the level."""
    activation_counts: Tensor
    next_survey: Tensor
    """The progress at which the next search for groups is due."""
    rates: Tensor
    worth: Tensor
    """[width]: the squared error that each latent saves per row, beyond its entries' cost.

    It is infinite for a pinned latent, which only a search for groups changes.
    """
    progress: Tensor
    """That of the current step, on the device, where a CUDA graph can read it."""
    tier_shift: Tensor

    class Options(Dictionary.Options):
        faintest: NonNegativeFloat = 0.2
        """No latent fires below this fraction of the root mean square activation."""
        noise_margin: NonNegativeFloat = 1.0
        """Nor below this multiple of the largest score that the residual gives by chance."""
        repulsion: NonNegativeFloat = 0.1
        """How strongly latents that fire together are kept orthogonal."""
        turnover: float = Field(default=0.03, ge=0, le=1)
        """The fraction of latents, the least useful, that restart at each review."""
        without: tuple[Part, ...] = ()
        """Parts of the method to leave out, for ablations."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.W_dec.requires_grad_(False)
        self.encoder = nn.Parameter(torch.zeros(spec.width, spec.d_in))
        self.register_buffer("whitening", torch.eye(spec.d_in))
        self.register_buffer("gains", torch.ones(spec.width))
        self.register_buffer("level", torch.tensor(2.0))
        self.register_buffer("slack", torch.tensor(0.0))
        self.register_buffer("activation_counts", torch.zeros(histogram.BIN_COUNT))
        self.register_buffer("next_survey", torch.tensor(0.0))
        for name in ("gates", "rates", "worth"):
            self.register_buffer(name, torch.zeros(spec.width))
        for name in ("progress", "tier_shift"):
            self.register_buffer(name, torch.tensor(0.0), persistent=False)

    @classmethod
    def build_stored(cls, spec: SAESpec, tensor_names: Collection[str]) -> SAE:
        return (
            spec.build() if "whitening" in tensor_names else UnwhitenedAdaptive(spec, cls.Options)
        )

    def migrate_checkpoint(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors if "sae.whitening" in tensors else add_whitening(tensors, self.state_dict())

    @property
    def atoms(self) -> Tensor:
        return self.encoder

    def code(self, u: Tensor) -> Codes:
        codes = super().code(u @ self.whitening)
        return codes.with_values(codes.values * self.gains[codes.columns])

    def initialise(self, x: Tensor, generator: torch.Generator) -> None:
        noise = torch.randn(self.width, self.d_in, generator=generator).to(self.device)
        self.encoder.copy_(normalize(x[torch.arange(self.width) % len(x)] + 0.03 * noise))
        active_count = self._count_active_latents(0)
        self.encoder[active_count:], self.gates[active_count:] = 0, torch.inf
        self.calibrate(x[: _BLOCK_ROWS // 2])

    def train_step(self, x: Tensor, step: Step) -> Outcome:
        z, codes, residual = self._fit_rows(x)
        atoms, errors = self.encoder.detach(), residual.square().mean(0)
        tiers, targets, leaks = torch.zeros_like(self.groups), residual[:, None], None
        if _may_be_true(opposes := self._opposes_absorption()):
            leaks = self.options.repulsion * opposes * gradient.compute_leaks(codes, z, atoms)
            # Nesting settles which latent holds what. Kept on, correlation would bend the atoms.
            if step.progress < _NESTING_END and "nesting" not in self.options.without:
                nesting = opposes * (5 * (1 - self.progress / _NESTING_END)).clamp(0, 1)
                tiers = gradient.assign_tiers(self.rates, self.tier_shift)
                targets = gradient.compute_targets(
                    codes, residual, atoms, tiers, nesting, step.reduce
                )
        offsets = _WEIGHT_OFFSET * self.threshold.where(~self.signed, 0)[codes.columns]
        is_trainable = self.worth.isfinite()[codes.columns]
        weights = codes.with_values((codes.values - offsets) * is_trainable)
        leaks = None if leaks is None else leaks * is_trainable
        surrogate = gradient.build_surrogate_loss(self.encoder, weights, targets, tiers, z, leaks)
        surrogate = surrogate - (self.b_dec - self.b_dec.detach()) @ self._unwhiten(residual.sum(0))
        self._update_level(codes, errors.mean(), step)
        error = (errors / self.whitening.square().sum(0)).sum()
        return Outcome(codes, error, {"reconstruction": error + 2 / len(x) * surrogate})

    def constrain_weights(self, step: Step) -> None:
        self.progress.fill_(step.progress)
        self.tier_shift.fill_(step.number * _GOLDEN_RATIO % 1)
        index, remainder = divmod(step.number, ORTHONORMALIZATION_INTERVAL)
        if not remainder:
            atoms = self.encoder.detach()
            prunes = step.progress < _PRUNING_END and "pruning" not in self.options.without
            if prunes and _may_be_true(opposes := self._opposes_absorption()):
                latents = self.get_structure(), self.rates, self.signed
                is_prunable = opposes & self.worth.isfinite()
                prune_ancestors(atoms, *latents, is_prunable, index, self.precision, self.capacity)
            orthonormalize_groups(atoms, *sort_by_group(self.groups))
        self._set_level(self.level)  # a review may have changed the gates

    def read_structure(self) -> UsedLatents:
        return UsedLatents.from_mask(self.groups, self.gates.isfinite())

    def calibrate(self, x: Tensor) -> None:
        """Derive `W_dec`, and raise the thresholds to meet `l0` and to exclude noise."""
        orthonormalize_groups(self.encoder.detach(), *sort_by_group(self.groups))
        rows = self._unwhiten(self.encoder.detach())
        self.W_dec.copy_(normalize(rows))
        self.gains.copy_(rows.norm(dim=1))
        self._set_level(self.level)
        z = (x - self.b_dec) @ self.whitening
        codes = self.run_pursuit(z, self.options.rounds)[0]
        if codes.l0 > (1 + _L0_TOLERANCE) * self.l0:
            self._calibrate_threshold(z, codes.l0)
        elif self.slack > 0.5 and histogram.has_second_mode(self.activation_counts):
            sizes = codes.values[~self.signed[codes.columns]]
            raised = self.threshold.clamp(min=histogram.find_valley(sizes, float(self.level)))
            self.threshold.copy_(self.threshold.where(self.signed, raised))

    def revise(self, review: Review) -> Edit | None:
        whitens = review.progress < _WHITENING_END and "whitening" not in self.options.without
        if whitens:
            self._update_whitening(review)
        builder = DictionaryUpdateBuilder(self.state_dict(), (review.firings == 0).cpu().numpy())
        if review.progress >= max(_WHITENING_END, float(self.next_survey)):
            self._update_groups(review, builder)
        # Late in training, a new latent could only copy another.
        revives = review.progress <= _REVIVAL_END
        if revives and review.progress > _GROWTH_END:
            builder.retire(int(self.options.turnover * self.width))
        builder.is_changed |= whitens  # resets the optimizer, whose momentum is in the old basis
        active_count = self._count_active_latents(review.progress)
        if not revives:  # only the features of dissolved groups need new latents
            active_count = builder.count_required_latents()
        return builder.finish(
            lambda count: self.unexplained(review, count), active_count, self.device
        )

    def unexplained(self, review: Review, count: int) -> Tensor:
        """Sample whitened residuals. One that is too short to fire a latent gives a zero row."""
        residual = self._fit_rows(review.sample(max(2 * count, _BLOCK_ROWS)))[2]
        residual = select_worst_rows(residual, count, review.generator)
        return normalize(residual) * (residual.norm(dim=1, keepdim=True) > 1.5 * self.level)

    def _calibrate_threshold(self, z: Tensor, l0: float) -> None:
        """Search for the level at which the rows `z`, whose L0 is now `l0`, meet the target."""
        low, high = float(self.level), math.inf
        for _ in range(_CALIBRATION_ROUNDS):
            level = low * (l0 / self.l0) ** 0.7 if high == math.inf else (low + high) / 2
            self._set_level(self.level.new_tensor(level))
            l0 = self.run_pursuit(z, self.options.rounds)[0].l0
            if abs(l0 / self.l0 - 1) <= _L0_TOLERANCE:
                return
            low, high = (level, high) if l0 > self.l0 else (low, level)
        self._set_level(self.level.new_tensor(high if high < math.inf else low))

    def _unwhiten(self, z: Tensor) -> Tensor:
        return z / self.whitening.square().sum(0) @ self.whitening.T

    def _fit_rows(self, x: Tensor) -> tuple[Tensor, Codes, Tensor]:
        """Return the whitened rows, their codes for training, and the residual."""
        z = (x - self.b_dec.detach()) @ self.whitening
        # The last round changes few codes, and learning does as well without it.
        return z, *self.run_pursuit(z, max(1, self.options.rounds - 1))

    def _count_active_latents(self, progress: float) -> int:
        """Too many latents too soon would divide the frequent features among them."""
        if "growth" in self.options.without:
            return self.width
        initial = min(1, max(_INITIAL_FRACTION, 4 * self.l0 / self.width))
        return math.ceil(self.width * initial ** max(0, 1 - progress / _GROWTH_END))

    def _opposes_absorption(self) -> Tensor:
        """A parent's own entry has a cost, so after growth it needs entries to spare."""
        return (self.progress < _WHITENING_END) | (self.slack > 0.5)

    def _update_level(self, codes: Codes, noise_variance: Tensor, step: Step) -> None:
        """Move the level to the highest of what `l0`, the noise and `faintest` require."""
        sizes, level = codes.values.abs(), self.level
        rates = step.reduce(codes.count_firings() / codes.row_count)
        energies = torch.zeros_like(rates).index_add_(0, codes.columns, sizes.square())
        energies = step.reduce(energies / codes.row_count)
        self.rates.lerp_(rates, 0.05)
        self.worth.mul_(0.98).add_(energies - level**2 * rates, alpha=0.02)
        means = torch.stack([sizes.pow(3).sum() / codes.row_count, noise_variance])
        (cubes, noise), l0, energy = step.reduce(means), rates.sum(), energies.sum()

        top = (cubes / energy).nan_to_num(0).maximum(2 * level).clamp(min=1e-6)
        counts = histogram.build_histogram(sizes, level, top) / codes.row_count
        self.activation_counts.lerp_(step.reduce(counts), 0.3)
        has_floor = histogram.has_second_mode(self.activation_counts)
        chance = (2 * math.log(self.width) * noise).sqrt().minimum(top / 2)
        rms_activation = (energy / l0).nan_to_num(0).sqrt()
        floor = torch.maximum(
            self.options.noise_margin * chance * has_floor, self.options.faintest * rms_activation
        )
        required = level * (l0 / self.l0).clamp(0.5, 2) ** 0.1
        # A level among the true firings would merge features, so only `calibrate` may set one.
        is_capped = (has_floor | (self.progress < _WHITENING_END)) & (rms_activation > 0)
        capped = required.minimum(_MAX_THRESHOLD_RATIO * rms_activation).where(is_capped, required)
        self.slack.lerp_(((floor > required) | (capped < required)).float(), 0.1)
        self._set_level(capped.maximum(floor))

    def _set_level(self, level: Tensor) -> None:
        self.level.copy_(level)
        self.threshold.copy_(self.gates.clamp(min=level))

    def _update_whitening(self, review: Review) -> None:
        """Whiten the atoms, which makes them as incoherent as a linear map can.

        The covariance of the rows would shrink frequent features, and that of the residual would
        amplify them. Residuals represent the features not yet learned, with the weight of one atom
        for each dimension that they fill.
        """
        x = review.sample(2 * _BLOCK_ROWS)
        residual = normalize(self._fit_rows(x)[2]) / len(x) ** 0.5
        residual /= (residual.T @ residual).norm().clamp(min=1 / self.d_in)
        atoms = self._unwhiten(self.encoder)
        if len(used := atoms[review.firings > 0]):
            # Without this limit, each review would further shrink a subspace with many atoms.
            used = used.renorm(2, 0, float(used.norm(dim=1).median()))
        directions = torch.cat([used, self._unwhiten(residual)])
        variances, axes = torch.linalg.eigh(directions.T @ directions)
        variances = variances.clamp(min=0) / variances.mean().clamp(min=1e-30)
        # The covariance of about d atoms or fewer is mostly sampling noise.
        ridge = _WHITENING_RIDGE + 16 * max(0, self.d_in / self.width - 0.8)
        whitening = axes * (variances + ridge).rsqrt()
        scale = ((x - self.b_dec) @ whitening).square().mean().sqrt()
        self.whitening.copy_(whitening / scale.clamp(min=1e-3))
        self.encoder.copy_(normalize(atoms @ self.whitening))

    def _update_groups(self, review: Review, builder: DictionaryUpdateBuilder) -> None:
        """Schedule the next search for groups, and run this one if it is due."""
        limit = min(_MAX_SAMPLED_VALUES / self.d_in, review.samples / 6)
        row_count = min(_SAMPLED_FIRINGS * self.d_in * self.width / self.l0, limit)
        row_count = review.count_distinct(max(_MIN_SAMPLED_ROWS, int(row_count)))
        interval = max(_MIN_SEARCH_INTERVAL, min(row_count / review.samples, 1 / 6))
        is_due = self.next_survey > 0 or interval == _MIN_SEARCH_INTERVAL
        remaining_count = math.ceil((_LAST_SEARCH - review.progress) / interval)
        self.next_survey.fill_(_LAST_SEARCH - interval * (remaining_count - 1))
        if not is_due:
            return
        residual, parts = review.sample(row_count), []
        for block in residual.split(_BLOCK_ROWS):
            _, codes, block[:] = self._fit_rows(block)
            parts.append(codes)
        atoms, without = self.encoder.detach().cpu().numpy(), self.options.without
        encoded = Codes.concatenate(parts).to_scipy(), residual.cpu().numpy()
        sample = EncodedSample(*encoded, atoms, has_weak_firings=bool(self.slack <= 0.5))
        labels, is_pinned = self.groups.cpu().numpy(), self.worth.isinf().cpu().numpy()
        groups = find_groups(sample, labels, without, is_pinned)
        builder.replace_groups(groups, row_count, dissolves="refit" not in without)
        builder.merge_opposites()


def _may_be_true(flag: Tensor) -> bool:
    """Read `flag` only on the CPU. A device computes terms that it multiplies, rather than wait."""
    return not flag.is_cpu or bool(flag)
