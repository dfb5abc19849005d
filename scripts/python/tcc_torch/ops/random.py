"""Random numbers. Each draw has a stream of its own, so its values depend only on the seed and on their places."""

import math
from typing import Any

import torch
from torch import Tensor

from ..graph import Value
from .rules import B, composed, family, refuse_if, rule


def draw(b: B, distribution: str, shape: Any, generator: Any = None) -> Value:
    refuse_if(generator is not None, "a torch.Generator; the graph's input 'seed' takes its place")
    return b.random(distribution, shape)


@rule("rand rand_like")
def rand(b: B, out: Tensor, *_: Any, generator: Any = None, **__: Any) -> Value:
    x, steps = draw(b, "uniform", out.shape, generator), 2 / torch.finfo(out.dtype).eps
    if out.dtype != torch.float32:  # rounding would reach 1
        x = b.elementwise("div", b.elementwise("floor", b.elementwise("mul", x, steps)), steps)
    return b.cast(x, out.dtype)


@rule("randn randn_like")
def randn(b: B, out: Tensor, *_: Any, generator: Any = None, **__: Any) -> Value:
    return b.cast(draw(b, "normal", out.shape, generator), out.dtype)


@rule("exponential")
def exponential(b: B, out: Tensor, x: Any, rate: float = 1, generator: Any = None) -> Value:
    return b.cast(b.elementwise("div", draw(b, "exponential", out.shape, generator), rate), out.dtype)


def wide_bits(b: B, shape: Any, generator: Any) -> Value:
    """63 of them."""
    high, low = (draw(b, "bits", shape, generator) for _ in range(2))
    return b.elementwise("bitwise_xor", b.elementwise("shift_left", high, 31), low)


@family("randint randint_like")
def randint(op: str, b: B, out: Tensor, *args: Any, generator: Any = None, **_: Any) -> Value:
    low, high = (0, *(args[:-1] if op == "randint" else args[1:]))[-2:]
    refuse_if(not isinstance(high, int) or high - low > 2**48, "this range of random integers")
    offsets = b.elementwise("mod", wide_bits(b, out.shape, generator), high - low)
    return b.cast(b.elementwise("add", offsets, low), out.dtype)


@rule("randperm")
def randperm(b: B, out: Tensor, _: int, generator: Any = None, **__: Any) -> Value:
    return b.cast(b.like("argsort", wide_bits(b, out.shape, generator), dim=0), out.dtype)


@composed("uniform")
def uniform(x: Tensor, low: float = 0, high: float = 1, generator: Any = None) -> Tensor:
    drawn = (torch.rand(x.shape, generator=generator) * (high - low) + low).to(x.dtype)
    return torch.where(drawn == high, low, drawn)


@composed("normal_functional")
def normal_like(x: Tensor, mean: float = 0, deviation: float = 1, generator: Any = None) -> Tensor:
    return (torch.randn(x.shape, generator=generator) * deviation + mean).to(x.dtype)


@rule("normal")
def normal(b: B, out: Tensor, mean: Any = 0, deviation: Any = 1, *_: Any, generator: Any = None, **__: Any) -> Value:
    """No gradient passes, as in PyTorch."""
    mean, deviation, e = b.value(mean, torch.float32), b.value(deviation, torch.float32), b.elementwise
    if deviation.op != "constant":
        b.check(e("ge", deviation, 0), "a standard deviation is negative")
    drawn = e("add", e("mul", draw(b, "normal", out.shape, generator), deviation), mean)
    return b.like("stop_gradient", b.cast(drawn, out.dtype))


@rule("bernoulli")
def bernoulli(b: B, out: Tensor, x: Any, p: Any = None, generator: Any = None) -> Value:
    p, e = b.value(x if p is None else p, torch.float32), b.elementwise
    if p.op != "constant":
        b.check(e("and", e("ge", p, 0), e("le", p, 1)), "a probability is outside [0, 1]")
    return b.cast(e("lt", draw(b, "uniform", out.shape, generator), p), out.dtype)


@composed("native_dropout")
def dropout_and_mask(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand(x.shape) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


@rule("dropout")
def dropout(b: B, out: Tensor, x: Any, p: float, train: bool) -> Any:
    return b.traced(dropout_and_mask, x, p, train)[0] if train and p else x


@composed("rrelu")
def rrelu(x: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None) -> Tensor:
    return torch.where(x > 0, x, x * (uniform(x, low, high, generator) if training else (low + high) / 2))


@composed("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False, generator: Any = None) -> Tensor:
    """A race, in which each class arrives at the rate of its weight. It takes no sum, and so gives the same classes
    however they are sharded."""
    weights = weights.float()
    torch._assert_async(((weights >= 0) & (weights < math.inf)).all(), "a probability is negative, infinite or NaN")
    greatest = weights.amax(-1, keepdim=True)
    torch._assert_async((greatest > 0).all(), "all probabilities are zero")
    weights = weights / greatest
    if replacement or count == 1:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / torch.empty(weights.shape).exponential_(generator=generator)
    return speeds.argmax(-1) if replacement or count == 1 else speeds.topk(count).indices
