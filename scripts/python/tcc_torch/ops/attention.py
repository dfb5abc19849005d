"""The attention op, from PyTorch's own and from the matmuls and softmax that models spell out."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..constants import without_repeats
from ..graph import Value
from ..patterns import match, unrepeated
from .rules import B, rule

LARGEST_HEAD = 256  # that tcc's kernels take
FLOATS = {torch.float32, torch.bfloat16, torch.float16}
NEGLIGIBLE = -1e30  # added to a score, it leaves no weight beside one that nothing is added to


def number_in(x: Value | float) -> float | None:
    """The one number that x is filled with."""
    if not isinstance(x, Value):
        return x
    return float(x.attrs["value"]) if x.op == "constant" and not isinstance(x.attrs["value"], list) else None


def without(x: Value, *ops: str) -> Value:
    while x.op in ops and (x.op != "cast" or {x.dtype, x.operand.dtype} <= FLOATS):
        x = x.operand
    return x


def repeated(b: B, x: Value, heads: int) -> Value:
    """x [B, G, T, D] with each group once for each of its heads."""
    batch, groups, *rest = x.shape
    copies = b.expand(b.reshape(x, (batch, groups, 1, *rest)), (batch, groups, heads // groups, *rest))
    return b.reshape(copies, (batch, heads, *rest))


def seen_in(mask: Tensor) -> Tensor | None:
    """A known mask as bools, unless it adds more than that."""
    mask = without_repeats(mask)
    if mask.dtype == torch.bool:
        return mask
    seen = mask == 0
    hidden = (mask == -math.inf) | ((mask.float() <= NEGLIGIBLE) & torch.atleast_1d(seen).any(-1, keepdim=True))
    return seen if bool((seen | hidden).all()) else None


def mask_operand(b: B, mask: Value, queries: int, keys: int) -> tuple[Value | None, bool]:
    """The simplest form of a mask, so that tcc skips what it hides; and whether it is the causal one."""
    known = seen_in(b.folded[mask]) if mask in b.folded else None
    if known is not None:
        causal = bool((known == torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)).all())
        if causal or bool(known.all()):
            return None, causal
    mask = without(mask, "expand")
    if mask.dtype == torch.bool:
        return mask, False
    found = match(mask, ("where", "seen", "added", "otherwise"), {})
    otherwise = number_in(found["otherwise"]) if found and number_in(found["added"]) == 0 else None
    if not found or otherwise is None or not otherwise <= NEGLIGIBLE:
        return mask if known is None else b.elementwise("eq", mask, 0), False
    if known is not None or otherwise == -math.inf or not found["seen"].shape:
        return found["seen"] if found["seen"].shape else mask, False
    # A query that sees no key still weighs them all.
    blind = b.elementwise("not", b.reduce("max", found["seen"], -1, keepdim=True))
    return b.elementwise("where", b.elementwise("or", found["seen"], blind), mask, -math.inf), False


def attention(
    b: B, q: Value, k: Value, v: Value, mask: Value | None, causal: bool, sinks: Value | None = None, **attrs: float
) -> Value:
    """q has the result's batch and heads."""
    if k.shape[1] != v.shape[1]:
        k, v = repeated(b, k, q.shape[1]), repeated(b, v, q.shape[1])
    elif unrepeated(b, k).shape[1] == unrepeated(b, v).shape[1]:
        k, v = unrepeated(b, k), unrepeated(b, v)
    k, v = (b.expand(x, (q.shape[0], *x.shape[1:])) for x in (k, v))
    if mask is not None:
        mask, causal = mask_operand(b, mask, q.shape[2], k.shape[2])
    extras: list[Any] = [True if mask is None else mask, sinks] if sinks else [mask] if mask else []
    return b.node("attention", [q, k, v, *extras], q.dtype, (*q.shape[:3], v.shape[3]), causal=causal, **attrs)


def is_along_keys(x: Value, op: str) -> bool:
    dims = x.attrs.get("dims", [x.attrs.get("dim", -1)])
    return x.op == op and len(x.shape) == 4 and [dim % 4 for dim in dims] == [3]


def before_softmax(b: B, weights: Value) -> tuple[Value, Value | None] | None:
    """The scores, and the sinks if each head has one: a last column that is dropped after the softmax."""
    kept = without(weights, "cast")
    drops_last = is_along_keys(kept, "slice") and kept.attrs["stop"] == kept.shape[3] == kept.operand.shape[3] - 1
    softmax = without(kept.operand, "cast") if drops_last else kept
    if not is_along_keys(softmax, "softmax"):
        return None
    scores = without(softmax.operand, "cast")
    shifted = match(scores, ("sub", "scores", "shift"), {})
    if shifted and isinstance(shifted["shift"], Value) and shifted["shift"].shape[-1:] in ((), (1,)):
        scores = shifted["scores"]  # a softmax does not see what is taken from a whole row
    if not drops_last:
        return scores, None
    parts = match(scores, ("concat", "scores", "column"), {})
    if not parts or not is_along_keys(scores, "concat") or len(scores.args) != 2 or parts["column"].shape[3] != 1:
        return None
    column, heads = without(parts["column"], "expand", "cast"), scores.shape[1]
    if math.prod(column.shape) != heads or (1, 1, 1, *column.shape)[-3] != heads:
        return None
    return parts["scores"], b.reshape(column, [heads])


def unscaled(x: Value) -> tuple[Value, float]:
    factor = 1.0
    while (x := without(x, "cast")).op in ("mul", "div"):
        rest, number = x.args[::-1] if x.op == "mul" and number_in(x.args[0]) else x.args
        if not (by := number_in(number)) or not isinstance(rest, Value) or rest.shape != x.shape:
            break
        x, factor = rest, factor / by if x.op == "div" else factor * by
    return x, factor


def products_in(scores: Any) -> tuple[Value, dict[str, float], list[Value]] | None:
    """The matmul that the scores are made of, its scale and soft cap, and what is then added."""
    if not isinstance(scores, Value):
        return None
    core, factor = unscaled(scores)
    if core.op == "add" and factor == 1:
        for part, added in (core.args, core.args[::-1]):
            if isinstance(added, Value) and (found := products_in(part)):
                return found[0], found[1], [*found[2], added]
    attrs = {"scale": factor}
    if core.op == "tanh" and 2**-60 <= factor <= 2**60:
        core, inner = unscaled(core.operand)
        attrs = {"scale": inner * factor, "softcap": factor}
    return (core, attrs, []) if core.op == "matmul" and math.isfinite(attrs["scale"]) else None


def as_attention(b: B, weights: Value, v: Value) -> Value | None:
    """weights @ v, where the weights are softmax(q @ k.mT), perhaps with a scale, a soft cap, addends and sinks."""
    scores, sinks = before_softmax(b, weights) or (None, None)
    if not (found := products_in(scores)):
        return None
    products, attrs, addends = found
    q, turned = products.args
    assert isinstance(q, Value) and isinstance(turned, Value)
    same_heads = all(len(x.shape) == 4 and x.shape[:2] == weights.shape[:2] for x in (q, turned, v))
    if (
        not same_heads
        or products.shape != weights.shape
        or q.dtype != v.dtype
        or max(q.shape[3], v.shape[3]) > LARGEST_HEAD
    ):
        return None
    swap = [0, 1, 3, 2]
    k = turned.operand if turned.op == "transpose" and turned.attrs["perm"] == swap else b.transpose(turned, swap)
    if len(addends) > 1:
        addends = [
            functools.reduce(functools.partial(b.elementwise, "add"), (b.cast(x, torch.float32) for x in addends))
        ]
    return attention(b, q, k, v, addends[0] if addends else None, False, sinks, **attrs)


def spelled_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *args: Any, **keys: Any) -> Any:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -math.inf).to(q.dtype)
    return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, mask, *args, **keys)[0]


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
) -> Any:
    is_empty = not all((*k.shape, *v.shape))
    if dropout_p or out.dim() > 4 or (is_causal and attn_mask is not None) or is_empty:
        return b.traced(spelled_out, q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    q, k, v = (b.reshape(b.value(x), (1,) * (4 - len(x.shape)) + tuple(x.shape)) for x in (q, k, v))
    batch, heads = (1, 1, *out.shape)[-4:-2]
    q = b.expand(q, (batch, heads, *q.shape[2:]))
    queries, keys, mask = q.shape[2], k.shape[2], None if attn_mask is None else b.value(attn_mask)
    if is_causal and queries != keys:  # PyTorch's triangle begins at the top left, and tcc's ends at the bottom right
        mask = b.elementwise("le", b.iota((1, keys), 1), b.iota((queries, 1), 0))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return b.reshape(attention(b, q, k, v, mask, is_causal, scale=scale), out.shape)
