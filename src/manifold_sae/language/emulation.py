"""Matrix products of bfloat16 tensors on a CPU that has no instructions for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


def lacks_bfloat16_products(device: torch.device) -> bool:
    return device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Float32Products(TorchDispatchMode):
    """Compute bfloat16 products in float32 and round the result, as the instructions would.

    Without oneDNN's kernels, PyTorch's own are 7 to 50 times slower than float32.
    """

    def __torch_dispatch__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        if function in _PRODUCTS and arguments[0].dtype == torch.bfloat16:
            return function(*(each.float() for each in arguments), **keywords or {}).bfloat16()
        return function(*arguments, **keywords or {})
