"""The attention op, and PyTorch's own."""

import math
from typing import Any

import torch
from torch import Tensor

from ..constants import without_repeats
from ..graph import Value
from ..patterns import match, unrepeated
from .rules import B, rule

Lead = tuple[int, ...]  # the dims of the scores before their queries and keys, which models merge and split
LARGEST_HEAD = 256  # that tcc's kernels take
ARITHMETIC = ("add", "sub", "mul")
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


def regrouped(b: B, x: Value, own: Lead, lead: Lead, depth: int = 3) -> Value:
    """What broadcasts to scores with the dims `own`, for those with `lead`. The reshape goes before a bias's last ops,
    since tcc cannot follow its gradient through one."""
    if own == lead or len(x.shape) <= 2:
        return x
    if math.prod(x.shape[:-2]) == 1:
        result = b.reshape(x, x.shape[-2:])
        if x in b.folded:
            b.folded[result] = b.folded[x].reshape(result.shape)
        return result
    if depth and x.op in ARITHMETIC:
        return b.elementwise(
            x.op, *(regrouped(b, y, own, lead, depth - 1) if isinstance(y, Value) else y for y in x.args)
        )
    return b.reshape(b.expand(x, (*own, *x.shape[-2:])), (*lead, *x.shape[-2:]))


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
    if mask.op == "reshape" and mask.shape[-2:] == mask.operand.shape[-2:] and math.prod(mask.shape[:-2]) > 1:
        mask = regrouped(b, mask.operand, mask.operand.shape[:-2], mask.shape[:-2])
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
