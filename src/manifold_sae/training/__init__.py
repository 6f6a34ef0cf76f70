"""The trainer, shared by all architectures."""

from manifold_sae.training.conformance import check_sae
from manifold_sae.training.run import read_metrics, train
from manifold_sae.training.spec import TrainSpec
from manifold_sae.training.trainer import Trainer

__all__ = ["TrainSpec", "Trainer", "check_sae", "read_metrics", "train"]
