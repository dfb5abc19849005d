"""Products of rows with their groups' matrices."""

from typing import Any

import torch
from torch import Tensor

from ..graph import Value
from .rules import B, checked, composed, refuse_if, rule

# The format's op. PyTorch's own needs the rows sorted by group, which would hide from tcc where each token goes.
LIBRARY = torch.library.Library("tcc", "FRAGMENT")
LIBRARY.define("grouped_matmul(Tensor x, Tensor w, Tensor groups) -> Tensor")
LIBRARY.impl("grouped_matmul", lambda x, w, groups: (x.unsqueeze(-1) * w[groups]).sum(-2), "CompositeExplicitAutograd")


def grouped(b: B, x: Value, w: Value, groups: Value) -> Value:
    shape = (*torch.broadcast_shapes(x.shape[:-1], groups.shape), w.shape[-1])
    return b.node("grouped_matmul", [x, w, groups], w.dtype, shape)


@rule("tcc::grouped_matmul")
def by_groups(b: B, out: Tensor, x: Any, w: Any, groups: Any) -> Value:
    return grouped(b, b.value(x), b.value(w), checked(b, groups, w.shape[0], what="an expert"))


def groups_of(ends: Tensor, count: int) -> Tensor:
    """What lies past the last end is in no group, and so gives zeros where PyTorch leaves memory unset."""
    bounds = torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), count)])
    torch._assert_async((bounds[1:] >= bounds[:-1]).all(), f"the offsets must not fall, and lie in [0, {count}]")
    return (torch.arange(count, dtype=ends.dtype)[:, None] >= ends).sum(1, dtype=torch.int32)


@rule("_grouped_mm transformers::grouped_mm_fallback")
def grouped_mm(b: B, out: Tensor, x: Any, w: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Value:
    """The offsets cut x's rows if w has a matrix for each group, w's columns if x has, and k if neither has."""
    refuse_if(
        bias is not None or not x.dtype == w.dtype == out.dtype, "a grouped product with a bias, or of two dtypes"
    )
    if not all(x.shape) or not all(w.shape):
        return b.filled(0, out.dtype, out.shape)
    x, w = b.value(x), b.value(w)
    if offs is None:
        return b.node("matmul", [x, w], out.dtype, out.shape)
    groups = b.value(b.traced(groups_of, offs, x.shape[0] if len(w.shape) == 3 else w.shape[len(x.shape) - 2]))
    if len(w.shape) == 3:
        return grouped(b, x, w, groups)
    if len(x.shape) == 3:
        return b.transpose(grouped(b, b.transpose(w, [1, 0]), b.transpose(x, [0, 2, 1]), groups), [1, 0])
    # The format says this one as a weight's gradient, which does not depend on the weight.
    weight = b.like("stop_gradient", b.filled(0, out.dtype, out.shape))
    return b.node("grad", [grouped(b, b.transpose(x, [1, 0]), weight, groups), weight, w], out.dtype, out.shape)


@rule("transformers::grouped_mm_fallback_backward")
def grouped_mm_gradients(b: B, out: list[Tensor], x: Any, w: Any, offs: Any, dy: Any) -> list[Value]:
    """Under torch.compile, transformers has ops of its own for all dtypes but bf16."""
    x, w = b.transpose(b.value(x), [1, 0]), b.transpose(b.value(w), [0, 2, 1])
    return [grouped_mm(b, out[0], dy, w, offs), grouped_mm(b, out[1], x, dy, offs)]


@composed("histc")
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Routers count each group's rows with it. Equal bounds ask for the data's."""
    values = x.flatten().float() if x.is_floating_point() else x.flatten().long()
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max and x.numel():
        low, high = values.amin(), values.amax()
        torch._assert_async((high - low).isfinite(), "the range of a histogram is not finite")
        low, high = low - (low == high).to(low.dtype), high + (low == high).to(low.dtype)
    place = (values - low) * bins / (high - low) if x.is_floating_point() else (values - low) * bins // (high - low)
    hits = (place.long().clamp(max=bins - 1)[:, None] == torch.arange(bins)) & ((values >= low) & (values <= high))[
        :, None
    ]
    return hits.sum(0).to(x.dtype)
