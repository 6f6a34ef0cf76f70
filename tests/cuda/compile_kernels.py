"""Compiles the kernels to machine code, which needs no GPU.

python tests/cuda/compile_kernels.py [CAPABILITY [D]...]
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from manifold_sae.ops import Codes
from manifold_sae.ops.adam import AdamState
from manifold_sae.ops.codes import Capacity
from manifold_sae.ops.cuda import adam, frames, products, pursuit, select
from manifold_sae.ops.cuda import codes as sorting
from manifold_sae.ops.products import LazySparseProduct
from manifold_sae.ops.pursuit import GroupLayout
from manifold_sae.worlds import sampler_cuda
from manifold_sae.worlds.distribution import FeatureDistribution

capability, *dimensions = map(int, sys.argv[1:] or (90, 768))
compiled = set()


def compile_instead_of_launching(kernel, grid):
    def compile_for(*arguments, **settings):
        assert kernel.warmup(*arguments, grid=grid, **settings).asm["cubin"]
        compiled.add(kernel.__name__)

    return compile_for


triton.JITFunction.__getitem__ = compile_instead_of_launching
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)

ones, none, flags = torch.ones(4), torch.full((4,), -1), torch.ones(4, dtype=torch.bool)
codes = Codes.from_dense(torch.ones(4, 4))
sampler_cuda.draw_firings_with_triton(
    FeatureDistribution(ones, torch.eye(4), ones, ones, none, none, flags), none, torch.eye(4)
)
for depth in (1, 4):
    sorting._transpose(codes, codes.columns, depth)
for d in dimensions:
    x, scores = torch.ones(4, d), torch.ones(4, 16 * d)
    select._select_above(scores, scores[0])
    select._select_above(scores, scores[0], Capacity(100, none[0].clone()))
    select._select_top_per_row(scores, scores[0], 25)
    select._compute_group_norms(scores, scores[0], none, ones)
    for costs in (None, scores[0]):
        select._update_batch_threshold(scores, scores[0], costs, 25, ones[0])
    frames._orthonormalize_groups(x, none, none)
    for rank in (1, 8):
        layout = GroupLayout(none, ones, flags, rank)
        pursuit._sweep_slots(x, x, layout, none[:, None], torch.ones(4, 1, rank), 2)
    products._spmm_add_(codes, x, x)
    products._sddmm(codes.pattern, x, x)
    for shares in (ones[:1], ones):
        products._compute_nested_residuals(codes, x, x[0], x, codes.columns, shares, True)
    for matrix, dense, sparse in (
        (x, None, LazySparseProduct(codes, x)),
        (x[:, :1], x[:, :1], None),
    ):
        adam._adam_step(
            matrix, AdamState.create_zeros(matrix), dense, sparse, 0.1, (0.9, 0.9), matrix is x
        )

for module in (adam, sampler_cuda, frames, products, pursuit, select, sorting):
    for name, value in vars(module).items():
        is_own = isinstance(value, triton.JITFunction) and value.__module__ == module.__name__
        if is_own and value.fn.__annotations__["return"] is None:  # the others are subroutines
            assert name in compiled, name
