"""The validated configuration of one training run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field

from manifold_sae.core.spec import Spec
from manifold_sae.saes import SAE, SAESpec
from manifold_sae.sources import Source
from manifold_sae.training import TrainSpec, train
from manifold_sae.training.loggers import LoggerNames
from manifold_sae.training.run import Observer, build_sae_spec


class RunConfig(Spec):
    """A training run with all defaults resolved, so that invalid settings fail before training."""

    sae: SAESpec
    training: TrainSpec
    checkpoint_seconds: float | None = Field(
        default=None, ge=0, exclude_if=lambda seconds: seconds is None
    )
    """The checkpoint interval. It affects no result, so the run's identity excludes it."""

    @classmethod
    def from_settings(
        cls, source: Source, arch: str | type[SAE], settings: Mapping[str, Any]
    ) -> Self:
        """Validate the settings of a run, and resolve their defaults.

        Args:
            source: The training source, which supplies d and the default width and L0.
            arch: An architecture's name or class.
            settings: `width`, `l0`, and the other settings of `train`.

        Returns:
            The validated configuration.
        """
        options = dict(settings)
        training = {key: options.pop(key) for key in TrainSpec.model_fields if key in options}
        width, l0 = options.pop("width", None), options.pop("l0", None)
        fields = {"checkpoint_seconds": options.pop("checkpoint_seconds", None)}
        sae = build_sae_spec(source, arch, width, l0, options)
        return cls.parse(fields | {"sae": sae, "training": TrainSpec.parse(training)})

    def train(
        self,
        source: Source,
        out: Path,
        device: str | torch.device | None,
        progress: bool,
        observer: Observer | None = None,
        log: LoggerNames = None,
    ) -> SAE:
        """Train the configured SAE, resuming from `out` if it has a checkpoint.

        Args:
            source: The training source.
            out: The run directory.
            device: The training device, or None for the default.
            progress: Whether to show a progress bar.
            observer: A callback for each logged step.
            log: The loggers, as for `train`.

        Returns:
            The trained SAE.
        """
        sae, settings = self.sae, self.training.to_dict() | self.sae.options
        if self.checkpoint_seconds is not None:
            settings["checkpoint_seconds"] = self.checkpoint_seconds
        return train(
            source,
            sae.arch,
            sae.width,
            sae.l0,
            device=device,
            out=out,
            progress=progress,
            observer=observer,
            log=log,
            **settings,
        )
