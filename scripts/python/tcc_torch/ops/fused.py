"""Ops that PyTorch has only to save launches, and does not decompose: those on lists, and its encoder's fast path."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lowering import RULES, is_tensor
from .rules import B, composed

# Where the op on one tensor is not PyTorch's of the same name.
ON_ONE: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, y, z, value=1: x + value * (y / z),
    "addcmul": lambda x, y, z, value=1: x + value * (y * z),
    "copy": lambda x, source, *_: torch.ops.aten.copy(x, source),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
    "zero": torch.zeros_like,
}


def for_each(function: Callable[..., Any], b: B, out: list[Tensor], *args: Any, **kwargs: Any) -> list[Any]:
    if len(args) == 4 and is_tensor(args[3]):  # addcmul and addcdiv take a tensor of one number for each
        args = (*args[:3], b.traced(torch.unbind, args[3]))
    each = ([x[i] if isinstance(x, list | tuple) else x for x in args] for i in range(len(out)))
    return [b.traced(function, *own, **kwargs) for own in each]


for name in {name.removeprefix("_foreach_").rstrip("_") for name in dir(torch) if name.startswith("_foreach_")}:
    if on_one := ON_ONE.get(name) or getattr(torch, name, None):
        RULES[f"_foreach_{name}"] = partial(for_each, on_one)


@composed("_native_multi_head_attention")
def multi_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    size: int,
    heads: int,
    w_in: Tensor,
    b_in: Tensor,
    w_out: Tensor,
    b_out: Tensor,
    mask: Tensor | None = None,
    gives_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Whatever is not zero in the mask hides a key. That of type 1 is [batch, keys]."""
    parts = zip((q, k, v), w_in.chunk(3), b_in.chunk(3))
    q, k, v = (F.linear(*part).unflatten(2, (heads, size // heads)).transpose(1, 2) for part in parts)
    scores = q @ k.mT * (size // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    y = F.linear((weights @ v).transpose(1, 2).flatten(2), w_out, b_out)
    return y, (weights.mean(1) if averages else weights) if gives_weights else None


@composed("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, size: int, *args: Any) -> Tensor:
    (is_gelu, norms_first, eps), weights = args[5:8], args[8:16]
    mask, mask_type = (*args[16:], None, None)[:2]
    attention: Any = (size, *args[:5], mask, False, False, mask_type)
    blocks: list[Callable[[Tensor], Tensor]] = [
        lambda y: multi_head(y, y, y, *attention)[0],
        lambda y: F.linear((F.gelu if is_gelu else F.relu)(F.linear(y, *weights[4:6])), *weights[6:]),
    ]
    for block, weight, bias in zip(blocks, weights[:4:2], weights[1:4:2]):
        norm = partial(F.layer_norm, normalized_shape=[size], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x
