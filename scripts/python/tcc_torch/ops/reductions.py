"""Reductions, scans and sorts."""

import math
from typing import Any

import torch
from torch import Tensor

from ..graph import Value
from .rules import B, composed, family, rule, with_dim


@family("sum mean prod", amax="max", amin="min")
def reduction(op: str, b: B, out: Tensor, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    if out.dtype == torch.bool:
        op = {"sum": "max", "prod": "min"}.get(op, op)
    return b.reduce(op, b.value(x, out.dtype), dim, keepdim)


@family("", any="max", all="min", _is_any_true="max", _is_all_true="min")
def logical(op: str, b: B, out: Tensor, x: Any, dim: Any = None, keepdim: bool = False) -> Value:
    x = b.value(x, torch.bool)
    return b.cast(x if dim == [] else b.reduce(op, x, dim, keepdim), out.dtype)


@rule("var")
def variance(
    b: B, out: Tensor, x: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Value:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    correction = int(unbiased) if correction is None else correction
    count = math.prod(x.shape) // out.numel()
    if correction == int(correction) and 0 <= correction < count:
        return b.reduce("var", b.value(x), dim, keepdim, correction=int(correction))
    scale = count / (count - correction) if correction < count else math.inf
    return b.elementwise("mul", b.reduce("var", b.value(x), dim, keepdim, correction=0), scale)


@rule("var_mean")
def variance_and_mean(b: B, out: list[Tensor], x: Any, dim: Any = None, *args: Any, **keys: Any) -> list[Value]:
    mean = b.reduce("mean", b.value(x), None if isinstance(dim, bool) else dim)
    return [variance(b, out[0], x, dim, *args, **keys), b.reshape(mean, out[1].shape)]


def nonzero_power(x: Tensor, exponent: float) -> Tensor:
    """For x >= 0. Its gradient at 0 is 0, as PyTorch has it in norms, and not the NaN of their decompositions."""
    return x if exponent == 1 else torch.where(x == 0, 0, torch.where(x == 0, 1, x) ** exponent)


@composed("std")
def deviation(x: Tensor, *args: Any, **keys: Any) -> Tensor:
    return nonzero_power(torch.ops.aten.var(x.float(), *args, **keys), 0.5).to(x.dtype)


@composed("std_mean")
def deviation_and_mean(x: Tensor, *args: Any, **keys: Any) -> tuple[Tensor, Tensor]:
    spread, mean = torch.ops.aten.var_mean(x.float(), *args, **keys)
    return nonzero_power(spread, 0.5).to(x.dtype), mean.to(x.dtype)


@composed("linalg_vector_norm")
def norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    wide, dim = x.to(torch.promote_types(dtype or x.dtype, torch.float32)), dim or ()
    if math.isinf(order):
        result = (torch.amax if order > 0 else torch.amin)(wide.abs(), dim, keepdim)
    elif order == 0:
        result = (x != 0).sum(dim, keepdim)
    else:
        terms = wide * wide if order == 2 else nonzero_power(wide.abs(), order)
        result = nonzero_power(terms.sum(dim, keepdim), 1 / order)
        result = torch.where((x == 0).amax(dim, keepdim), 0, result) if order < 0 else result
    return result.to(dtype or x.dtype)


@composed("_cdist_forward")
def distances(x: Tensor, y: Tensor, order: float, *_: Any) -> Tensor:
    return norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, [-1])


@composed("_pdist_forward")
def distances_within(x: Tensor, order: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return norm(x[first] - x[second], order, [-1])


def ordered(b: B, x: Any) -> Value:
    return b.cast(with_dim(b, x), torch.uint8 if x.dtype == torch.bool else x.dtype)


@family("argmax argmin")
def extreme_index(op: str, b: B, out: Tensor, x: Any, dim: int | None = None, keepdim: bool = False) -> Value:
    x = ordered(b, x if dim is not None else b.reshape(b.value(x), [math.prod(x.shape)]))
    dim = (dim or 0) % len(x.shape)
    return b.reshape(b.node(op, [x], torch.int64, x.shape[:dim] + x.shape[dim + 1 :], dim=dim), out.shape)


@family("max min")
def extreme(op: str, b: B, out: Any, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return b.reduce(op, b.value(x))
    if not isinstance(dim, int):
        return NotImplemented
    indices = extreme_index(f"arg{op}", b, out[1], x, dim)
    return [b.reshape(b.traced(only_at, with_dim(b, x), dim, indices), out[0].shape), indices]


def only_at(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """The gradient goes to the one element, where that of a maximum would be shared among ties. Unlike a gather's, it
    fuses with its neighbours."""
    x = x.movedim(dim, -1)
    chosen = torch.arange(x.shape[-1]) == indices.reshape(*x.shape[:-1], 1)
    return (chosen & x).any(-1) if x.dtype == torch.bool else torch.where(chosen, x, 0).sum(-1, dtype=x.dtype)


@family("cumsum cumprod")
def scan(op: str, b: B, out: Tensor, x: Any, dim: int, **_: Any) -> Value:
    return b.reshape(b.like(op, with_dim(b, b.value(x, out.dtype)), dim=dim), out.shape)


@family("cummax cummin")
def running_extreme(op: str, b: B, out: list[Tensor], x: Any, dim: int) -> list[Value]:
    """Of equal elements, the last has the index."""
    x, e = ordered(b, x), b.elementwise
    best = b.like(op, x, dim=dim)
    own = e("where", e("or", e("eq", x, best), e("ne", x, x)), b.iota(x.shape, dim % len(x.shape)), 0)
    return [b.reshape(b.cast(y, z.dtype), z.shape) for y, z in zip((best, b.like("cummax", own, dim=dim)), out)]


@composed("logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """By doubling. One shift for a whole line would lose its small beginning."""
    total = x.float().reshape(x.shape or (1,)).movedim(dim, 0)
    for bit in range((len(total) - 1).bit_length()):
        total = torch.cat([total[: 1 << bit], torch.logaddexp(total[1 << bit :], total[: -(1 << bit)])])
    return total.movedim(0, dim).reshape(x.shape).to(x.dtype)


def leading(b: B, out: list[Tensor], x: Any, dim: int, descending: bool) -> list[Value]:
    """The first values in order, as many as `out` has, and their indices."""
    x, shape = ordered(b, x), out[0].shape or (1,)
    keys = {"dim": dim % len(shape), "descending": bool(descending), "size": shape[dim]}
    both = b.node("sort", [x], x.dtype, shape, **keys), b.node("argsort", [x], torch.int64, shape, **keys)
    return [b.reshape(b.cast(y, z.dtype), z.shape) for y, z in zip(both, out)]


rule("sort")(lambda b, out, x, dim=-1, descending=False, stable=None: leading(b, out, x, dim, descending))
rule("topk")(lambda b, out, x, k, dim=-1, largest=True, sorted=True: leading(b, out, x, dim, largest))


@composed("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    found = x.topk(k, dim, largest=False)
    return [y.narrow(dim, -1, 1) if keepdim else y.select(dim, -1) for y in found] if x.dim() else found


@composed("median")
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """NaN wins. That of a whole tensor shares its gradient among ties."""
    if dim is None:
        middle = median(x.flatten(), 0)[0].detach()
        return torch.where((x == middle) | x.isnan(), x, middle if not x.is_floating_point() else -math.inf).amax()
    if not x.dim():
        return x, torch.zeros((), dtype=torch.int64)
    indices = kthvalue(x, (x.shape[dim] + 1) // 2, dim, True)[1]
    indices = torch.where(x.isnan().any(dim, True), x.argmax(dim, True), indices)
    return [y if keepdim else y.squeeze(dim) for y in (x.gather(dim, indices), indices)]


@composed("searchsorted")
def searchsorted(
    sequence: Tensor, x: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    """By bisection."""
    shape, x = getattr(x, "shape", ()), torch.atleast_1d(torch.as_tensor(x))
    sequence = sequence if sorter is None else sequence.gather(-1, sorter)
    count, size = torch.zeros(x.shape, dtype=torch.int64), sequence.shape[-1]
    for bit in reversed(range(size.bit_length())):
        probe = (count + (1 << bit)).clamp(max=size)
        bound = sequence[probe - 1] if sequence.dim() == 1 else sequence.gather(-1, probe - 1)
        count = torch.where(bound > x if right or side == "right" else bound >= x, count, probe)
    return count.view(shape).to(torch.int32 if out_int32 else torch.int64)


@composed("bucketize")
def bucketize(x: Any, boundaries: Tensor, **keys: Any) -> Tensor:
    return searchsorted(boundaries, x, **keys)
