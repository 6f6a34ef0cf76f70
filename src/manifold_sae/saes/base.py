"""The base class of all SAEs: a custom encoder, one linear decoder, and groups of latents."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.extras import format_error_line
from manifold_sae.core.files import PathLike, lock_output_directory, read_document, write_document
from manifold_sae.core.html_cards import render_card
from manifold_sae.core.resources import require_memory
from manifold_sae.core.spec import Spec
from manifold_sae.core.tensors import (
    as_array,
    as_float32,
    hash_tensors,
    read_tensors,
    write_tensors,
)
from manifold_sae.ops import Codes, sparse_matmul, squared_error
from manifold_sae.ops.codes import Capacity
from manifold_sae.ops.dense import Precision
from manifold_sae.saes.hooks import Edit, Outcome, Review, Step

SPEC_FILE = "sae.json"
WEIGHTS_FILE = "sae.safetensors"
ARCHITECTURES: dict[str, type["SAE"]] = {}

_CPU_CHUNK_SIZE = 2**22  # scores per chunk, which bounds the memory of `encode`
_DEVICE_CHUNK_SIZE = 2**26


class SAESpec(Spec):
    """The architecture, dimensions and options of an SAE."""

    arch: str
    d_in: int = Field(gt=0)
    width: int = Field(gt=0)
    """The number of decoder rows."""
    l0: float | None = Field(default=None, gt=0)
    """The target mean number of nonzero code entries per row. None for some imported SAEs."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The architecture-specific settings, as defined by its `Options` class."""

    @model_validator(mode="after")
    def _validate_l0(self) -> Self:
        if self.l0 is not None and self.l0 > self.width:
            raise ValueError(f"l0={self.l0:g} cannot exceed the width, width={self.width}")
        return self

    def check_memory(self) -> None:
        """Raise `UserError` if the decoder cannot fit in the available memory."""
        operation = f"an SAE of {self.width:,} latents on {self.d_in:,} dimensions"
        require_memory(4 * self.width * self.d_in, operation)

    def build(self) -> "SAE":
        """Construct an SAE from this spec, with zero weights."""
        self.check_memory()
        return get_architecture(self.arch)(self)


def get_architecture(name: str) -> type["SAE"]:
    """Look up a registered architecture.

    Args:
        name: Its `arch`, in any letter case.

    Returns:
        The SAE subclass.
    """
    if name.lower() not in ARCHITECTURES:
        error = build_unknown_name_error("architecture", name, list_trainable_architectures())
        raise UserError(f"{error} (import a user-defined architecture first)")
    return ARCHITECTURES[name.lower()]


def list_trainable_architectures() -> list[str]:
    """Return the names of the registered architectures that can be trained."""
    return [name for name, cls in ARCHITECTURES.items() if cls.trainable]


class SAE(nn.Module):
    """The base class of all architectures.

    A subclass sets `arch` and implements `code`. Defining the class registers it.
    """

    arch: ClassVar[str]
    trainable: ClassVar[bool] = True
    l0_is_ceiling: ClassVar[bool] = False
    """Whether `l0` is an upper bound on the mean number of nonzero entries, not a target."""
    longest_review_gap: ClassVar[float] = 1.0
    """The maximum interval between calls of `revise`, as a fraction of training."""
    has_static_shapes: bool = False
    """Whether `train_step` pads its codes to `self.capacity`, reads no tensor's value but by
    `get_structure`, and is correct with an earlier `Step`. A GPU then replays it as a CUDA graph.
    It is not inherited."""
    in_input_units: ClassVar[tuple[str, ...]] = ("b_enc", "threshold")
    """Tensors that scale with the input, where present. `fold` rescales them."""
    unit_norm_parameter: ClassVar[str] = "W_dec"
    """The parameter whose rows the optimizer keeps at norm 1."""

    class Options(Spec):
        """The architecture-specific settings."""

    groups: Tensor
    input_mean: Tensor
    input_scale: Tensor

    def __init_subclass__(cls) -> None:
        cls.has_static_shapes = vars(cls).get("has_static_shapes", False)
        if "arch" in vars(cls):
            ARCHITECTURES[cls.arch.lower()] = cls
        if "groups" in vars(cls):
            getter = partial(_get_overridden_groups, vars(cls)["groups"])
            cls.groups = property(getter)  # type: ignore[assignment]

    def __init__(self, spec: SAESpec) -> None:
        super().__init__()
        self.options: Any = self.Options.parse(spec.options, f"options of '{self.arch}'")
        # Defaults are stored, so that a later change of a default cannot alter a saved SAE.
        self.spec = spec.replace(arch=self.arch, options=self.options.to_dict())
        self.metadata: dict[str, Any] = {}
        self.precision: Precision = "float32"
        self.capacity: Capacity | None = None
        self.cached_structure: Any = None
        self.W_dec = nn.Parameter(torch.zeros(spec.width, spec.d_in))
        self.b_dec = nn.Parameter(torch.zeros(spec.d_in))
        # `register_buffer` would reject a name that a subclass overrides.
        self._buffers["groups"] = torch.arange(spec.width)
        self.register_buffer("input_mean", torch.zeros(spec.d_in))
        self.register_buffer("input_scale", torch.ones(()))

    @property
    def d_in(self) -> int:
        return self.spec.d_in

    @property
    def width(self) -> int:
        return self.spec.width

    @property
    def l0(self) -> float:
        if self.spec.l0 is None:
            raise UserError(f"arch='{self.arch}' requires l0, but l0=None")
        return self.spec.l0

    @property
    def device(self) -> torch.device:
        return self.W_dec.device

    def extra_repr(self) -> str:
        return f"arch={self.arch}, d_in={self.d_in}, width={self.width}, l0={self.spec.l0}"

    def _repr_html_(self) -> str:
        is_used = self.W_dec.any(dim=1)
        group_sizes = self.groups[is_used].unique(return_counts=True)[1]
        fields = {
            "d": self.d_in,
            "width": self.width,
            "l0": self.spec.l0 and f"{'≤ ' if self.l0_is_ceiling else ''}{self.spec.l0:g}",
            "samples": self.metadata.get("samples"),
        }
        for size, count in sorted(Counter(group_sizes.tolist()).items()):
            fields["single latents" if size == 1 else f"groups of {size}"] = count
        if not is_used.all():
            fields["unused latents"] = int((~is_used).sum())
        return render_card(f"SAE: {self.arch}", fields)

    # Inference and serialization.

    def encode(self, x: Any) -> Codes:
        """Encode activations to sparse float32 codes, each row independently.

        The codes are differentiable in `x` and in the parameters. A trained or loaded SAE is
        frozen, so it records no graph unless `x` requires grad.

        Args:
            x: A tensor or array, [..., d], in the units of the user's data.

        Returns:
            The codes, [..., width].
        """
        data = x if isinstance(x, Tensor) else as_array(x, "the input")
        if not data.ndim:
            raise UserError(f"x must be an array of shape [..., d], got a 0-d {type(x).__name__}")
        self.check_width(data.shape[-1])
        chunk_size = _CPU_CHUNK_SIZE if self.device.type == "cpu" else _DEVICE_CHUNK_SIZE
        rows, chunk_rows = data.reshape(-1, self.d_in), max(256, chunk_size // self.width)
        # Converting per chunk avoids a full copy of an array of another dtype. The backward pass
        # of `split` allocates one gradient of `rows`, where that of slices allocates one for each.
        chunks = (
            rows.split(chunk_rows)
            if isinstance(rows, Tensor)
            else np.split(rows, range(chunk_rows, len(rows), chunk_rows))
        )
        codes = Codes.concatenate([self.code_rows(self._convert(c, "the input")) for c in chunks])
        if not codes.values.all():
            codes = codes.filter_entries(codes.values != 0)
        return replace(codes, leading=None if data.ndim == 2 else tuple(data.shape[:-1]))

    def decode(self, codes: Codes | Tensor) -> Tensor:
        """Compute the reconstruction `codes @ W_dec + b_dec`, differentiably.

        Args:
            codes: Sparse or dense codes, [..., width]. The zeros of dense codes get gradients too.

        Returns:
            The reconstruction, [..., d], in the units of the user's data.
        """
        codes = self._validate_codes(codes)
        if isinstance(codes, Tensor):
            return codes @ self.W_dec + self.b_dec
        decoded = sparse_matmul(codes, self.W_dec).add_(self.b_dec)
        if codes.scale is not None:
            decoded *= codes.scale[:, None]
        if codes.shift is not None:
            decoded += codes.shift[:, None]
        return decoded.reshape(*codes.shape[:-1], self.d_in)

    def decode_group(self, codes: Codes | Tensor, group: int) -> Tensor:
        """Compute one group's additive contribution to `decode`, without the bias.

        Args:
            codes: Sparse or dense codes, [..., width].
            group: A label in `groups`.

        Returns:
            The contribution, [..., d], which is zero where the group is inactive.
        """
        codes, is_member = self._validate_codes(codes), self.groups == group
        if not is_member.any():
            raise UserError(f"group={int(group)} is not a label in sae.groups")
        if isinstance(codes, Tensor):
            return codes[..., is_member] @ self.W_dec[is_member]
        codes = codes.to_input_units()
        output = sparse_matmul(codes.filter_entries(is_member[codes.columns]), self.W_dec)
        return output.reshape(*codes.shape[:-1], self.d_in)

    def forward(self, x: Any) -> Tensor:
        """Encode and decode `x`, [..., d], and return the reconstruction, [..., d]."""
        return self.decode(self.encode(x))

    def freedom(self) -> Tensor:
        """Return the free parameters per code entry of each latent, [width].

        The value is below 1 for a latent whose group is constrained to a fixed shape.
        """
        return torch.ones(self.width, device=self.device)

    def check_width(self, d: int) -> None:
        """Raise `UserError` unless the data's dimension `d` equals `d_in`."""
        if d != self.d_in:
            raise UserError(f"the SAE takes {self.d_in} dimensions, but the data has {d}")

    def check_room(self, rows: int) -> None:
        """Raise `UserError` if the codes of `rows` rows cannot fit in the available memory."""
        # An entry takes at least 8 bytes, and `l0` may be only a ceiling.
        require_memory(8 * rows * (self.spec.l0 or 1) / 4, f"holding the codes of {rows:,} rows")

    def grouping(self, groups: Any = None) -> Tensor:
        """Validate group labels and move them to the CPU.

        Args:
            groups: Integer labels, [width]. By default, `self.groups`.

        Returns:
            The labels as a tensor, [width].
        """
        labels = torch.as_tensor(self.groups if groups is None else groups).cpu()
        return _validate_groups(labels, self.width, "groups")

    def _convert(self, data: Any, name: str) -> Tensor:
        """Validate `data` and move it to the SAE's device as float32, preserving its graph."""
        converted = as_float32(data, name)
        return (data.float() if _records_gradient(data) else converted).to(self.device)

    def _validate_codes(self, codes: Codes | Tensor) -> Codes | Tensor:
        """Return sparse codes, or else a dense tensor whose zeros need gradients."""
        if not isinstance(codes, Codes):
            dense = self._convert(codes, "the codes")
            codes = dense if _records_gradient(dense) else Codes.from_dense(dense)
        if codes.shape[-1] != self.width:
            raise UserError(
                f"codes.width={codes.shape[-1]} does not match the SAE's width={self.width}"
            )
        return codes

    def save(self, path: PathLike) -> None:
        """Save the spec, metadata and weights.

        Args:
            path: A directory that is new, is empty, or holds an identical SAE.
        """
        with lock_output_directory(
            path, "sae", self._build_document() | {"digest": hash_tensors(self.state_dict())}
        ) as directory:
            write_tensors(directory / WEIGHTS_FILE, self.state_dict())

    def write_into(self, folder: Path) -> None:
        """Write the SAE to `folder`, which the caller has locked, replacing earlier files."""
        write_tensors(folder / WEIGHTS_FILE, self.state_dict())
        write_document(folder / SPEC_FILE, "sae", self._build_document())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}groups"] = self.groups  # an override replaces the buffer

    def _build_document(self) -> dict[str, Any]:
        return {"spec": self.spec.to_dict(), "metadata": self.metadata}

    # Hooks for subclasses.

    def code(self, u: Tensor) -> Codes:
        """Compute the codes for inference. No row's code may depend on another row.

        Args:
            u: The centered input x − b_dec, [n, d].

        Returns:
            The codes, [n, width].
        """
        raise NotImplementedError

    def code_rows(self, x: Tensor) -> Codes:
        """Apply `code` to uncentered rows, [n, d]. Override it to change the preprocessing."""
        return self.code(x - self.b_dec)

    def training_code(self, u: Tensor, step: Step) -> Codes:
        """Compute the codes for training. By default, call `code`.

        Args:
            u: The centered input x − b_dec, [n, d].
            step: The current training step.

        Returns:
            The codes, [n, width], with gradients.
        """
        return self.code(u)

    def read_structure(self) -> Any:
        """Read the values that set a step's shapes, which only `revise` may change."""

    def get_structure(self) -> Any:
        """Return the result of `read_structure`, which is cached in a step with static shapes."""
        return self.read_structure() if self.cached_structure is None else self.cached_structure

    def constrain_weights(self, step: Step) -> None:
        """Project the weights onto the architecture's constraints, before each `train_step`."""

    def train_step(self, x: Tensor, step: Step) -> Outcome:
        """Run the forward pass on one training batch.

        Args:
            x: The batch, [n, d], normalized to mean 0 and mean variance 1.
            step: The current training step.

        Returns:
            The codes, the reconstruction error and the named loss terms.
        """
        codes = self.training_code(x - self.b_dec.detach(), step)
        loss, error = squared_error(codes, self.W_dec, self.b_dec, x)
        return Outcome(codes, error, {"reconstruction": loss})

    def initialise(self, x: Tensor, generator: torch.Generator) -> None:
        """Initialize the weights with random unit directions, and calibrate them.

        Args:
            x: A sample of the normalized data, [n, d].
            generator: The random number generator, on the CPU.
        """
        directions = torch.randn(self.width, self.d_in, generator=generator)
        rows = self.fresh_rows(nn.functional.normalize(directions).to(self.device))
        for name, values in rows.items():
            getattr(self, name).copy_(values)
        self.calibrate(x)

    def fresh_rows(self, directions: Tensor) -> dict[str, Tensor]:
        """Build the initial values of new latents.

        Args:
            directions: Unit decoder directions, [count, d].

        Returns:
            The `count` new rows of each per-latent tensor, by name.
        """
        return {"W_dec": directions}

    def calibrate(self, x: Tensor) -> None:
        """Set any inference threshold, so that `code` reaches the requested `l0` on `x`, [n, d]."""

    def revise(self, review: Review) -> Edit | None:
        """Propose a structural update. By default, resample dead latents from the residuals.

        Args:
            review: Firing rates since the previous call, and access to new samples.

        Returns:
            The update for the trainer to apply, or None for no change.
        """
        dead = (review.firings == 0).nonzero()[:, 0]
        if not len(dead):
            return None
        return Edit(dead, self.fresh_rows(self.unexplained(review, len(dead))))

    def unexplained(self, review: Review, count: int) -> Tensor:
        """Sample unit directions for new latents from the residuals, [count, d]."""
        x = review.sample(max(2 * count, 2048))
        return nn.functional.normalize(select_worst_rows(x - self(x), count, review.generator))

    @classmethod
    def build_stored(cls, spec: SAESpec, tensor_names: Collection[str]) -> "SAE":
        """Construct the SAE that holds a file's tensors. Override it if their names changed."""
        return spec.build()

    def migrate_checkpoint(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert a checkpoint's tensors to the current names. Override it if they changed."""
        return tensors

    @torch.no_grad()
    def fold(self, mean: Tensor, scale: float) -> None:
        """Fold the input normalization (x − mean) / scale into the weights, in place.

        Args:
            mean: The mean of the raw data, [d].
            scale: The scalar that divided the centered data in training.
        """
        for name in self.in_input_units:
            if hasattr(self, name):
                getattr(self, name).mul_(scale)
        self.b_dec.mul_(scale).add_(mean)
        self.input_mean.copy_(mean)
        self.input_scale.fill_(scale)


def select_worst_rows(residual: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Sample `count` rows of `residual`, with probability proportional to norm⁴."""
    weights = residual.square().sum(1).square().cpu() + 1e-20
    return residual[torch.multinomial(weights, count, generator=generator).to(residual.device)]


def _records_gradient(data: Any) -> bool:
    return isinstance(data, Tensor) and data.requires_grad and torch.is_grad_enabled()


def _get_overridden_groups(override: Any, sae: SAE) -> Tensor:
    """Evaluate a subclass's `groups` (a property, a method or a constant) on the SAE's device."""
    value = override.__get__(sae) if hasattr(override, "__get__") else override
    labels = torch.as_tensor(value() if callable(value) else value, device=sae.device)
    return _validate_groups(labels, sae.width, f"groups of '{sae.arch}'").long()


def _validate_groups(labels: Tensor, width: int, name: str) -> Tensor:
    if labels.shape != (width,) or labels.is_floating_point():
        raise UserError(
            f"{name} must be {width} integers, one per latent; "
            f"got shape={tuple(labels.shape)}, dtype={labels.dtype}"
        )
    return labels


def read_sae(directory: Path) -> SAE:
    """Load an SAE in this package's format.

    Args:
        directory: A directory with `sae.json` and `sae.safetensors`.

    Returns:
        The SAE, in evaluation mode.
    """
    document = read_document(directory / SPEC_FILE, "sae")
    spec = SAESpec.parse(document.get("spec", {}), directory / SPEC_FILE)
    spec.check_memory()
    architecture, tensors = get_architecture(spec.arch), read_tensors(directory / WEIGHTS_FILE)
    sae = architecture.build_stored(spec, tensors.keys())
    sae.metadata = document.get("metadata", {})
    return load_weights(sae, tensors, directory, SPEC_FILE)


def load_weights(sae: SAE, state: dict[str, Tensor], directory: Path, spec_file: str) -> SAE:
    """Load a state dict into an SAE, and disable its gradients.

    Args:
        sae: The SAE to modify.
        state: The tensors, by name.
        directory: The origin of `state`, for the error message.
        spec_file: The file that specified `sae`, for the error message.

    Returns:
        `sae`, in evaluation mode.
    """
    try:
        sae.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(
            f"{directory}: the weights do not fit {spec_file}: {format_error_line(error)}"
        ) from None
    return sae.requires_grad_(False).eval()
