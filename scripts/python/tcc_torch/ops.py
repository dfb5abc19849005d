"""ATen's ops as tcc nodes. A rule takes the builder, a tensor of the result's type, and the op's own arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .constants import FoldingBuilder as B
from .constants import without_repeats
from .graph import ExportError, Value, dtype_name, spelled
from .patterns import made_whole, match, unrepeated

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def family(ops: str, **aliases: str) -> Callable[[Rule], None]:
    """Registers a rule whose first argument is the tcc op: one that ATen calls the same, or by an alias."""

    def register(function: Rule) -> None:
        for name, op in {**{op: op for op in ops.split()}, **aliases}.items():
            RULES[name] = functools.partial(function, op)

    return register


def refuse_if(condition: Any, what: str) -> None:
    if condition:
        raise ExportError(f"tcc cannot express {what}")


def operands(b: B, dtype: torch.dtype, *xs: Any) -> list[Any]:
    """Tensors cast to `dtype`. Numbers stay numbers, if there is a tensor to give them their dtype."""
    named = any(isinstance(x, Value | Tensor) for x in xs)
    number = float if dtype.is_floating_point else int
    return [number(x) if named and not isinstance(x, Value | Tensor) else b.value(x, dtype) for x in xs]


@family("neg abs sign relu exp log sqrt rsqrt sin cos tanh erf sigmoid silu floor ceil round")
def unary(op: str, b: B, out: Tensor, x: Any) -> Value:
    x = b.value(x, out.dtype)
    return x if op in ("floor", "ceil", "round") and not out.is_floating_point() else b.elementwise(op, x)


@family("add sub mul maximum minimum", remainder="mod")
def binary(op: str, b: B, out: Tensor, x: Any, y: Any, alpha: float = 1) -> Value:
    x, y = operands(b, out.dtype, x, y)
    if alpha != 1:
        y = b.elementwise("mul", y, alpha) if isinstance(y, Value) else y * alpha
    if out.dtype == torch.bool:
        return b.elementwise("and" if op in ("mul", "minimum") else "or", x, y)
    result = b.elementwise(op, x, y)
    return made_whole(b, result) if op == "mul" else result


@rule("div true_divide")
def divide(b: B, out: Tensor, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    refuse_if(rounding_mode == "trunc", "division that rounds toward zero")
    result = b.elementwise("div", *operands(b, out.dtype, x, y))
    return b.elementwise("floor", result) if rounding_mode and out.is_floating_point() else result


@rule("pow")
def power(b: B, out: Tensor, x: Any, y: Any) -> Value:
    x, y = operands(b, out.dtype, x, y)
    if y in (1, 2, 3):
        return functools.reduce(lambda product, _: b.elementwise("mul", product, x), range(1, int(y)), b.value(x))
    refuse_if(not out.is_floating_point(), "this power of integers")
    return b.elementwise("pow", x, y)


@family("eq ne lt le gt ge")
def compare(op: str, b: B, out: Tensor, *xs: Any) -> Value:
    x, y = (torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Value) else x for x in xs)
    return b.elementwise(op, *operands(b, torch.result_type(x, y), *xs))


@family("", **{f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "not")})
def logical(op: str, b: B, out: Tensor, *xs: Any) -> Value:
    refuse_if(out.dtype != torch.bool, "bitwise ops on integers")
    return b.elementwise(op, *(b.value(x, torch.bool) for x in xs))


@rule("where")
def where(b: B, out: Tensor, condition: Any, x: Any, y: Any) -> Value:
    return b.elementwise("where", b.value(condition, torch.bool), *operands(b, out.dtype, x, y))


@rule("clamp clamp_min")
def clamp(b: B, out: Tensor, x: Any, low: Any = None, high: Any = None) -> Value:
    x = b.value(x, out.dtype)
    bounds = {key: bound for key, bound in (("min", low), ("max", high)) if bound is not None}
    refuse_if(not bounds or any(isinstance(bound, Value | Tensor) for bound in bounds.values()), "these bounds")
    return b.like("clamp", x, **{key: spelled(bound) for key, bound in bounds.items()})


@rule("to _to_copy type_as")
def convert(b: B, out: Tensor, x: Any, *_: Any, **__: Any) -> Value:
    return b.value(x, out.dtype)


@rule("view _unsafe_view reshape view_as reshape_as flatten unflatten squeeze unsqueeze clone contiguous alias")
def reshape(b: B, out: Tensor, x: Any, *_: Any, **__: Any) -> Value:
    return b.reshape(b.value(x), out.shape)


@rule("expand expand_as broadcast_to")
def expand(b: B, out: Tensor, x: Any, *_: Any, **__: Any) -> Value:
    return b.expand(b.value(x), out.shape)


@rule("dropout")
def dropout(b: B, out: Tensor, x: Any, p: float, train: bool) -> Any:
    refuse_if(p and train, "dropout; call eval() first")
    return x


@rule("transpose t")
def swap(b: B, out: Tensor, x: Any, first: int = 0, second: int = -1) -> Value:
    perm = list(range(out.dim()))
    if perm:
        perm[first], perm[second] = perm[second], perm[first]
    return b.transpose(b.value(x), perm)


@rule("slice")
def slice_(b: B, out: Tensor, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return b.slice(b.value(x), dim, start, end, step)


@rule("split split_with_sizes chunk")
def split(b: B, out: list[Tensor], x: Any, _: Any, dim: int = 0) -> list[Value]:
    sizes = [part.shape[dim] for part in out]
    return [b.slice(b.value(x), dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


@rule("cat concat")
def concat(b: B, out: Tensor, xs: list[Any], dim: int = 0) -> Value:
    parts = [b.value(x, out.dtype) for x in xs if all(x.shape)]
    return parts[0] if len(parts) == 1 else b.node("concat", parts, out.dtype, out.shape, dim=dim)


@rule("pad")
def pad(b: B, out: Tensor, x: Any, amounts: list[int], mode: str = "constant", value: float | None = 0) -> Value:
    refuse_if(mode != "constant", f"padding in {mode} mode")
    result = b.value(x)
    for dim, before, after in zip(range(-1, -out.dim() - 1, -1), amounts[::2], amounts[1::2]):
        result = b.slice(result, dim, max(-before, 0), result.shape[dim] + min(after, 0))
        if before > 0 or after > 0:
            ends = {"before": max(before, 0), "after": max(after, 0), "value": spelled(value or 0)}
            result = b.resized("pad", result, dim, out.shape[dim], **ends)
    return result


@rule("embedding")
def embedding(
    b: B, out: Tensor, table: Any, indices: Any, padding_idx: int = -1, by_frequency: bool = False, *_: Any
) -> Value:
    refuse_if(by_frequency, "scale_grad_by_freq")
    rows = b.take(b.value(table), b.value(indices), 0)
    if padding_idx < 0:
        return rows
    is_padding = b.reshape(b.elementwise("eq", b.value(indices), padding_idx), (*indices.shape, 1))
    return b.elementwise("where", is_padding, b.like("stop_gradient", rows), rows)


def from_start(b: B, index: Any, size: int) -> Value:
    refuse_if(index.dtype == torch.bool, "indexing by a mask, whose result has no fixed shape")
    if isinstance(index, Tensor):
        return b.value(index.long() % size)
    index = b.cast(index, torch.int64)
    return b.elementwise("where", b.elementwise("lt", index, 0), b.elementwise("add", index, size), index)


@rule("index")
def index(b: B, out: Tensor, x: Any, indices: list[Any]) -> Value:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    refuse_if(len(dims) != dims[-1] + 1 - dims[0], "indices with a slice between them")
    flat = from_start(b, indices[dims[0]], x.shape[dims[0]])
    for dim in dims[1:]:
        flat = b.elementwise("add", b.elementwise("mul", flat, x.shape[dim]), from_start(b, indices[dim], x.shape[dim]))
    shape = (*x.shape[: dims[0]], math.prod(x.shape[dim] for dim in dims), *x.shape[dims[-1] + 1 :])
    return b.take(b.reshape(b.value(x), shape), flat, dims[0])


def cut_to(b: B, x: Any, shape: tuple[int, ...], but: int | None = None) -> Value:
    """PyTorch's gather and scatter use the leading part of a larger operand, where NumPy's broadcast."""
    result = b.value(x)
    for dim, size in enumerate(shape):
        result = result if but is not None and dim == but % len(shape) else b.slice(result, dim, 0, size)
    return result


@rule("gather")
def gather(b: B, out: Tensor, x: Any, dim: int, indices: Any, **_: Any) -> Value:
    return b.node("gather", [cut_to(b, x, indices.shape, dim), b.value(indices)], out.dtype, out.shape, dim=dim)


@rule("scatter")
def scatter(b: B, out: Tensor, x: Any, dim: int, indices: Any, source: Any) -> Value:
    smaller = any(n != m for d, (n, m) in enumerate(zip(indices.shape, x.shape)) if d != dim % out.dim())
    refuse_if(smaller, "a scatter whose indices cover only part of the other dims")
    source = cut_to(b, source, indices.shape) if isinstance(source, Value | Tensor) else b.value(source, out.dtype)
    return b.like("scatter", b.value(x), b.value(indices), source, dim=dim)


@rule("index_copy")
def index_copy(b: B, out: Tensor, x: Any, dim: int, indices: Any, source: Any) -> Value:
    line = [size if d == dim % out.dim() else 1 for d, size in enumerate(source.shape)]
    return b.like("scatter", b.value(x), b.reshape(b.value(indices), line), b.value(source), dim=dim)


@rule("select_scatter")
def select_scatter(b: B, out: Tensor, x: Any, source: Any, dim: int, index: int) -> Any:
    row = b.reshape(b.value(source), [1 if d == dim % out.dim() else size for d, size in enumerate(out.shape)])
    return slice_scatter(b, out, x, row, dim, index, index + 1 or None)


@rule("slice_scatter")
def slice_scatter(
    b: B, out: Tensor, x: Any, source: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    places = range(out.shape[dim])[start:end:step]
    if step > 1:
        return index_copy(b, out, x, dim, torch.tensor(places), source)
    return b.like("dynamic_update", b.value(x), b.value(source, out.dtype), places.start, dim=dim)


@family("sum mean", amax="max", amin="min", any="max", all="min")
def reduction(op: str, b: B, out: Tensor, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    return b.reduce(op, b.value(x, out.dtype), dim, keepdim)


@rule("var")
def variance(
    b: B, out: Tensor, x: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Value:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return b.reduce("var", b.value(x), dim, keepdim, correction=int(unbiased) if correction is None else correction)


@rule("argmax")
def argmax(b: B, out: Tensor, x: Any, dim: int | None = None, keepdim: bool = False) -> Value:
    x = b.value(x) if dim is not None else b.reshape(b.value(x), [math.prod(x.shape)])
    dim = (dim or 0) % len(x.shape)
    return b.reshape(b.node("argmax", [x], torch.int64, x.shape[:dim] + x.shape[dim + 1 :], dim=dim), out.shape)


@rule("cumsum")
def cumsum(b: B, out: Tensor, x: Any, dim: int, **_: Any) -> Value:
    """By doubling: each step adds the sums that lie twice as far back."""
    total, size, reach = b.value(x, out.dtype), out.shape[dim], 1
    while reach < size:
        shifted = b.resized("pad", b.slice(total, dim, 0, size - reach), dim, size, before=reach)
        total, reach = b.elementwise("add", total, shifted), 2 * reach
    return total


@family("softmax log_softmax", _softmax="softmax", _log_softmax="log_softmax")
def softmax(op: str, b: B, out: Tensor, x: Any, dim: int, *_: Any, **__: Any) -> Value:
    return b.like(op, b.value(x, out.dtype), dim=dim)


@rule("addmm")
def addmm(b: B, out: Tensor, bias: Any, x: Any, w: Any, beta: float = 1, alpha: float = 1) -> Value:
    refuse_if((beta, alpha) != (1, 1), "a scaled addmm")
    if bias.shape != out.shape[1:]:
        return b.elementwise("add", matmul(b, out, x, w), b.value(bias))
    return b.node("linear", [b.value(x), b.transpose(b.value(w), [1, 0]), b.value(bias)], out.dtype, out.shape)


@rule("matmul mm bmm")
def matmul(b: B, out: Tensor, x: Any, y: Any) -> Value:
    x = b.reshape(b.value(x), x.shape if len(x.shape) > 1 else (1, *x.shape))
    y = b.reshape(b.value(y), y.shape if len(y.shape) > 1 else (*y.shape, 1))
    shape = (*torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    return b.reshape(b.node("matmul", [x, y], out.dtype, shape), out.shape)


@rule("einsum")
def einsum(b: B, out: Tensor, spec: str, xs: list[Any], **_: Any) -> Value:
    terms = spec.replace(" ", "").replace("->", ",").split(",")
    plain = len(xs) == 2 and len(terms) == 3 and "." not in spec and all(len(set(t)) == len(t) for t in terms)
    refuse_if(not plain, f"the einsum '{spec}'")
    return b.node("einsum", [b.value(x) for x in xs], out.dtype, out.shape, spec=spec)


def normalise(op: str, b: B, out: Tensor, x: Any, over: list[int], weight: Any, bias: Any, eps: float) -> Value:
    size = math.prod(over)
    if weight is None and bias is not None:
        weight = torch.ones(size)
    affine = [b.reshape(b.value(part, out.dtype), [size]) for part in (weight, bias) if part is not None]
    rows = b.reshape(b.value(x), (*out.shape[: -len(over)], size))
    return b.reshape(b.like(op, rows, *affine, eps=eps), out.shape)


@rule("layer_norm")
def layer_norm(
    b: B, out: Tensor, x: Any, over: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    return normalise("layer_norm", b, out, x, over, weight, bias, eps)


@rule("rms_norm")
def rms_norm(b: B, out: Tensor, x: Any, over: list[int], weight: Any = None, eps: float | None = None) -> Value:
    return normalise("rms_norm", b, out, x, over, weight, None, torch.finfo(torch.float32).eps if eps is None else eps)


@rule("cross_entropy_loss")
def cross_entropy(
    b: B,
    out: Tensor,
    logits: Any,
    labels: Any,
    weight: Any = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0,
) -> Value:
    refuse_if(weight is not None or smoothing or labels.dtype.is_floating_point, "a weighted or smoothed cross entropy")
    rank = len(logits.shape)
    logits = b.transpose(b.value(logits), [0, *range(2, rank), 1][:rank])
    counted = b.elementwise("ne", b.value(labels), ignored)
    labels = b.value(labels) if ignored < 0 else b.elementwise("where", counted, b.value(labels), -1)
    loss = b.node("cross_entropy", [logits, labels], torch.float32, labels.shape)
    if reduction:
        loss = b.reduce("sum", loss)
    if reduction == 1:
        loss = b.elementwise("div", loss, b.reduce("sum", b.cast(counted, torch.float32)))
    return b.cast(loss, out.dtype)


def as_bool_mask(mask: Any) -> Any:
    """A mask that is added to the scores, if it only ever adds 0 or -inf; else None."""
    if isinstance(mask, Tensor):
        return mask == 0 if bool(((mask == 0) | (mask == -math.inf)).all()) else None
    found = match(mask, ("where", "seen", 0, ("constant",)), {})
    return found["seen"] if found and mask.args[2].attrs["value"] == "-inf" else None


@rule("scaled_dot_product_attention")
def attention(
    b: B,
    out: Tensor,
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    refuse_if(dropout_p, "dropout; call eval() first")
    refuse_if(out.dim() > 4, "attention with more than one batch dim")
    q, k, v = (b.reshape(b.value(x), (1,) * (4 - len(x.shape)) + tuple(x.shape)) for x in (q, k, v))
    queries, keys, mask = q.shape[2], k.shape[2], attn_mask
    scale = q.shape[3] ** -0.5 if scale is None else scale
    while isinstance(mask, Value) and mask.op == "expand":
        mask = mask.operand
    if mask is not None and mask.dtype != torch.bool and (mask := as_bool_mask(mask)) is None:
        refuse_if(q.shape[1] != k.shape[1], "grouped queries with a bias on the scores")
        scores = b.node("einsum", [q, k], q.dtype, (*q.shape[:3], keys), spec="bhsd,bhtd->bhst")
        scores = b.elementwise("add", b.elementwise("mul", scores, scale), b.value(attn_mask, q.dtype))
        weights = b.like("softmax", scores)
        return b.reshape(b.node("matmul", [weights, v], q.dtype, (*q.shape[:3], v.shape[3])), out.shape)

    causal = is_causal and queries == keys
    if is_causal and not causal:  # PyTorch's triangle begins at the top left, and tcc's ends at the bottom right
        mask = b.elementwise("le", b.iota((1, keys), 1), b.iota((queries, 1), 0))
    if isinstance(mask, Tensor):
        mask = without_repeats(mask)
        causal = bool((mask == torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)).all())
        mask = None if causal or bool(mask.all()) else b.value(attn_mask if attn_mask.dtype == torch.bool else mask)
    if unrepeated(b, k).shape[1] == unrepeated(b, v).shape[1]:
        k, v = unrepeated(b, k), unrepeated(b, v)
    k, v = (b.expand(x, (q.shape[0], *x.shape[1:])) for x in (k, v))
    args = [q, k, v] if mask is None else [q, k, v, mask]
    return b.reshape(
        b.node("attention", args, q.dtype, (*q.shape[:3], v.shape[3]), causal=causal, scale=scale), out.shape
    )


@family("", zeros_like="0", new_zeros="0", empty_like="0", new_empty="0", zero="0", ones_like="1", new_ones="1")
def uniform(number: str, b: B, out: Tensor, *_: Any, **__: Any) -> Tensor:
    dtype_name(out.dtype)
    return torch.full((), int(number), dtype=out.dtype).expand(out.shape)


RULES.update(
    __and__=RULES["logical_and"],
    __or__=RULES["logical_or"],
    __invert__=RULES["logical_not"],
    rsub=lambda b, out, x, y, alpha=1: RULES["sub"](b, out, y, x, alpha),
    floor_divide=lambda b, out, x, y: divide(b, out, x, y, "floor"),
    reciprocal=lambda b, out, x: divide(b, out, 1, x),
    square=lambda b, out, x: power(b, out, x, 2),
    hardtanh=lambda b, out, x, low=-1, high=1: clamp(b, out, x, low, high),
    leaky_relu=lambda b, out, x, slope=0.01: where(
        b, out, RULES["gt"](b, out, x, 0), x, RULES["mul"](b, out, x, slope)
    ),
    clamp_max=lambda b, out, x, high: clamp(b, out, x, None, high),
    masked_fill=lambda b, out, x, mask, value: where(b, out, mask, value, x),
    gelu=lambda b, out, x, approximate="none": b.like("gelu", b.value(x), approximate=approximate),
    detach=lambda b, out, x: b.like("stop_gradient", b.value(x)) if out.is_floating_point() else x,
    copy=lambda b, out, x, source, *_: b.expand(b.value(source, out.dtype), out.shape),
    fill=lambda b, out, x, value: b.expand(b.value(value, out.dtype), out.shape),
    full_like=lambda b, out, x, value, **_: b.filled(value, out.dtype, out.shape),
    mT=lambda b, out, x: swap(b, out, x, -2, -1),
    numpy_T=lambda b, out, x: b.transpose(b.value(x), range(out.dim())[::-1]),
    stack=lambda b, out, xs, dim=0: concat(
        b, out, [b.reshape(b.value(x), out.narrow(dim, 0, 1).shape) for x in xs], dim
    ),
    permute=lambda b, out, x, perm: b.transpose(b.value(x), perm),
    select=lambda b, out, x, dim, i: b.reshape(b.slice(b.value(x), dim, i, i + 1 or None), out.shape),
    constant_pad_nd=lambda b, out, x, amounts, value=0: pad(b, out, x, amounts, value=value),
    index_select=lambda b, out, x, dim, indices: b.reshape(b.take(b.value(x), b.value(indices), dim), out.shape),
    linear=lambda b, out, *xs: b.node("linear", [b.value(x) for x in xs if x is not None], out.dtype, out.shape),
)
