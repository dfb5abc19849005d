"""Ops on sliding windows, in any number of dims: convolutions, pools and antialiased resizing."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import Value
from .rules import B, composed, family, refuse_if, rule


class Window(NamedTuple):
    """How a window slides along one dim."""

    size: int
    stride: int
    dilation: int = 1
    padding: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, length: int, ceil_mode: bool = False) -> int:
        room = length + 2 * self.padding - self.span
        return room // self.stride + 1 + bool(ceil_mode and room % self.stride and self.starts_inside(room, length))

    def starts_inside(self, room: int, length: int) -> bool:
        return (room // self.stride + 1) * self.stride < length + self.padding

    def reach(self, places: int) -> int:
        return (places - 1) * self.stride + self.span


def windows_of(dims: int, *lists: Any) -> list[Window]:
    """From ATen's lists, in which one number may serve all dims."""
    lists = tuple([x] if isinstance(x, int) else x for x in lists)
    return [Window(*(x[d % len(x)] for x in lists)) for d in range(dims)]


def padded(x: Tensor, dim: int, before: int, length: int, value: float = 0) -> Tensor:
    """Padded or cut to that length."""
    after = length - before - x.shape[dim]
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim) + [before, after], value) if before or after else x


def unfolded(x: Tensor, dim: int, window: Window, places: int, value: float = 0) -> Tensor:
    """The dim becomes two: [window.size, places]. Copies of the dim, laid end to end and read in rows that are longer
    by the dilation, each begin one tap later. These are all views, so a kernel reads x itself, and the gradient is a
    short sum for each element of x."""
    size, stride, dilation, padding = window
    if dilation == 1 and size <= stride:
        rows = torch.unflatten(padded(x, dim, padding, places * stride, value), dim, (places, stride))
        return rows.narrow(dim + 1, 0, size).transpose(dim, dim + 1)
    length = window.reach(places)
    x = padded(x, dim, padding, length, value)
    copies = x.unsqueeze(dim).expand(*x.shape[:dim], size, *x.shape[dim:]).flatten(dim, dim + 1)
    rows = torch.unflatten(padded(copies, dim, 0, size * (length + dilation)), dim, (size, length + dilation))
    return rows[(slice(None),) * (dim + 1) + (slice(0, (places - 1) * stride + 1, stride),)]


def folded(x: Tensor, dim: int, window: Window, length: int) -> Tensor:
    """The transpose of that: two dims become one, in which overlapping windows are added."""
    size, stride, dilation, padding = window
    reach = window.reach(x.shape[dim + 1])
    spaced = padded(x.unsqueeze(dim + 2), dim + 2, 0, stride).flatten(dim + 1, dim + 2)
    rows = padded(spaced, dim + 1, 0, reach + dilation).flatten(dim, dim + 1)
    total = padded(rows, dim, 0, size * reach).unflatten(dim, (size, reach)).sum(dim)
    return padded(total, dim, -padding, length)


@composed("unfold")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x[None]
    window, dim = Window(size, step), dim % x.dim()
    return unfolded(x, dim, window, window.places(x.shape[dim])).movedim(dim, -1)


def columns(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """[batch, channels, ...] as [batch, channels * taps, places]."""
    count = len(windows)
    for dim in reversed(range(count)):
        x = unfolded(x, 2 + dim, windows[dim], windows[dim].places(x.shape[2 + dim]))
    x = x.permute(0, 1, *range(2, x.dim(), 2), *range(3, x.dim(), 2))
    return x.flatten(2 + count).flatten(1, 1 + count)


def from_columns(x: Tensor, windows: Sequence[Window], places: Sequence[int], lengths: Sequence[int]) -> Tensor:
    count = len(windows)
    x = x.view(-1, *(window.size for window in windows), *places)
    x = x.permute(0, *(1 + dim + half for dim in range(count) for half in (0, count)))
    for dim in range(count):
        x = folded(x, 1 + dim, windows[dim], lengths[dim])
    return x


@composed("im2col")
def im2col(x: Tensor, size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    result = columns(x.reshape(-1, *x.shape[-3:]), windows_of(2, size, stride, dilation, padding))
    return result.view(*x.shape[:-3], *result.shape[1:])


@composed("col2im")
def col2im(x: Tensor, shape: list[int], size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    windows = windows_of(2, size, stride, dilation, padding)
    places = [window.places(length) for window, length in zip(windows, shape)]
    return from_columns(x, windows, places, shape).view(*x.shape[:-2], -1, *shape)


def grouped_product(b: B, w: Value, x: Value, groups: int) -> Value:
    """w [groups, N, K] by x [batch, groups * K, places], as [batch, groups, N, places]."""
    (_, outputs, depth), (batch, _, places) = w.shape, x.shape
    return b.node(
        "matmul", [w, b.reshape(x, (batch, groups, depth, places))], x.dtype, (batch, groups, outputs, places)
    )


def depthwise(x: Tensor, w: Tensor, windows: Sequence[Window]) -> Tensor:
    """A channel's few taps are no work for a matmul."""
    taps = torch.unflatten(columns(x, windows), 1, (x.shape[1], 1, -1))
    return (taps.float() * w.view(x.shape[1], -1, taps.shape[3], 1).float()).sum(3).to(x.dtype)


@rule("convolution _convolution")
def convolution(b: B, out: Tensor, x: Any, w: Any, bias: Any, *keys: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = keys[:6]
    windows = windows_of(out.dim() - 2, w.shape[2:], stride, dilation, padding)
    w, (channels, *lengths) = b.value(w), out.shape[1:]
    if transposed:
        w = b.transpose(b.reshape(w, (groups, w.shape[0] // groups, math.prod(w.shape[1:]))), [0, 2, 1])
        taps = grouped_product(b, w, b.reshape(b.value(x), (*x.shape[:2], math.prod(x.shape[2:]))), groups)
        result = b.traced(from_columns, taps, windows, x.shape[2:], lengths)
    elif groups == 1 and all(1 < window.size == window.stride for window in windows):  # a patch embedding
        patches = b.transpose(b.traced(columns, x, windows), [0, 2, 1])
        args = [patches, b.reshape(w, (channels, patches.shape[2]))] + ([] if bias is None else [b.value(bias)])
        result = b.node("linear", args, out.dtype, (*patches.shape[:2], channels))
        return b.reshape(b.transpose(result, [0, 2, 1]), out.shape)
    elif 1 < groups == x.shape[1]:
        result = b.traced(depthwise, x, w, windows)
    else:
        w = b.reshape(w, (groups, channels // groups, math.prod(w.shape[1:])))
        result = grouped_product(b, w, b.traced(columns, x, windows), groups)
    result = b.reshape(result, out.shape)
    return (
        result
        if bias is None
        else b.elementwise("add", result, b.reshape(b.value(bias), (channels, *[1] * len(lengths))))
    )


def average(
    dims: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    total, counts = x.float(), torch.ones(())
    for dim, window in enumerate(windows_of(dims, size, stride or size, 1, padding), x.dim() - dims):
        length, margin = x.shape[dim], window.padding * counts_padding
        places = window.places(length, ceil_mode)
        starts = torch.arange(places) * window.stride - window.padding
        counts = counts[..., None] * ((starts + window.size).clamp(max=length + margin) - starts.clamp(min=-margin))
        total = unfolded(total, dim, window, places).sum(dim)
    return (total / (divisor or counts)).to(x.dtype)


def greatest(x: Tensor, dims: int, taps_of: Any) -> tuple[Tensor, Tensor]:
    """Dim by dim, from the last, so that of equal elements the first wins. `taps_of` gives [taps, places] for a dim."""
    indices = torch.arange(math.prod(x.shape[-dims:])).view(x.shape[-dims:]).expand(x.shape)
    for dim in reversed(range(x.dim() - dims, x.dim())):
        x, tap = taps_of(x, dim, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min).max(dim)
        choices = taps_of(indices, dim, -1)
        tap = torch.maximum(tap, (choices >= 0).max(dim).indices)  # the padding never wins
        indices = torch.where(torch.arange(choices.shape[dim]) == tap[..., None], choices.movedim(dim, -1), 0).sum(-1)
    return x, indices


def maximum(
    dims: int, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: Any = False
) -> Any:
    windows = windows_of(dims, size, stride or size, dilation, padding)

    def taps_of(y: Tensor, dim: int, value: float) -> Tensor:
        window = windows[dim - y.dim()]
        return unfolded(y, dim, window, window.places(y.shape[dim], ceil), value)

    return greatest(x, dims, taps_of)


def adaptive_taps(x: Tensor, dim: int, places: int, value: float) -> tuple[Tensor, Tensor]:
    """[taps, places] for the dim, with `value` after a window's end; and the windows' sizes."""
    length, place = x.shape[dim], torch.arange(places)
    starts, ends = place * length // places, ((place + 1) * length + places - 1) // places
    if length % places == 0:
        return unfolded(x, dim, Window(length // places, length // places), places), ends - starts
    taps = starts + torch.arange(length // places + 2)[:, None]
    taken = padded(x, dim, 0, length + 1, value)[(slice(None),) * dim + (torch.where(taps < ends, taps, length),)]
    return taken, ends - starts


def adaptive_average(dims: int, x: Tensor, shape: list[int]) -> Tensor:
    total, counts = x.float(), torch.ones(())
    for dim, places in enumerate(shape, x.dim() - dims):
        taps, sizes = adaptive_taps(total, dim, places, 0)
        total, counts = taps.sum(dim), counts[..., None] * sizes
    return (total / counts).to(x.dtype)


def adaptive_maximum(dims: int, x: Tensor, shape: list[int]) -> Any:
    return greatest(x, dims, lambda y, dim, value: adaptive_taps(y, dim, shape[dim - y.dim()], value)[0])


def fractional_maximum(dims: int, x: Tensor, size: list[int], shape: list[int], samples: Tensor) -> Any:
    """Each channel's windows start where its samples put them. Those of two dims are in reverse order."""

    def taps_of(y: Tensor, dim: int, _: float) -> Tensor:
        own, last = dim - y.dim(), y.shape[dim] - size[dim - y.dim()]
        sample = samples[..., -1 - own if dims == 2 else own].reshape(*y.shape[:-dims], *[1] * (dims + 1))
        place, tap = (torch.arange(n).view(-1, *[1] * (more - own)) for n, more in ((shape[own], -1), (size[own], 0)))
        pace = (torch.tensor(last, dtype=torch.float32) / max(shape[own] - 1, 1)).to(samples.dtype)
        starts = torch.where(place == shape[own] - 1, last, ((place + sample) * pace).long() - (sample * pace).long())
        chosen = (starts + tap).expand(*y.shape[:dim], size[own], shape[own], *y.shape[dim + 1 :])
        return y.gather(dim, chosen.flatten(dim, dim + 1)).view(chosen.shape)

    return greatest(x, dims, taps_of)


@composed("max_unpool2d max_unpool3d")
def unpooled(x: Tensor, indices: Tensor, shape: list[int], *_: Any) -> Tensor:
    """Where windows overlap, indices repeat. PyTorch then writes one value, but gives each the gradient."""
    x, indices = x.flatten(-len(shape)), indices.flatten(-len(shape))
    zeros = x.new_zeros(*x.shape[:-1], math.prod(shape))
    nothing = zeros.scatter_add(-1, indices, torch.where(x.isfinite(), x.detach() - x, 0))
    return (zeros.scatter(-1, indices, x.detach()) - nothing).view(*x.shape[:-1], *shape)


@rule("upsample_bilinear2d upsample_bicubic2d")
def interpolated(b: B, out: Tensor, *_: Any, **__: Any) -> Any:
    refuse_if(not out.is_floating_point(), "the rounding of interpolated integers; cast them to floats")
    return NotImplemented


@family("_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa")
def antialiased(op: str, b: B, out: Tensor, x: Any, size: Any, align_corners: bool, *scales: Any) -> Any:
    """Along each dim, a result weighs a few neighbours. PyTorch shows the weights when it resizes an identity."""
    interpolated(b, out)
    scales = (*(scales[0] if scales and isinstance(scales[0], list) else scales), None, None)
    result = b.value(x, torch.float32)
    for dim in (3, 2):
        length, places = x.shape[dim], out.shape[dim]
        identity = torch.eye(length)[:, None, :, None].expand(-1, -1, -1, 2)
        weights = getattr(torch.ops.aten, op)(identity, [places, 2], align_corners, scales[dim - 2], None)[:, 0, :, 0]
        counted = weights != 0
        taps = (~counted).argsort(dim=0, stable=True)[: int(counted.sum(0).max())]
        result = b.traced(weighed, result, dim, taps, weights.gather(0, taps))
    return b.cast(result, out.dtype)


def weighed(x: Tensor, dim: int, taps: Tensor, weights: Tensor) -> Tensor:
    """Both are [taps, places]. A place that has fewer taps must not see an infinity through a weight of zero."""
    weights = weights.view(*taps.shape, *[1] * (x.dim() - 1 - dim))
    return (torch.where(weights == 0, 0, x[(slice(None),) * dim + (taps,)]) * weights).sum(dim)


for count in (2, 3):
    composed(f"fractional_max_pool{count}d")(functools.partial(fractional_maximum, count))
    composed(f"avg_pool{count}d")(functools.partial(average, count))
    composed(f"max_pool{count}d_with_indices")(functools.partial(maximum, count))
    composed(f"_adaptive_avg_pool{count}d")(functools.partial(adaptive_average, count))
    composed(f"adaptive_max_pool{count}d")(functools.partial(adaptive_maximum, count))
composed("max_pool1d")(lambda *args: maximum(1, *args)[0])
