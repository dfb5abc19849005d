"""Ops that move elements to places that are known when exporting, and those that fill a shape."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..graph import Value, spelled
from ..lowering import UNSET
from .rules import B, composed, family, refuse_if, rule


@rule("view _unsafe_view reshape flatten squeeze unsqueeze clone contiguous alias lift_fresh_copy")
def reshape(b: B, out: Tensor, x: Any, *_: Any, **__: Any) -> Value:
    same_bits = x.dtype == out.dtype or {x.dtype, out.dtype} == {torch.int8, torch.uint8}
    refuse_if(not same_bits, "a view of a tensor's bits as another dtype")
    return b.reshape(b.value(x, out.dtype), out.shape)


@rule("expand")
def expand(b: B, out: Tensor, x: Any, *_: Any, **__: Any) -> Value:
    return b.expand(b.value(x), out.shape)


@rule("copy fill")
def overwritten(b: B, out: Tensor, x: Any, source: Any, *_: Any) -> Value:
    return b.expand(b.value(source, out.dtype), out.shape)


@rule("prims::broadcast_in_dim")
def broadcast(b: B, out: Tensor, x: Any, _: Any, dims: list[int]) -> Value:
    sizes = dict(zip(dims, x.shape))
    return b.expand(b.reshape(b.value(x), [sizes.get(d, 1) for d in range(out.dim())]), out.shape)


@composed("repeat")
def repeat(x: Tensor, counts: list[int]) -> Tensor:
    x = x.reshape(*[1] * (len(counts) - x.dim()), *x.shape) if counts else x
    for dim, count in enumerate(counts):
        if count > 1:
            x = x.unsqueeze(dim).expand(*x.shape[:dim], count, *x.shape[dim:]).flatten(dim, dim + 1)
    return x


@rule("permute")
def permute(b: B, out: Tensor, x: Any, perm: list[int]) -> Value:
    return b.transpose(b.value(x), perm)


@rule("transpose t")
def swap(b: B, out: Tensor, x: Any, first: int = 0, second: int = -1) -> Value:
    perm = list(range(out.dim()))
    if perm:
        perm[first], perm[second] = perm[second], perm[first]
    return b.transpose(b.value(x), perm)


@rule("slice")
def slice_(b: B, out: Tensor, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return b.slice(b.value(x), dim, start, end, step)


@rule("select")
def select(b: B, out: Tensor, x: Any, dim: int, index: int) -> Value:
    return b.reshape(b.slice(b.value(x), dim, index, index + 1 or None), out.shape)


@rule("split split_with_sizes")
def split(b: B, out: list[Tensor], x: Any, _: Any, dim: int = 0) -> list[Any]:
    ends = itertools.accumulate(part.shape[dim] for part in out)
    return [
        b.slice(b.value(x), dim, end - part.shape[dim], end) if part.numel() else uniform("0", b, part)
        for part, end in zip(out, ends)
    ]


@rule("cat")
def concat(b: B, out: Tensor, xs: list[Any], dim: int = 0) -> Value:
    parts = [b.value(x, out.dtype) for x in xs if all(x.shape)]
    return parts[0] if len(parts) == 1 else b.node("concat", parts, out.dtype, out.shape, dim=dim)


@rule("constant_pad_nd")
def pad(b: B, out: Tensor, x: Any, amounts: list[int], value: float = 0) -> Value:
    result, fill = b.value(x), torch.tensor(value, dtype=out.dtype).item()
    for dim, before, after in zip(range(-1, -out.dim() - 1, -1), amounts[::2], amounts[1::2]):
        if max(-before, 0) + max(-after, 0) >= result.shape[dim]:
            return b.filled(fill, out.dtype, out.shape)
        result = b.slice(result, dim, max(-before, 0), result.shape[dim] + min(after, 0))
        if before > 0 or after > 0:
            ends = {"before": max(before, 0), "after": max(after, 0), "value": spelled(fill)}
            result = b.resized("pad", result, dim, out.shape[dim], **ends)
    return result


@composed("flip")
def flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


@composed("roll")
def roll(x: Tensor, shifts: list[int], dims: Any = ()) -> Tensor:
    """As slices, so that along a sharded dim only the rows that change hands are sent."""
    if not dims:
        return roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims):
        kept = -shift % x.shape[dim]
        x = torch.cat(x.split([kept, x.shape[dim] - kept], dim)[::-1], dim)
    return x


def strided_places(shape: list[int], strides: list[int], offset: int | None) -> Tensor:
    places = torch.full((), offset or 0)
    for size, stride in zip(shape, strides):
        places = places[..., None] + torch.arange(size) * stride
    return places


@family(
    "as_strided as_strided_scatter",
    **{"prims::as_strided": "as_strided", "prims::as_strided_scatter": "as_strided_scatter"},
)
def strided(op: str, b: B, out: Tensor, x: Any, *args: Any) -> Any:
    """These see memory, and so depend on the order in which PyTorch would have x there."""
    example = b.node_in_hand.all_input_nodes[0].meta["val"]
    order = sorted(range(example.dim()), key=lambda d: -example.stride(d))
    refuse_if(not example.permute(order).is_contiguous() or example.storage_offset(), f"{op} of a part of a tensor")
    x = b.transpose(b.value(x), order)
    if op == "as_strided":
        return b.traced(strided_read, x, *args)
    return b.transpose(b.traced(strided_write, x, *args), [order.index(d) for d in range(out.dim())])


def strided_read(x: Tensor, shape: list[int], strides: list[int], offset: int | None = None) -> Tensor:
    if strides == list(torch.empty(shape).stride()):
        return x.flatten().narrow(0, offset or 0, math.prod(shape)).view(shape)
    return x.flatten().index_select(0, strided_places(shape, strides, offset).flatten()).view(shape)


def strided_write(x: Tensor, source: Tensor, shape: list[int], strides: list[int], offset: int | None = None) -> Tensor:
    return x.flatten().index_copy(0, strided_places(shape, strides, offset).flatten(), source.flatten()).view(x.shape)


@composed("diagonal")
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    x = x.movedim((first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return x.flatten(-2)[..., :: x.shape[-1] + 1][..., : min(x.shape[-2:])]


@composed("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    if not source.numel():
        return x
    x = x.movedim((first, second), (-2, -1))
    width, start = x.shape[-1], max(offset, -offset * x.shape[-1])
    flat = x.flatten(-2).slice_scatter(source, -1, start, start + (source.shape[-1] - 1) * (width + 1) + 1, width + 1)
    return flat.view(x.shape).movedim((-2, -1), (first, second))


@rule("select_scatter")
def select_scatter(b: B, out: Tensor, x: Any, source: Any, dim: int, index: int) -> Any:
    row = b.reshape(b.value(source), [1 if d == dim % out.dim() else size for d, size in enumerate(out.shape)])
    return slice_scatter(b, out, x, row, dim, index, index + 1 or None)


@rule("slice_scatter")
def slice_scatter(
    b: B, out: Tensor, x: Any, source: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    places = range(out.shape[dim])[start:end:step]
    if not places:
        return x
    source = b.value(source, out.dtype)
    if len(places) == out.shape[dim]:
        return source
    if step > 1:
        return b.traced(torch.index_copy, x, dim, torch.tensor(places), source)
    return b.like("dynamic_update", b.value(x), source, places.start, dim=dim)


@family("", **dict.fromkeys(("zeros_like", "new_zeros", "zero", *UNSET), "0"), ones_like="1", new_ones="1")
def uniform(number: str, b: B, out: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.full((), int(number), dtype=out.dtype).expand(out.shape)


@rule("full_like")
def full_like(b: B, out: Tensor, x: Any, value: float, **_: Any) -> Tensor:
    return torch.full((), value, dtype=out.dtype).expand(out.shape)


@rule("arange")
def arange(b: B, out: Tensor, *numbers: Any, **_: Any) -> Any:
    """For one that cannot be folded, since its length is given at run time."""
    if not b.varies:
        return NotImplemented
    start, _end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    x = b.iota(out.shape, 0, torch.float32 if out.dtype.is_floating_point else torch.int64)
    x = x if step == 1 else b.elementwise("mul", x, step)
    return b.cast(b.elementwise("add", x, start) if start else x, out.dtype)


@rule("scalar_tensor")
def scalar_tensor(b: B, out: Tensor, number: Any, **_: Any) -> Tensor:
    """Beside a size that is given at run time, nothing is folded unless its rule does so."""
    return torch.scalar_tensor(number, dtype=out.dtype)
