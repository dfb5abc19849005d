"""The ops of autograd's own backward graphs that PyTorch does not decompose. tcc differentiates their forward ops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..graph import Value
from ..lowering import RULES
from .attention import scaled_dot_product
from .indexing import bags
from .rules import B, composed, rule

aten = torch.ops.aten


def gradients(b: B, dy: Any, forward: Callable[..., Any], xs: Sequence[Any], *rest: Any) -> list[Value]:
    """Of forward(*xs, *rest). Each x is cut off from the others, which it may equal or depend on."""
    apart: list[Value] = []
    for x in xs:
        apart.append(b.like("stop_gradient", b.value(x)))
        while apart[-1] in apart[:-1]:
            apart[-1] = b.like("stop_gradient", apart[-1])
    y = b.value(forward(*apart, *rest))
    return [b.node("grad", [y, x, b.value(dy)], x.dtype, x.shape) for x in apart]


@rule("convolution_backward")
def convolution(b: B, out: list[Any], dy: Any, x: Any, w: Any, _: Any, *keys: Any) -> list[Value | None]:
    dx, dw = gradients(b, dy, partial(b.traced, aten.convolution.default), (x, w), None, *keys[:6])
    db = b.reduce("sum", b.value(dy), [0, *range(2, len(dy.shape))])
    return [result if wanted else None for result, wanted in zip((dx, dw, db), keys[6])]


def of_adaptive_pool(forward: Any, dims: int) -> Callable[..., Value]:
    return lambda b, out, dy, x: gradients(b, dy, partial(b.traced, forward), [x], list(dy.shape[-dims:]))[0]


def of_upsampling(forward: Any) -> Callable[..., Value]:
    """It is linear, so any operand serves."""
    return lambda b, out, dy, size, shape, *keys: gradients(
        b, dy, partial(b.traced, forward), [b.filled(0, out.dtype, shape)], size, *keys
    )[0]


def of_same_keys(forward: Any) -> Callable[..., Value]:
    """Where the backward op has the forward op's arguments."""
    return lambda b, out, dy, x, *keys: gradients(b, dy, partial(b.traced, forward), [x], *keys)[0]


def of_sampling(forward: Any) -> Callable[..., list[Value | None]]:
    def both(b: B, out: list[Any], dy: Any, x: Any, grid: Any, *keys: Any) -> list[Value | None]:
        found = gradients(b, dy, partial(b.traced, forward), [x, grid], *keys[:3])
        return [None if like is None else dx for dx, like in zip(found, out)]

    return both


def to_winners(dims: int, dy: Tensor, x: Tensor, *keys: Any) -> Tensor:
    """Of a max pool, whose last argument says where each maximum was."""
    return torch.zeros_like(x).flatten(-dims).scatter_add(-1, keys[-1].flatten(-dims), dy.flatten(-dims)).view(x.shape)


for dims in (1, 2, 3):
    RULES[f"replication_pad{dims}d_backward"] = of_same_keys(getattr(aten, f"replication_pad{dims}d").default)
for dims in (2, 3):
    RULES[f"avg_pool{dims}d_backward"] = of_same_keys(getattr(aten, f"avg_pool{dims}d").default)
    name = f"_adaptive_avg_pool{dims}d"
    RULES[f"{name}_backward"] = of_adaptive_pool(getattr(aten, name).default, dims)
    RULES[f"grid_sampler_{dims}d_backward"] = of_sampling(getattr(aten, f"grid_sampler_{dims}d").default)
    composed(f"adaptive_max_pool{dims}d_backward fractional_max_pool{dims}d_backward")(partial(to_winners, dims))
composed("max_pool3d_with_indices_backward")(partial(to_winners, 3))
RULES["hardshrink_backward"] = of_same_keys(aten.hardshrink.default)
UPSAMPLINGS = [f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")]
UPSAMPLINGS += [f"{kind}{dims}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)]
UPSAMPLINGS += [f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic", "lanczos")]
for name in UPSAMPLINGS:
    RULES[f"{name}_backward"] = of_upsampling(getattr(aten, name).default)


@rule("_cdist_backward")
def distances(b: B, out: Tensor, dy: Any, x: Any, y: Any, order: float, _: Any) -> Value:
    x = b.expand(b.value(x), out.shape)
    return gradients(b, dy, partial(b.traced, aten._cdist_forward.default), [x], y, order, 2)[0]


@rule("masked_scatter_backward")
def masked_source(b: B, out: Tensor, dy: Any, mask: Any, shape: list[int]) -> Value:
    scattered = partial(b.traced, aten.masked_scatter.default, b.filled(0, out.dtype, dy.shape), mask)
    return gradients(b, dy, scattered, [b.filled(0, out.dtype, shape)])[0]


@rule("_weight_norm_interface_backward")
def weight_norm(b: B, out: list[Tensor], dy: Any, v: Any, g: Any, _: Any, dim: int) -> list[Value]:
    return gradients(b, dy, lambda *xs: b.traced(aten._weight_norm_interface.default, *xs, dim)[0], [v, g])


def plain_bags(table: Tensor, indices: Tensor, offsets: Tensor, *keys: Any) -> tuple[Tensor | None, ...]:
    """torch.embedding_bag, for AOTAutograd to trace. Its own backward needs results that depend on the device."""
    shape = [offsets.shape[0] - keys[4], table.shape[1]]
    with torch.device(table.device):
        return bags(shape, table, indices, offsets, *keys), None, None, None


# AOTAutograd would turn attention into the ops of one of PyTorch's kernels. These two keep it whole.
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    grouped = k.shape[-3] != q.shape[-3] or v.shape[-3] != q.shape[-3]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def attend_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, learnt: bool
) -> list[Tensor]:
    """With `learnt`, the mask has a gradient too."""
    xs = (q, k, v, mask)
    backward = torch.func.vjp(lambda q, k, v, mask=mask: attend(q, k, v, mask, causal, scale), *xs[: 3 + learnt])[1]
    return [torch.empty_like(x).copy_(dx) for x, dx in zip(xs, backward(dy)) if x is not None]


def by_tokens(q: Tensor, _: Tensor, v: Tensor, *__: Any) -> Tensor:
    """The result lies as the next linear reads it."""
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


def save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.keys = inputs[4:]


def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    found = attention_backward(dy, *ctx.saved_tensors, *ctx.keys, ctx.needs_input_grad[3])
    return (*found, None, None, None)[:6]


attention = torch.library.custom_op("tcc::attention", attend, mutates_args=())
attention_backward = torch.library.custom_op("tcc::attention_backward", attend_backward, mutates_args=())
attention.register_fake(by_tokens)
attention_backward.register_fake(lambda dy, *args: [torch.empty_like(x) for x in args[: 3 + args[-1]]])
attention.register_autograd(backward, setup_context=save)


@rule("tcc::attention")
def attended(b: B, out: Tensor, q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float | None) -> Any:
    return scaled_dot_product(b, out, q, k, v, mask, 0, causal, scale, True)


@rule("tcc::attention_backward")
def attention_gradients(b: B, out: list[Tensor], dy: Any, *args: Any) -> list[Value]:
    like = torch.empty(dy.shape, dtype=dy.dtype, device="meta")
    return gradients(b, dy, partial(attended, b, like), args[: len(out)], *args[len(out) : -1])


def whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """scaled_dot_product_attention, for AOTAutograd to trace."""
    tensors = [query, key, value, attn_mask]
    is_usual = query.dim() == key.dim() == value.dim() == 4 and query.shape[0] == key.shape[0] == value.shape[0]
    is_usual = is_usual and (enable_gqa or query.shape[1] == key.shape[1] == value.shape[1])
    if dropout_p or not is_usual:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        tensors = [x.to(dtype) if x is not None and x.is_floating_point() else x for x in tensors]
    result: Tensor = attention(*tensors, is_causal, None if scale is None else float(scale))
    return result
