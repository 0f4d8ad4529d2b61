"""bfloat16 products through float32, for CPUs on which torch would take minutes."""

import functools
from typing import Any

import torch
from torch import Tensor

# So small that the float32 copies do not show in a step's memory.
_TILE = 256
# For fewer rows, converting the weights takes longer than torch's own loop.
_LEAST_ROWS = 4


@functools.cache  # the override lasts for as long as its library does
def install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for name in "mm", "mm.out":
            original = torch.library.get_kernel(f"aten::{name}", "CPU")
            kernel = functools.partial(_multiply, original)
            library.impl(name, kernel, "CPU", with_keyset=True)
    return library


def _multiply(original: Any, keys: Any, a: Tensor, b: Tensor, **out: Tensor) -> Tensor:
    if a.dtype != torch.bfloat16 or len(a) < _LEAST_ROWS:
        return original.call_boxed(keys, a, b, **out)
    product = out["out"] if out else a.new_empty(len(a), b.shape[1])
    for rows, product_rows in zip(a.split(_TILE), product.split(_TILE), strict=True):
        exact = rows.float()
        tiles = zip(b.split(_TILE, 1), product_rows.split(_TILE, 1), strict=True)
        for columns, tile in tiles:
            tile.copy_(exact @ columns.float())
    return product
