"""Ops that read or write where a tensor of indices, or a mask, says."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import Value
from ..lowering import is_tensor
from .rules import B, checked, composed, family, refuse_if, rule, with_dim

MASKS = (torch.bool, torch.uint8)


@rule("one_hot")
def one_hot(b: B, out: Tensor, labels: Any, _: int) -> Value:
    column = b.reshape(checked(b, labels, out.shape[-1], what="a class"), (*labels.shape, 1))
    return b.cast(b.elementwise("eq", column, b.iota(out.shape[-1:], 0, column.dtype)), out.dtype)


@rule("embedding")
def embedding(
    b: B, out: Tensor, table: Any, indices: Any, padding_idx: int = -1, by_frequency: bool = False, *_: Any
) -> Value:
    rows = b.take(b.value(table), checked(b, indices, table.shape[0]), 0)
    rows = b.traced(shared_among_equals, rows, indices, table.shape[0]) if by_frequency else rows
    if padding_idx < 0:
        return rows
    is_padding = b.reshape(b.elementwise("eq", b.value(indices), padding_idx), (*indices.shape, 1))
    return b.elementwise("where", is_padding, b.like("stop_gradient", rows), rows)


def shared_among_equals(rows: Tensor, indices: Tensor, size: int) -> Tensor:
    """The same rows, whose gradients are divided by how often their indices occur."""
    counts = torch.zeros(size).index_add(0, indices.flatten(), torch.ones(indices.numel()))[indices[..., None]]
    return torch.where(rows.isfinite(), rows.detach() + ((rows - rows.detach()) / counts).to(rows.dtype), rows)


@composed("embedding_renorm")
def embedding_renorm(table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    return table.index_put([indices.flatten()], torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows))


@family("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(op: str, b: B, out: list[Tensor], *args: Any) -> list[Any]:
    """The other results are for PyTorch's own backward pass."""
    if op == "embedding_bag" and len(args) > 8 and args[8] is not None:  # for the others, -1 is no padding index
        args = (*args[:8], args[8] % args[0].shape[0])
    return [b.traced(bags, out[0].shape, *args), None, None, None]


def bags(
    shape: list[int],
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """What belongs to no bag goes to one more, which is dropped."""
    rows = torch.embedding(table, indices, scale_grad_by_freq=by_frequency).float()
    bag = torch.searchsorted(offsets, torch.arange(len(indices)), right=True) - 1
    bag = bag if padding_idx is None else torch.where(indices == padding_idx, shape[0], bag)
    rows, totals = rows if weights is None else rows * weights[:, None], torch.zeros(shape[0] + 1, shape[1])
    if mode == 0:
        return totals.index_add(0, bag, rows)[:-1].to(table.dtype)
    return index_reduce(totals, 0, bag, rows, "mean" if mode == 1 else "amax", False)[:-1].to(table.dtype)


def from_start(b: B, index: Any, size: int) -> Value:
    refuse_if(index.dtype in MASKS, "indexing by a mask, whose result has no fixed shape")
    inside = b.cast(checked(b, index, size, -size), torch.int64)
    if isinstance(index, Tensor):
        return inside if index.min() >= 0 else b.value(index.long() % size)
    return b.elementwise("where", b.elementwise("lt", inside, 0), b.elementwise("add", inside, size), inside)


class Flattened(NamedTuple):
    """x[indices] as a take along one dim. The indexed dims go first if a slice stands between them."""

    x: Value
    places: Value
    dim: int
    order: list[int]


def flattened(b: B, x: Any, indices: list[Any]) -> Flattened:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    places = from_start(b, indices[dims[0]], x.shape[dims[0]])
    for dim in dims[1:]:
        places = b.elementwise("mul", places, x.shape[dim])
        places = b.elementwise("add", places, from_start(b, indices[dim], x.shape[dim]))
    others = [dim for dim in range(len(x.shape)) if dim not in dims]
    first = dims[0] if len(dims) == dims[-1] + 1 - dims[0] else 0
    order, shape = others[:first] + dims + others[first:], [x.shape[dim] for dim in others]
    shape.insert(first, math.prod(x.shape[dim] for dim in dims))
    return Flattened(b.reshape(b.transpose(b.value(x), order), shape), places, first, order)


@rule("index _unsafe_index")
def index(b: B, out: Tensor, x: Any, indices: list[Any]) -> Value:
    return b.take(*flattened(b, x, indices)[:3])


@rule("index_put _unsafe_index_put")
def index_put(b: B, out: Tensor, x: Any, indices: list[Any], source: Any, accumulate: bool = False) -> Any:
    given = [index for index in indices if index is not None]
    if not all(all(index.shape) for index in given):
        return x
    if len(given) == 1 and given[0].dtype in MASKS:
        dim = next(dim for dim, index in enumerate(indices) if index is not None)
        return b.traced(masked_put, x, given[0], dim, source, accumulate)
    flat, places, dim, order = flattened(b, x, indices)
    before, count, after = flat.shape[:dim], math.prod(places.shape), flat.shape[dim + 1 :]
    source = b.reshape(b.expand(b.value(source, out.dtype), (*before, *places.shape, *after)), (*before, count, *after))
    places = b.reshape(places, [count] if accumulate else [count if d == dim else 1 for d in range(len(flat.shape))])
    written = (
        added("index_add", b, flat, places, source, dim)
        if accumulate
        else b.like("scatter", flat, places, source, dim=dim)
    )
    return b.transpose(b.reshape(written, [out.shape[d] for d in order]), [order.index(d) for d in range(out.dim())])


def masked_put(x: Tensor, mask: Tensor, dim: int, source: Tensor, accumulate: bool) -> Tensor:
    """x[:, ..., mask] = source. Its dim for the mask has a row for each true element, or one for all."""
    flat, mask = x.reshape(*x.shape[:dim], -1, *x.shape[dim + mask.dim() :]), mask.flatten().bool()
    source = source.reshape((1,) * (flat.dim() - source.dim()) + source.shape[-flat.dim() :]).to(x.dtype)
    if source.shape[dim] != 1:
        torch._assert_async(mask.sum() == source.shape[dim], f"the mask must choose {source.shape[dim]} elements")
        source = (
            source.index_select(dim, (mask.cumsum(0) - 1).clamp(0, source.shape[dim] - 1)) if source.numel() else flat
        )
    mask = mask.view(-1, *[1] * (flat.dim() - dim - 1))
    return torch.where(mask, flat + source if accumulate else source, flat).view(x.shape)


@rule("masked_scatter")
def masked_scatter(b: B, out: Tensor, x: Any, mask: Any, source: Any) -> Any:
    """By whole rows where the mask does not vary along them, as when an image's features take their place in a text."""
    core = mask.operand if isinstance(mask, Value) and mask.op == "expand" else mask
    if out.dim() and core.shape[-1:] == (1,) and math.prod(source.shape) % out.shape[-1] == 0:
        return b.traced(filled_in_order, x, core, source, out.shape[-1])
    return b.traced(filled_in_order, x, mask, source, 1)


def filled_in_order(x: Tensor, mask: Tensor, source: Tensor, width: int) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    chosen, rows = (mask[..., 0] if width > 1 else mask).flatten(), source.reshape(source.numel() // width, width)
    counts = chosen.cumsum(0)
    torch._assert_async(counts[-1] <= len(rows), f"the mask chooses more than {source.numel()} elements")
    return torch.where(mask, rows[(counts - 1).clamp(0, len(rows) - 1)].view(x.shape), x) if len(rows) else x


composed("take")(lambda x, indices: x.flatten()[indices.flatten()].view(indices.shape))


def voxel_place(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """From [-1, 1]. `padding` is 0 for zeros, 1 for the border and 2 for reflection."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    x = (x + 1) / 2 * span if align_corners else ((x + 1) * span - 1) / 2
    if padding == 2 and span:
        within = (x - low).abs() % (2 * span)
        x = torch.where(within < span, within, 2 * span - within) + low
    return x.clamp(0, size - 1) if padding else x


@composed("grid_sampler_3d")
def grid_sampler_3d(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    refuse_if(mode > 1, "bicubic sampling in three dims")  # 0 is linear, and 1 nearest
    choices: list[list[tuple[Tensor, Any]]] = []  # for each dim, its taps' places and weights
    for size, along in zip(x.shape[2:], reversed(grid.float().flatten(1, 3).unbind(-1))):
        place = voxel_place(along[:, None], size, padding, align_corners)
        low = place.floor()
        choices.append([(place.round(), 1)] if mode else [(low, low + 1 - place), (low + 1, place - low)])
    total = torch.zeros(())
    for corner in itertools.product(*choices):
        inside, flat = torch.tensor(True), torch.tensor(0)
        for size, (place, _) in zip(x.shape[2:], corner):
            inside, flat = inside & (place >= 0) & (place < size), flat * size + place.long().clamp(0, size - 1)
        taken = x.float().flatten(2).gather(2, flat.expand(-1, x.shape[1], -1))
        total = total + torch.where(inside, taken * math.prod(weight for _, weight in corner), 0)
    return total.view(*x.shape[:2], *grid.shape[1:4]).to(x.dtype)


@composed("put")
def put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([indices.flatten()], source.flatten(), accumulate).view(x.shape)


@rule("index_select")
def index_select(b: B, out: Tensor, x: Any, dim: int, indices: Any) -> Value:
    x = with_dim(b, x)
    return b.reshape(b.take(x, checked(b, indices, x.shape[dim]), dim), out.shape)


def cut_to(b: B, x: Value, shape: tuple[int, ...], but: int | None = None) -> Value:
    """PyTorch's gather and scatter use the leading part of a larger operand, where NumPy's broadcast."""
    for dim, size in enumerate(shape):
        x = x if but is not None and dim == but % len(shape) else b.slice(x, dim, 0, size)
    return x


@rule("gather")
def gather(b: B, out: Tensor, x: Any, dim: int, indices: Any, **_: Any) -> Value:
    x = with_dim(b, x)
    indices = with_dim(b, checked(b, indices, x.shape[dim]))
    taken = b.node("gather", [cut_to(b, x, indices.shape, dim), indices], out.dtype, indices.shape, dim=dim)
    return b.reshape(taken, out.shape)


def added(op: str, b: B, x: Value, indices: Value, source: Value, dim: int) -> Value:
    """Bools are added as numbers."""
    dtype = torch.int32 if x.dtype == torch.bool else x.dtype
    return b.cast(b.like(op, b.cast(x, dtype), indices, b.cast(source, dtype), dim=dim), x.dtype)


@family("scatter scatter_add")
def scatter(op: str, b: B, out: Tensor, x: Any, dim: int, indices: Any, source: Any, reduce: str | None = None) -> Any:
    if not all(indices.shape):
        return x
    if reduce == "multiply":
        source = source if is_tensor(source) else torch.full(indices.shape, source, dtype=out.dtype)
        return b.traced(scatter_reduce, x, dim, indices, source, "prod")
    x = with_dim(b, x)
    indices = with_dim(b, checked(b, indices, x.shape[dim]))
    source = cut_to(b, with_dim(b, source), indices.shape) if is_tensor(source) else b.value(source, out.dtype)
    source = b.expand(source, indices.shape)
    for d, size in enumerate(x.shape):  # where the indices cover only a part of x, the format drops a -1
        if d != dim % len(x.shape) and (missing := size - indices.shape[d]):
            indices = b.resized("pad", indices, d, size, after=missing, value=-1)
            source = b.resized("pad", source, d, size, after=missing)
    if op == "scatter" and not reduce:
        return b.reshape(b.like(op, x, indices, source, dim=dim), out.shape)
    return b.reshape(added("scatter_add", b, x, indices, source, dim), out.shape)


@composed("scatter_reduce")
def scatter_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, how: str, include_self: bool = True) -> Tensor:
    """But for sums and means, each element looks at every index along the dim."""
    if not indices.numel():
        return x
    if not x.dim():
        return scatter_reduce(x[None], 0, indices.reshape(-1), source.reshape(-1), how, include_self)[0]
    counts = torch.zeros(x.shape, dtype=torch.int32).scatter_add(dim, indices, torch.ones_like(indices).int())
    if how in ("sum", "mean"):
        total = (x if include_self else torch.where(counts > 0, 0, x).to(x.dtype)).scatter_add(dim, indices, source)
        divisor = (counts + include_self).clamp(min=1)
        return total if how == "sum" else total / divisor if x.is_floating_point() else (total // divisor).to(x.dtype)
    dim, source = dim % x.dim(), source[tuple(map(slice, indices.shape))]
    ends = [n for d in reversed(range(x.dim())) for n in (0, 0 if d == dim else x.shape[d] - indices.shape[d])]
    indices, source = torch.constant_pad_nd(indices, ends, -1), torch.constant_pad_nd(source, ends)
    own = torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - dim))
    chosen = torch.cat([(include_self | (counts == 0)).unsqueeze(dim + 1), indices.unsqueeze(dim) == own], dim + 1)
    terms = torch.cat(
        [x.unsqueeze(dim + 1), source.unsqueeze(dim).expand_as(chosen.narrow(dim + 1, 1, source.shape[dim]))], dim + 1
    )
    if how == "prod":
        return torch.where(chosen, terms, 1).prod(dim + 1, dtype=x.dtype)
    low, high = (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return (
        torch.where(chosen, terms, low).amax(dim + 1)
        if how == "amax"
        else torch.where(chosen, terms, high).amin(dim + 1)
    )


@composed("index_reduce")
def index_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, how: str, include_self: bool = True) -> Tensor:
    line = [-1 if d == dim % source.dim() else 1 for d in range(source.dim())]
    return scatter_reduce(x, dim, indices.long().view(line).expand_as(source), source, how, include_self)


@family("index_copy index_add")
def write_rows(op: str, b: B, out: Tensor, x: Any, dim: int, indices: Any, source: Any, alpha: float = 1) -> Any:
    if not all(indices.shape):
        return x
    x, source = with_dim(b, x), with_dim(b, source)
    indices = with_dim(b, checked(b, indices, x.shape[dim]))
    if op == "index_add":
        source = source if alpha == 1 else b.elementwise("mul", source, alpha)
        return b.reshape(added(op, b, x, indices, source, dim), out.shape)
    line = [size if d == dim % len(x.shape) else 1 for d, size in enumerate(source.shape)]
    return b.reshape(b.like("scatter", x, b.reshape(indices, line), source, dim=dim), out.shape)
