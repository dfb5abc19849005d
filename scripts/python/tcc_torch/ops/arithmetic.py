"""Elementwise ops."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..graph import Value, spelled
from ..lowering import is_tensor
from ..patterns import made_whole
from .rules import B, composed, family, operands, refuse_if, rounded, rule


@family("neg abs sign relu exp expm1 log log1p sqrt rsqrt sin cos asin acos tanh asinh acosh erf erfc sigmoid silu")
def unary(op: str, b: B, out: Tensor, x: Any) -> Value:
    return b.value(x) if out.dtype == torch.bool else b.elementwise(op, b.value(x, out.dtype))


@family("floor ceil round")
def rounding(op: str, b: B, out: Tensor, x: Any, decimals: int = 0) -> Any:
    if decimals:
        return b.traced(to_decimals, rounded(b, b.value(x), out.dtype), decimals)
    return b.elementwise(op, rounded(b, b.value(x), out.dtype)) if out.is_floating_point() else x


def to_decimals(x: Tensor, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return ((x.float() * unit).round() / unit if decimals > 0 else (x.float() / unit).round() * unit).to(x.dtype)


def of_floats(name: str, function: Any) -> None:
    """An op that takes integers as floats, and rounds a 16-bit result once."""

    @composed(name)
    def widened(x: Tensor) -> Any:
        return function(x.to(torch.promote_types(x.dtype, torch.float32))).to(torch.result_type(x, 1.0))


of_floats("tan", lambda x: x.sin() / x.cos())
of_floats("atan", lambda x: x.atan2(x.new_ones(())))
of_floats("atanh", lambda x: (x.log1p() - (-x).log1p()) / 2)
# By halves of x, since exp(x) overflows a little before these do.
of_floats("sinh", lambda x: ((x / 2).expm1() - (x / -2).expm1()) * (x / 2).cosh())
of_floats("cosh", lambda x: (x / 2).exp() * ((x / 2).exp() / 2) + (x / -2).exp() * ((x / -2).exp() / 2))
of_floats("exp2", lambda x: 2**x)
of_floats("log2", lambda x: x.log() / math.log(2))
of_floats("log10", lambda x: x.log() / math.log(10))
of_floats("angle", lambda x: torch.where(x.isnan(), x, x.signbit() * math.pi))
# Without the NaN that its decomposition's gradient has at 0.
of_floats("sinc", lambda x: torch.where(x == 0, 1, (angle := torch.where(x == 0, 1, x) * math.pi).sin() / angle))


@composed("hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Scaled, so that the squares neither overflow nor vanish."""
    dtype, x, y = torch.result_type(x, y), x.float(), y.float()
    scale = torch.maximum(x.abs(), y.abs()).detach().clamp(2.0**-100, 2.0**100)
    length = ((x / scale).square() + (y / scale).square()).sqrt() * scale
    return torch.where(x.isinf() | y.isinf(), math.inf, length).to(dtype)


@composed("trunc")
def truncated(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor())


@composed("signbit")
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


@composed("copysign")
def copysign(x: Tensor, y: Any) -> Tensor:
    size = x.abs().to(torch.result_type(x, y) if torch.result_type(x, y).is_floating_point else torch.float32)
    return torch.where(signbit(torch.as_tensor(y)), -size, size)


composed("fmax")(lambda x, y: torch.where((x >= y) | y.isnan(), x, y))
composed("fmin")(lambda x, y: torch.where((x <= y) | y.isnan(), x, y))


@composed("isnan")
def isnan(x: Tensor) -> Tensor:
    return x != x


@rule("gelu")
def gelu(b: B, out: Tensor, x: Any, approximate: str = "none") -> Value:
    return b.like("gelu", b.value(x), approximate=approximate)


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


@rule("atan2")
def atan2(b: B, out: Tensor, *xs: Any) -> Value:
    return b.elementwise("atan2", *operands(b, out.dtype, *xs))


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


@composed("fmod")
def fmod(x: Tensor, y: Any) -> Tensor:
    """From a remainder of numbers that are not negative, which is exact."""
    if x.is_floating_point() or torch.result_type(x, y).is_floating_point:
        return torch.where(x < 0, -(-x % abs(y)), x % abs(y))
    return x - torch.div(x, y, rounding_mode="trunc").mul(y)


def toward_zero(x: Tensor, y: Any) -> Any:
    if torch.result_type(x, y).is_floating_point:
        return (x / y).trunc()
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


@rule("div true_divide")
def divide(b: B, out: Tensor, x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return b.traced(toward_zero, x, y)
    x, y = operands(b, product_dtype(out, x, y), x, y)
    if rounding_mode and out.is_floating_point():
        x, y = (b.value(rounded(b, z, z.dtype) if isinstance(z, Value) else z, torch.float32) for z in (x, y))
        return b.cast(floor_quotient(b, x, y), out.dtype)
    return b.cast(b.elementwise("div", x, divisor(b, out, y)), out.dtype)


rule("floor_divide")(lambda b, out, x, y: divide(b, out, x, y, "floor"))
rule("reciprocal")(lambda b, out, x: divide(b, out, 1, x))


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
    if y in ((1, 2, 3) if out.is_floating_point() else range(1, 64)):
        return functools.reduce(lambda product, _: b.elementwise("mul", product, x), range(1, int(y)), b.value(x))
    if y in (0.5, -0.5):
        return b.elementwise("sqrt" if y > 0 else "rsqrt", x)
    refuse_if(not out.is_floating_point(), "this power of integers")
    return b.elementwise("pow", x, y)


@family("eq ne lt le gt ge")
def compare(op: str, b: B, out: Tensor, *xs: Any) -> Value:
    x, y = (torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Value) else x for x in xs)
    dtype = torch.result_type(x, y)
    dtype = torch.int32 if dtype == torch.bool else dtype
    return b.elementwise(op, *(rounded(b, x, dtype) for x in operands(b, dtype, *xs)))


@family("", **{kind.format(op): op for kind in ("logical_{}", "bitwise_{}") for op in ("and", "or", "xor", "not")})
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


rule("masked_fill")(lambda b, out, x, mask, value: where(b, out, mask, value, x))


@rule("clamp clamp_min")
def clamp(b: B, out: Tensor, x: Any, low: Any = None, high: Any = None) -> Any:
    bounds = {key: bound for key, bound in (("min", low), ("max", high)) if bound is not None}
    if any(map(is_tensor, bounds.values())) or (len(bounds) == 2 and not low <= high):
        return b.traced(between, b.value(x, out.dtype), low, high)
    number = float if out.is_floating_point() else int
    return b.like("clamp", b.value(x, out.dtype), **{key: spelled(number(bound)) for key, bound in bounds.items()})


def between(x: Tensor, low: Any, high: Any) -> Tensor:
    for bound, choose in ((low, torch.maximum), (high, torch.minimum)):
        x = x if bound is None else choose(x, torch.as_tensor(bound, dtype=x.dtype))
    return x


rule("clamp_max")(lambda b, out, x, high: clamp(b, out, x, None, high))
rule("hardtanh")(lambda b, out, x, low=-1, high=1: clamp(b, out, x, low, high))


@rule("_to_copy to type_as prims::convert_element_type")
def convert(b: B, out: Tensor, x: Any, *_: Any, **__: Any) -> Value:
    x = b.value(x)
    if x.dtype.is_floating_point and out.dtype in (torch.int8, torch.uint8):  # PyTorch wraps where tcc saturates
        x = b.cast(rounded(b, x, x.dtype), torch.int32)
    return b.cast(x if out.is_floating_point() else rounded(b, x, x.dtype), out.dtype)


@rule("detach")
def detach(b: B, out: Tensor, x: Any) -> Any:
    return b.like("stop_gradient", b.value(x)) if out.is_floating_point() else x


@rule("_assert_async")
def assertion(b: B, out: None, holds: Any, message: str = "an assertion failed") -> None:
    b.check(b.value(holds, torch.bool), message)
