"""Activation statistics and candidate groups of latents, shared by the SAEs and by discovery."""

from manifold_sae.grouping.statistics import ActivationStatistics

__all__ = ["ActivationStatistics"]
