"""Finds the ops that models spell out, so that they reach the compiler whole."""

import math
from typing import Any

from .graph import Builder, Value

# A pattern is (op, operand...), a name for whatever stands there, or a number.
CUBE = ("mul", ("mul", "x", "x"), "x")
TANH = ("tanh", ("mul", ("add", "x", ("mul", CUBE, 0.044715)), math.sqrt(2 / math.pi)))
GELU_TANH = ("mul", ("mul", "x", 0.5), ("add", TANH, 1))
RMS_NORM = ("mul", "x", ("rsqrt", ("add", "mean", "eps")))


def match(value: Any, pattern: Any, found: dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(pattern, str):
        return {**found, pattern: value} if found.get(pattern, value) is value else None
    if not isinstance(pattern, tuple):
        return found if not isinstance(value, Value) and math.isclose(value, pattern, rel_tol=1e-7) else None
    if not isinstance(value, Value) or value.op != pattern[0]:
        return None
    for args in (value.args, value.args[::-1]) if value.op in ("add", "mul") else (value.args,):
        so_far: dict[str, Any] | None = found
        for arg, part in zip(args, pattern[1:]):
            so_far = None if so_far is None else match(arg, part, so_far)
        if so_far is not None:
            return so_far
    return None


def as_rms_norm(b: Builder, product: Value) -> Value | None:
    found = match(product, RMS_NORM, {})
    if found and not isinstance(found["eps"], Value) and match(found["mean"], ("mean", ("mul", "x", "x")), found):
        x = found["x"]
        if found["mean"].attrs == {"dims": [len(x.shape) - 1], "keepdim": True}:
            return b.like("rms_norm", x, eps=found["eps"])
    # The weight comes next, perhaps after a cast back to the dtype that x had.
    for pattern in (("rms_norm", "x"), ("cast", ("rms_norm", ("cast", "x")))):
        for norm, weight in (product.args, product.args[::-1]):
            found = match(norm, pattern, {})
            if not found or not isinstance(norm, Value) or not isinstance(weight, Value):
                continue
            norm = norm.operand if norm.op == "cast" else norm
            if len(norm.args) == 1 and weight.shape == norm.shape[-1:] and weight.dtype == found["x"].dtype:
                return b.like("rms_norm", found["x"], weight, **norm.attrs)
    return None


def made_whole(b: Builder, product: Value) -> Value:
    """The larger op that a product completes, or else the product."""
    if found := match(product, GELU_TANH, {}):
        return b.like("gelu", found["x"], approximate="tanh")
    return as_rms_norm(b, product) or product


def unrepeated(b: Builder, x: Value) -> Value:
    """Keys or values [B, G, T, D] from their expansion to every query head."""
    found = match(x, ("reshape", ("expand", "groups")), {})
    if not found or len(x.shape) != 4:
        return x
    groups, (batch, _, *rest) = found["groups"], x.shape
    if len(groups.shape) != 5 or groups.shape != (batch, x.operand.shape[1], 1, *rest):
        return x
    return b.reshape(groups, (batch, groups.shape[1], *rest))
