"""Performance-critical sparse operations, each with a PyTorch reference and device kernels."""

from manifold_sae.ops import pursuit_cpu  # noqa: F401 (registers the kernel)
from manifold_sae.ops.codes import Codes, CsrIndices
from manifold_sae.ops.dense import matmul_no_grad
from manifold_sae.ops.layers import project_sparse, sparse_matmul, squared_error
from manifold_sae.ops.select import above, select_batch_topk, top_per_row

__all__ = [
    "Codes",
    "CsrIndices",
    "above",
    "matmul_no_grad",
    "project_sparse",
    "select_batch_topk",
    "sparse_matmul",
    "squared_error",
    "top_per_row",
]
