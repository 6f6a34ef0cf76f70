"""The hyperparameters of training."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from manifold_sae.core.spec import Spec


class TrainSpec(Spec):
    """The hyperparameters that all architectures share."""

    samples: PositiveInt = Field(default=2_000_000, le=10**13)
    batch_size: PositiveInt = Field(default=1024, le=2**24)
    seed: int = 0
    lr: PositiveFloat = 0.05
    """The peak learning rate: about the norm of a weight row's update. Decoder rows have norm 1."""
    warmup: float = Field(default=0.02, ge=0, le=1)
    """The fraction of training over which the learning rate rises from zero."""
    decay: float = Field(default=0.4, ge=0, le=1)
    """The final fraction of training, over which the learning rate falls to zero."""
    revise: bool = True
    """Whether the SAE may resample dead latents and make its other structural edits."""
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """The precision of the dense product that selects latents. Their values are float32."""
    # The defaults of these two are not serialized, so that earlier runs keep their identity.
    validation_fraction: float | None = Field(
        default=None, ge=0, lt=1, exclude_if=lambda fraction: fraction is None
    )
    """The fraction of stored rows held out to calibrate and score. The default depends on n."""
    exclude_outliers: bool = Field(default=True, exclude_if=bool)
    """Whether to exclude stored rows whose norm is an outlier."""

    @property
    def steps(self) -> int:
        return -(-self.samples // self.batch_size)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`: linear warmup, a constant phase, and linear decay."""
        warmup_factor = (step + 1) / max(self.warmup * self.steps, 1)
        decay_factor = (self.steps - step) / max(self.decay * self.steps, 1)
        return self.lr * min(1, warmup_factor, decay_factor)
