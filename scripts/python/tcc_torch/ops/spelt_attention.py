"""Finds attention in the matmuls and the softmax that models spell out."""

import functools
import math
from typing import Any, NamedTuple

import torch

from ..graph import Value
from ..patterns import match
from .attention import ARITHMETIC, LARGEST_HEAD, NEGLIGIBLE, Lead, attention, number_in, regrouped, without
from .rules import B

ABSORBED = 1e20  # added to a negligible score, nothing so small changes it


class Term(NamedTuple):
    """A value that broadcasts to the scores, where they have these leading dims."""

    value: Value
    lead: Lead


class Scores(NamedTuple):
    products: Value
    attrs: dict[str, float]
    addends: tuple[Term, ...] = ()
    seen: tuple[Term, ...] = ()


def bare(x: Value) -> Value:
    """Before casts, and reshapes of the leading dims."""
    while (x := without(x, "cast")).op == "reshape" and x.operand.shape[-2:] == x.shape[-2:]:
        x = x.operand
    return x


def is_along_keys(x: Value, op: str) -> bool:
    dims = x.attrs.get("dims", [x.attrs.get("dim", -1)])
    return x.op == op and len(x.shape) > 2 and dims in ([-1], [len(x.shape) - 1])


def before_softmax(b: B, weights: Value) -> tuple[Value, Value | None] | None:
    """The scores, and the sinks if each head has one: a last column that is dropped after the softmax."""
    kept = bare(weights)
    drops_last = is_along_keys(kept, "slice") and kept.attrs["stop"] == kept.shape[-1] == kept.operand.shape[-1] - 1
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
    if not parts or not is_along_keys(scores, "concat") or len(scores.args) != 2 or parts["column"].shape[3:] != (1,):
        return None
    column, heads = without(parts["column"], "expand", "cast"), scores.shape[1]
    if (
        math.prod(column.shape) != heads
        or (1, 1, 1, *column.shape)[-3] != heads
        or scores.shape[:2] != weights.shape[:-2]
    ):
        return None
    return parts["scores"], b.reshape(column, [heads])


def unscaled(x: Value) -> tuple[Value, float]:
    factor = 1.0
    while (x := bare(x)).op in ("mul", "div"):
        rest, number = x.args[::-1] if x.op == "mul" and number_in(x.args[0]) else x.args
        if not (by := number_in(number)) or not isinstance(rest, Value) or rest.shape != x.shape:
            break
        x, factor = rest, factor / by if x.op == "div" else factor * by
    return x, factor


def unfilled(b: B, x: Value) -> tuple[Any, Term, float] | None:
    """What x was before some of it was filled with a negligible number; where it was not; and that number."""
    for filled in (1, 2) if x.op == "where" else ():
        number, seen = number_in(x.args[filled]), x.operand
        if number is not None and number <= NEGLIGIBLE:
            if filled == 1:
                seen = b.elementwise("not", seen)
                if x.operand in b.folded:
                    b.folded[seen] = ~b.folded[x.operand]
            return x.args[3 - filled], Term(seen, x.shape[:-2]), number
    return None


def products_in(b: B, scores: Any) -> Scores | None:
    """The product that the scores are made of, its scale and soft cap, and what is then added or hidden."""
    if not isinstance(scores, Value):
        return None
    core, factor = unscaled(scores)
    if core.op in ("add", "sub") and factor == 1:
        for part, added in (core.args, core.args[::-1]) if core.op == "add" else (core.args,):
            if isinstance(added, Value) and (found := products_in(b, part)):
                added = added if core.op == "add" else b.like("neg", added)
                return found._replace(addends=(*found.addends, Term(added, core.shape[:-2])))
    if factor == 1 and (fill := unfilled(b, core)) and fill[2] == -math.inf and (found := products_in(b, fill[0])):
        return found._replace(seen=(*found.seen, fill[1]))
    attrs = {"scale": factor}
    if core.op == "tanh" and 2**-60 <= factor <= 2**60:
        core, inner = unscaled(core.operand)
        attrs = {"scale": inner * factor, "softcap": factor}
    return Scores(core, attrs) if core.op in ("matmul", "einsum") and math.isfinite(attrs["scale"]) else None


def in_order(b: B, x: Value, letters: str, wanted: str) -> Value | None:
    return b.transpose(x, [letters.index(letter) for letter in wanted]) if sorted(letters) == sorted(wanted) else None


def queries_and_keys(b: B, products: Value) -> tuple[Value, Value] | None:
    x, y = products.args
    assert isinstance(x, Value) and isinstance(y, Value)
    if products.op == "matmul":
        swap = [*range(len(y.shape) - 2), len(y.shape) - 1, len(y.shape) - 2]
        return x, y.operand if y.op == "transpose" and y.attrs["perm"] == swap else b.transpose(y, swap)
    *terms, result = terms_of(products.attrs["spec"])
    depth = "".join(set(terms[0]) - set(result))
    for own, other in ((0, 1), (1, 0)) if len(depth) == 1 else ():
        q = in_order(b, (x, y)[own], terms[own], result[:-1] + depth)
        k = in_order(b, (x, y)[other], terms[other], result[:-2] + result[-1:] + depth)
        if q and k:
            return q, k
    return None


def terms_of(spec: str) -> list[str]:
    return spec.replace(" ", "").replace("->", ",").split(",")


def leads_in(x: Value | float, depth: int = 3) -> list[Lead]:
    """The leading dims that the parts of a bias had before they were merged into one."""
    if not isinstance(x, Value) or len(x.shape) != 3:
        return []
    if x.op == "reshape" and x.operand.shape[-2:] == x.shape[-2:]:
        return [x.operand.shape[:-2]]
    return [lead for y in x.args for lead in leads_in(y, depth - 1)] if depth and x.op in ARITHMETIC else []


def mask_of(b: B, found: Scores, lead: Lead) -> Value | None:
    addends, seen = ([regrouped(b, *term, lead) for term in terms] for terms in (found.addends, found.seen))
    if len(addends) > 1:
        addends = [
            functools.reduce(functools.partial(b.elementwise, "add"), (b.cast(x, torch.float32) for x in addends))
        ]
    if not seen:
        return addends[0] if addends else None
    mask = functools.reduce(functools.partial(b.elementwise, "and"), seen)
    return b.elementwise("where", mask, addends[0], -math.inf) if addends else mask


def with_fill(b: B, q: Value, mask: Value | None, seen: Value, number: float) -> tuple[Value, Value]:
    """A finite fill hides a key too, unless the query sees none. It then weighs them all, and gets no gradient."""
    if seen in b.folded and bool(torch.atleast_1d(b.folded[seen]).any(-1).all()):
        return q, b.elementwise("where", seen, mask, -math.inf) if mask else seen
    sees = b.reduce("max", b.reshape(seen, seen.shape or (1,)), -1, keepdim=True)
    bias = b.elementwise("where", seen, b.cast(mask, torch.float32) if mask else b.filled(0, torch.float32), number)
    counts = b.elementwise("or", seen, b.elementwise("not", sees))
    return b.elementwise("where", sees, q, 0), b.elementwise("where", counts, bias, -math.inf)


def is_absorbed(b: B, found: Scores) -> bool:
    """Whether each score that is not filled is known to outweigh those that are."""
    known = [b.folded.get(term.value) for term in found.addends]
    return not found.seen and all(x is not None and bool((x.float().abs() < ABSORBED).all()) for x in known)


def as_attention(b: B, weights: Value, v: Value) -> Value | None:
    """weights @ v, where the weights are softmax(q @ k.mT), perhaps with a scale, a soft cap, masks and sinks."""
    scores, sinks = before_softmax(b, weights) or (None, None)
    fill = unfilled(b, bare(scores)) if isinstance(scores, Value) and not sinks else None
    fill = fill if fill and math.isfinite(fill[2]) else None
    found = products_in(b, fill[0] if fill else scores)
    if not found or (fill and not is_absorbed(b, found)) or not (factors := queries_and_keys(b, found.products)):
        return None
    (q, k), shape = factors, found.products.shape
    if (
        not q.shape[:-2] == k.shape[:-2] == shape[:-2]
        or v.shape[:-2] != weights.shape[:-2]
        or (math.prod(shape), shape[-2:]) != (math.prod(weights.shape), weights.shape[-2:])
        or q.dtype != v.dtype
        or max(q.shape[-1], v.shape[-1]) > LARGEST_HEAD
    ):
        return None
    leads = [weights.shape[:-2], bare(weights).shape[:-2], shape[:-2]]
    leads += [lead for term in found.addends for lead in (term.lead, *leads_in(term.value))]
    finest = max((lead for lead in leads if math.prod(lead) == math.prod(leads[0])), key=len)
    lead = weights.shape[:2] if sinks else (finest[0], math.prod(finest[1:]))
    q, k, v = (b.reshape(x, (*lead, *x.shape[-2:])) for x in (q, k, v))
    mask = mask_of(b, found, lead)
    if fill:
        q, mask = with_fill(b, q, mask, regrouped(b, *fill[1], lead), fill[2])
    result = attention(b, q, k, v, mask, False, sinks, **found.attrs)
    return b.reshape(result, (*weights.shape[:-1], v.shape[-1]))


def einsum_as_attention(b: B, terms: list[str], xs: list[Value]) -> Value | None:
    for own, other in ((0, 1), (1, 0)):
        weights, depth = terms[own], "".join(set(terms[other]) - set(terms[own]))
        letters = weights[:-1] + depth
        if len(weights) < 3 or len(depth) != 1 or sorted(letters) != sorted(terms[2]):
            continue
        if terms[2].index(depth) - len(letters) in b.varying_dims:
            continue
        v = in_order(b, xs[other], terms[other], weights[:-2] + weights[-1] + depth)
        if v and (result := as_attention(b, xs[own], v)):
            return in_order(b, result, letters, terms[2])
    return None
