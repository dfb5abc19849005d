"""ATen's ops as tcc nodes. A rule takes the builder, a tensor of the result's type, and the op's own arguments."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .attention import as_attention, attention
from .constants import FoldingBuilder as B
from .graph import ExportError, Value, dtype_name, spelled
from .patterns import made_whole

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def family(ops: str, **aliases: str) -> Callable[[Rule], Rule]:
    """Registers a rule whose first argument is the tcc op: one that ATen calls the same, or by an alias."""

    def register(function: Rule) -> Rule:
        for name, op in {**{op: op for op in ops.split()}, **aliases}.items():
            RULES[name] = functools.partial(function, op)
        return function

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
    if op not in ("floor", "ceil", "round"):
        return b.elementwise(op, x)
    return b.elementwise(op, rounded(b, x, x.dtype)) if out.is_floating_point() else x


def rounded(b: B, x: Any, dtype: torch.dtype) -> Any:
    """x as PyTorch holds it, where the last bit decides a result. tcc may keep 16-bit floats and numbers in f32."""
    if not dtype.is_floating_point or dtype.itemsize != 2:
        return x
    if not isinstance(x, Value):
        return torch.tensor(x, dtype=torch.float32).to(dtype).item()
    return x if x.op in ("input", "constant", "cast") else b.like("cast", x, dtype=dtype_name(dtype))


def product_dtype(out: Tensor, *xs: Any) -> torch.dtype:
    """A 0-dim factor does not widen a 16-bit product, but need not fit its dtype either."""
    wide = any(getattr(x, "dtype", out.dtype) not in (out.dtype, torch.bool) and not x.shape for x in xs)
    return torch.float32 if wide and out.is_floating_point() else out.dtype


@family("add sub mul maximum minimum")
def binary(op: str, b: B, out: Tensor, x: Any, y: Any, alpha: float = 1) -> Value:
    if out.dtype == torch.bool:
        refuse_if(alpha != 1, "alpha with bools")
        return b.elementwise("and" if op in ("mul", "minimum") else "or", *(b.value(z, torch.bool) for z in (x, y)))
    x, y = operands(b, product_dtype(out, x, y) if op == "mul" else out.dtype, x, y)
    if alpha != 1:
        y = b.elementwise("mul", y, alpha) if isinstance(y, Value) else y * alpha
    result = b.elementwise(op, x, y)
    return b.cast(made_whole(b, result) if op == "mul" else result, out.dtype)


def divisor(b: B, out: Tensor, y: Any) -> Any:
    """tcc divides an integer by zero to give zero, where PyTorch raises."""
    if not out.is_floating_point():
        refuse_if(y == 0, "an integer division by zero")
        if isinstance(y, Value) and not (y.op == "constant" and torch.tensor(y.attrs["value"]).all()):
            b.check(b.elementwise("ne", y, 0), "an integer is divided by zero")
    return y


@rule("remainder")
def remainder(b: B, out: Tensor, *xs: Any) -> Value:
    x, y = (rounded(b, x, out.dtype) for x in operands(b, out.dtype, *xs))
    return b.elementwise("mod", x, divisor(b, out, y))


@rule("div true_divide")
def divide(b: B, out: Tensor, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    refuse_if(rounding_mode == "trunc", "division that rounds toward zero")
    x, y = operands(b, product_dtype(out, x, y), x, y)
    if rounding_mode and out.is_floating_point():
        x, y = (b.value(rounded(b, z, z.dtype) if isinstance(z, Value) else z, torch.float32) for z in (x, y))
        return b.cast(floor_quotient(b, x, y), out.dtype)
    return b.cast(b.elementwise("div", x, divisor(b, out, y)), out.dtype)


def floor_quotient(b: B, x: Value, y: Value) -> Value:
    """As Python's //, from the exact remainder: 1 / 0.1 rounds up to 10, but 1 // 0.1 is 9."""
    e = b.elementwise
    rest = e("mul", e("mod", e("abs", x), e("abs", y)), e("sign", x))
    toward_zero = e("round", e("div", e("sub", x, rest), y))
    floor = e("where", e("lt", e("mul", e("sign", rest), e("sign", y)), 0), e("sub", toward_zero, 1), toward_zero)
    return b.like("stop_gradient", e("where", e("eq", y, 0), e("div", x, y), floor))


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
    dtype = torch.result_type(x, y)
    dtype = torch.int32 if dtype == torch.bool else dtype
    return b.elementwise(op, *(rounded(b, x, dtype) for x in operands(b, dtype, *xs)))


@family("", **{f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "xor", "not")})
def logical(op: str, b: B, out: Tensor, *xs: Any) -> Value:
    if out.dtype != torch.bool:
        return b.elementwise(f"bitwise_{op}", *operands(b, out.dtype, *xs))
    return b.elementwise("ne" if op == "xor" else op, *(b.value(x, torch.bool) for x in xs))


@family("", __lshift__="left", __rshift__="right", bitwise_left_shift="left", bitwise_right_shift="right")
def shift(way: str, b: B, out: Tensor, *xs: Any) -> Value:
    return b.elementwise(f"shift_{way}", *operands(b, out.dtype, *xs))


@rule("where")
def where(b: B, out: Tensor, condition: Any, x: Any, y: Any) -> Value:
    x, y = (b.value(z, out.dtype) for z in (x, y)) if out.dtype == torch.bool else operands(b, out.dtype, x, y)
    return b.elementwise("where", b.value(condition, torch.bool), x, y)


@rule("clamp clamp_min")
def clamp(b: B, out: Tensor, x: Any, low: Any = None, high: Any = None) -> Value:
    x = b.value(x, out.dtype)
    bounds = {key: bound for key, bound in (("min", low), ("max", high)) if bound is not None}
    refuse_if(not bounds or any(isinstance(bound, Value | Tensor) for bound in bounds.values()), "these bounds")
    number = float if out.is_floating_point() else int
    refuse_if(len(bounds) == 2 and not low <= high, "bounds that cross")
    return b.like("clamp", x, **{key: spelled(number(bound)) for key, bound in bounds.items()})


@rule("_to_copy")
def convert(b: B, out: Tensor, x: Any, **_: Any) -> Value:
    x = b.value(x)
    if x.dtype.is_floating_point and out.dtype in (torch.int8, torch.uint8):  # PyTorch wraps where tcc saturates
        x = b.cast(rounded(b, x, x.dtype), torch.int32)
    return b.cast(x if out.is_floating_point() else rounded(b, x, x.dtype), out.dtype)


@rule("view _unsafe_view squeeze unsqueeze clone alias")
def reshape(b: B, out: Tensor, x: Any, *_: Any, **__: Any) -> Value:
    same_bits = x.dtype == out.dtype or {x.dtype, out.dtype} == {torch.int8, torch.uint8}
    refuse_if(not same_bits, "a view of a tensor's bits as another dtype")
    return b.reshape(b.value(x, out.dtype), out.shape)


@rule("expand")
def expand(b: B, out: Tensor, x: Any, *_: Any, **__: Any) -> Value:
    return b.expand(b.value(x), out.shape)


@rule("native_dropout")
def dropout(*_: Any) -> None:
    """PyTorch has already removed a dropout that does nothing."""
    refuse_if(True, "dropout; call eval() first")


@rule("transpose t")
def swap(b: B, out: Tensor, x: Any, first: int = 0, second: int = -1) -> Value:
    perm = list(range(out.dim()))
    if perm:
        perm[first], perm[second] = perm[second], perm[first]
    return b.transpose(b.value(x), perm)


@rule("slice")
def slice_(b: B, out: Tensor, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return b.slice(b.value(x), dim, start, end, step)


@rule("split split_with_sizes")
def split(b: B, out: list[Tensor], x: Any, _: Any, dim: int = 0) -> list[Any]:
    ends = itertools.accumulate(part.shape[dim] for part in out)
    return [
        b.slice(b.value(x), dim, end - part.shape[dim], end) if part.numel() else uniform("0", b, part)
        for part, end in zip(out, ends)
    ]


@rule("cat concat")
def concat(b: B, out: Tensor, xs: list[Any], dim: int = 0) -> Value:
    parts = [b.value(x, out.dtype) for x in xs if all(x.shape)]
    return parts[0] if len(parts) == 1 else b.node("concat", parts, out.dtype, out.shape, dim=dim)


@rule("pad")
def pad(b: B, out: Tensor, x: Any, amounts: list[int], mode: str = "constant", value: float | None = 0) -> Value:
    refuse_if(mode != "constant", f"padding in {mode} mode")
    result, fill = b.value(x), torch.tensor(value or 0, dtype=out.dtype).item()
    for dim, before, after in zip(range(-1, -out.dim() - 1, -1), amounts[::2], amounts[1::2]):
        result = b.slice(result, dim, max(-before, 0), result.shape[dim] + min(after, 0))
        if before > 0 or after > 0:
            ends = {"before": max(before, 0), "after": max(after, 0), "value": spelled(fill)}
            result = b.resized("pad", result, dim, out.shape[dim], **ends)
    return result


def checked(b: B, indices: Any, size: int, low: int = 0, but: int | None = None, what: str = "an index") -> Value:
    """The format gives zeros for an index out of range, where PyTorch raises. So a run must fail."""
    message = f"{what} is outside [{low}, {size})"
    if isinstance(indices, Tensor):
        wide = indices.long()
        if not ((wide >= low) & (wide < size) | (but is not None and wide == but)).all():
            raise ExportError(message)
        return b.value(wide if indices.itemsize == 1 else indices)
    core = indices
    while core.op in ("expand", "reshape", "transpose"):  # so that many uses share one small check
        core = core.operand
    core = b.cast(core, torch.int64)
    inside = b.elementwise("and", b.elementwise("ge", core, low), b.elementwise("lt", core, size))
    b.check(inside if but is None else b.elementwise("or", inside, b.elementwise("eq", core, but)), message)
    return b.value(indices, torch.int64 if indices.dtype.itemsize == 1 else None)


@rule("_assert_async")
def assertion(b: B, out: None, holds: Any, message: str = "an assertion failed") -> None:
    b.check(b.value(holds, torch.bool), message)


@rule("one_hot")
def one_hot(b: B, out: Tensor, labels: Any, _: int) -> Value:
    column = b.reshape(checked(b, labels, out.shape[-1], what="a class"), (*labels.shape, 1))
    return b.cast(b.elementwise("eq", column, b.iota(out.shape[-1:], 0, column.dtype)), out.dtype)


@rule("embedding")
def embedding(
    b: B, out: Tensor, table: Any, indices: Any, padding_idx: int = -1, by_frequency: bool = False, *_: Any
) -> Value:
    refuse_if(by_frequency, "scale_grad_by_freq")
    rows = b.take(b.value(table), checked(b, indices, table.shape[0]), 0)
    if padding_idx < 0:
        return rows
    is_padding = b.reshape(b.elementwise("eq", b.value(indices), padding_idx), (*indices.shape, 1))
    return b.elementwise("where", is_padding, b.like("stop_gradient", rows), rows)


def from_start(b: B, index: Any, size: int) -> Value:
    refuse_if(index.dtype in (torch.bool, torch.uint8), "indexing by a mask, whose result has no fixed shape")
    inside = b.cast(checked(b, index, size, -size), torch.int64)
    if isinstance(index, Tensor):
        return b.value(index.long() % size)
    return b.elementwise("where", b.elementwise("lt", inside, 0), b.elementwise("add", inside, size), inside)


@rule("index")
def index(b: B, out: Tensor, x: Any, indices: list[Any]) -> Value:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    refuse_if(len(dims) != dims[-1] + 1 - dims[0], "indices with a slice between them")
    flat = from_start(b, indices[dims[0]], x.shape[dims[0]])
    for dim in dims[1:]:
        flat = b.elementwise("add", b.elementwise("mul", flat, x.shape[dim]), from_start(b, indices[dim], x.shape[dim]))
    shape = (*x.shape[: dims[0]], math.prod(x.shape[dim] for dim in dims), *x.shape[dims[-1] + 1 :])
    return b.take(b.reshape(b.value(x), shape), flat, dims[0])


def with_dim(b: B, x: Any) -> Value:
    """PyTorch lets an op name dim 0 of a 0-dim tensor."""
    return b.reshape(b.value(x), x.shape or (1,))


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


@rule("scatter")
def scatter(b: B, out: Tensor, x: Any, dim: int, indices: Any, source: Any) -> Value:
    x = with_dim(b, x)
    indices = with_dim(b, checked(b, indices, x.shape[dim]))
    smaller = any(n != m for d, (n, m) in enumerate(zip(indices.shape, x.shape)) if d != dim % len(x.shape))
    refuse_if(smaller, "a scatter whose indices cover only part of the other dims")
    is_tensor = isinstance(source, Value | Tensor)
    source = cut_to(b, with_dim(b, source), indices.shape) if is_tensor else b.value(source, out.dtype)
    return b.reshape(b.like("scatter", x, indices, source, dim=dim), out.shape)


@rule("index_copy")
def index_copy(b: B, out: Tensor, x: Any, dim: int, indices: Any, source: Any) -> Value:
    x, source = with_dim(b, x), with_dim(b, source)
    line = [size if d == dim % len(x.shape) else 1 for d, size in enumerate(source.shape)]
    indices = b.reshape(checked(b, indices, x.shape[dim]), line)
    return b.reshape(b.like("scatter", x, indices, source, dim=dim), out.shape)


@rule("index_add")
def index_add(b: B, out: Tensor, x: Any, dim: int, indices: Any, source: Any, alpha: float = 1) -> Value:
    x, source = with_dim(b, x), with_dim(b, source)
    source = source if alpha == 1 else b.elementwise("mul", source, alpha)
    return b.reshape(b.like("index_add", x, with_dim(b, checked(b, indices, x.shape[dim])), source, dim=dim), out.shape)


@rule("index_put")
def index_put(b: B, out: Tensor, x: Any, indices: list[Any], source: Any, accumulate: bool = False) -> Value:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    refuse_if(len(dims) > 1, "a write with more than one tensor of indices")
    dim, places = dims[0], from_start(b, indices[dims[0]], out.shape[dims[0]])
    before, count, after = out.shape[:dim], math.prod(places.shape), out.shape[dim + 1 :]
    source = b.reshape(b.expand(b.value(source, out.dtype), (*before, *places.shape, *after)), (*before, count, *after))
    places = b.reshape(places, [count] if accumulate else [count if d == dim else 1 for d in range(out.dim())])
    return b.like("index_add" if accumulate else "scatter", b.value(x), places, source, dim=dim)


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
        return index_copy(b, out, x, dim, torch.tensor(places), source)
    return b.like("dynamic_update", b.value(x), source, places.start, dim=dim)


@family("sum mean", amax="max", amin="min", any="max", all="min")
def reduction(op: str, b: B, out: Tensor, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    return b.reduce(op, b.value(x, out.dtype), dim, keepdim)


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


def nonzero_power(b: B, x: Value, exponent: float) -> Value:
    """For x >= 0. Its gradient at 0 is 0, as PyTorch has it in norms, and not the NaN of their decompositions."""
    is_zero = b.elementwise("eq", x, 0)
    safe = b.elementwise("where", is_zero, 1, x)
    raised = b.elementwise("sqrt", safe) if exponent == 0.5 else b.elementwise("pow", safe, exponent)
    return b.elementwise("where", is_zero, 0, raised)


@rule("linalg_vector_norm")
def norm(b: B, out: Tensor, x: Any, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    refuse_if(order == 0 or math.isinf(order), f"a norm of order {order}")
    x = b.value(x, torch.float32)
    terms = b.elementwise("mul", x, x) if order == 2 else nonzero_power(b, b.elementwise("abs", x), order)
    result = nonzero_power(b, b.reduce("sum", terms, dim, keepdim), 1 / order)
    if order < 0:
        result = b.elementwise("where", b.reduce("max", b.elementwise("eq", x, 0), dim, keepdim), 0, result)
    return b.cast(result, out.dtype)


@rule("std")
def deviation(b: B, out: Tensor, x: Any, *args: Any, **keys: Any) -> Value:
    return b.cast(nonzero_power(b, variance(b, out, b.value(x, torch.float32), *args, **keys), 0.5), out.dtype)


@rule("sinc")
def sinc(b: B, out: Tensor, x: Any) -> Value:
    is_zero = b.elementwise("eq", b.value(x, out.dtype), 0)
    angle = b.elementwise("mul", b.elementwise("where", is_zero, 1, b.value(x, out.dtype)), math.pi)
    return b.elementwise("where", is_zero, 1, b.elementwise("div", b.elementwise("sin", angle), angle))


@rule("argmax")
def argmax(b: B, out: Tensor, x: Any, dim: int | None = None, keepdim: bool = False) -> Value:
    x = with_dim(b, x) if dim is not None else b.reshape(b.value(x), [math.prod(x.shape)])
    dim = (dim or 0) % len(x.shape)
    return b.reshape(b.node("argmax", [x], torch.int64, x.shape[:dim] + x.shape[dim + 1 :], dim=dim), out.shape)


@rule("max")
def greatest(b: B, out: list[Tensor], x: Any, dim: int, keepdim: bool = False) -> list[Value]:
    """Along a dim. Of equal values only the first has a gradient."""
    x = with_dim(b, x)
    dim %= len(x.shape)
    where = b.node("argmax", [x], torch.int64, (*x.shape[:dim], 1, *x.shape[dim + 1 :]), dim=dim, keepdim=True)
    return [b.reshape(part, out[0].shape) for part in (b.resized("gather", x, dim, 1, where), where)]


@rule("cumsum")
def cumsum(b: B, out: Tensor, x: Any, dim: int, **_: Any) -> Value:
    """By doubling: each step adds the sums that lie twice as far back."""
    total, size, reach = b.value(x, out.dtype), (out.shape or (1,))[dim], 1
    while reach < size:
        shifted = b.resized("pad", b.slice(total, dim, 0, size - reach), dim, size, before=reach)
        total, reach = b.elementwise("add", total, shifted), 2 * reach
    return total


@family("softmax log_softmax", _softmax="softmax", _log_softmax="log_softmax")
def softmax(op: str, b: B, out: Tensor, x: Any, dim: int, *_: Any, **__: Any) -> Value:
    return b.reshape(b.like(op, with_dim(b, b.value(x, out.dtype)), dim=dim), out.shape)


@rule("_safe_softmax")
def safe_softmax(b: B, out: Tensor, x: Any, dim: int, *_: Any) -> Value:
    """A row that is all -inf gives zeros, and no NaN reaches a gradient."""
    x = with_dim(b, b.value(x, out.dtype))
    blind = b.reduce("min", b.elementwise("eq", x, -math.inf), dim, keepdim=True)
    weights = b.like("softmax", b.elementwise("where", blind, 0, x), dim=dim)
    return b.reshape(b.elementwise("where", blind, 0, weights), out.shape)


@rule("linear")
def linear(b: B, out: Tensor, x: Any, w: Any, bias: Any = None) -> Value:
    w = b.reshape(b.value(w), (1, *w.shape)[-2:])
    whole = bias is not None and bias.shape == w.shape[:1]
    args = [b.value(x), w, b.value(bias)] if whole else [b.value(x), w]
    result = b.reshape(b.node("linear", args, out.dtype, (*x.shape[:-1], w.shape[0])), out.shape)
    return result if whole or bias is None else b.elementwise("add", result, b.value(bias))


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
    return b.reshape(as_attention(b, x, y) or b.node("matmul", [x, y], out.dtype, shape), out.shape)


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
    labels = checked(b, labels, logits.shape[-1], but=ignored, what="a label")
    counted = b.elementwise("ne", labels, ignored)
    labels = labels if ignored < 0 else b.elementwise("where", counted, labels, -1)
    loss = b.node("cross_entropy", [logits, labels], torch.float32, labels.shape)
    if reduction:
        loss = b.reduce("sum", loss)
    if reduction == 1:
        loss = b.elementwise("div", loss, b.reduce("sum", b.cast(counted, torch.float32)))
    return b.cast(loss, out.dtype)


@rule("scaled_dot_product_attention")
def scaled_dot_product(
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
    refuse_if(is_causal and attn_mask is not None, "is_causal together with a mask")
    batch, heads = (1, 1, *out.shape)[-4:-2]
    q = b.expand(q, (batch, heads, *q.shape[2:]))
    queries, keys, mask = q.shape[2], k.shape[2], None if attn_mask is None else b.value(attn_mask)
    if is_causal and queries != keys:  # PyTorch's triangle begins at the top left, and tcc's ends at the bottom right
        mask = b.elementwise("le", b.iota((1, keys), 1), b.iota((queries, 1), 0))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return b.reshape(attention(b, q, k, v, mask, is_causal, scale=scale), out.shape)


EMPTY = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"


@family("", **dict.fromkeys(f"zeros_like new_zeros zero {EMPTY}".split(), "0"), ones_like="1", new_ones="1")
def uniform(number: str, b: B, out: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.full((), int(number), dtype=out.dtype).expand(out.shape)


RULES.update(
    __and__=RULES["logical_and"],
    __or__=RULES["logical_or"],
    __xor__=RULES["logical_xor"],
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
    full_like=lambda b, out, x, value, **_: torch.full((), value, dtype=out.dtype).expand(out.shape),
    stack=lambda b, out, xs, dim=0: concat(
        b, out, [b.reshape(b.value(x), out.narrow(dim, 0, 1).shape) for x in xs], dim
    ),
    permute=lambda b, out, x, perm: b.transpose(b.value(x), perm),
    select=lambda b, out, x, dim, i: b.reshape(b.slice(b.value(x), dim, i, i + 1 or None), out.shape),
    constant_pad_nd=lambda b, out, x, amounts, value=0: pad(b, out, x, amounts, value=value),
)
