"""Import and export of other libraries' SAEs."""

from manifold_sae.interop.adapter import adapt
from manifold_sae.interop.export import export_sae
from manifold_sae.interop.loading import load_sae

__all__ = ["adapt", "export_sae", "load_sae"]
