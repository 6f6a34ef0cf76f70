"""Scores of an SAE against a world's ground truth, or on any activations."""

from manifold_sae.evaluation.evaluate import Examination, compute_scores, examine
from manifold_sae.evaluation.scores import Scores

__all__ = ["Examination", "Scores", "compute_scores", "examine"]
