"""Products of fp8 operands with scales."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from ..graph import Value, dtype_name
from .rules import B, refuse_if, rule


def product(b: B, out: Tensor, x: Any, y: Any, of_x: Any, of_y: Any, bias: Any) -> Value:
    refuse_if(out.itemsize == 1, "a scaled product whose result is fp8; ask for bf16, and cast it")
    scales = []
    for scale, shape in ((of_x, (out.shape[0], 1)), (of_y, (1, out.shape[1]))):
        is_single = all(size == 1 for size in scale.shape)
        refuse_if(scale.dtype != torch.float32 or not (is_single or tuple(scale.shape) == shape), "scales by blocks")
        scales.append(b.reshape(b.value(scale), () if is_single else shape))
    dtype = out.dtype if bias is None else torch.float32
    result = b.node("scaled_matmul", [b.value(x), b.value(y), *scales], dtype, out.shape, dtype=dtype_name(dtype))
    return result if bias is None else b.cast(b.elementwise("add", result, b.value(bias, dtype)), out.dtype)


@rule("_scaled_mm")
def scaled_mm(b: B, out: Tensor, x: Any, y: Any, of_x: Any, of_y: Any, bias: Any = None, *rest: Any, **_: Any) -> Value:
    refuse_if(rest and rest[0] is not None, "scale_result")
    return product(b, out, x, y, of_x, of_y, bias)


@rule("_scaled_mm_v2")
def by_recipes(b: B, out: Tensor, x: Any, y: Any, *keys: Any, **_: Any) -> Value:
    of_x, x_recipes, _, of_y, y_recipes, _, bias, _, *rest = keys
    usual = (ScalingType.TensorWise.value, ScalingType.RowWise.value)
    refuse_if(
        any(len(recipes) != 1 or recipes[0] not in usual for recipes in (x_recipes, y_recipes)), "scales by blocks"
    )
    refuse_if(rest and list(rest[0]) not in ([], [1, 0]), "this contraction_dim")
    return product(b, out, x, y, of_x[0], of_y[0], bias)
