"""The two ways to say an op: a `rule` makes nodes, and what is `composed` calls other ops, as plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..graph import ExportError, Value, dtype_name
from ..lowering import RULES, Rule, is_tensor
from ..lowering import Lowering as B

__all__ = ["B", "checked", "composed", "family", "operands", "refuse_if", "rounded", "rule", "with_dim"]

Function = TypeVar("Function", bound=Rule)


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


def composed(names: str) -> Callable[[Function], Function]:
    """For an op that PyTorch does not decompose, or only into something slow, or with another gradient."""

    def register(function: Function) -> Function:
        rule(names)(lambda b, out, *args, **kwargs: b.traced(function, *args, **kwargs))
        return function

    return register


def refuse_if(condition: Any, what: str) -> None:
    if condition:
        raise ExportError(f"tcc cannot express {what}")


def operands(b: B, dtype: torch.dtype, *xs: Any) -> list[Any]:
    """Tensors cast to `dtype`. Numbers stay numbers, if there is a tensor to give them their dtype."""
    named = any(map(is_tensor, xs))
    number = float if dtype.is_floating_point else int
    return [number(x) if named and not is_tensor(x) else b.value(x, dtype) for x in xs]


def rounded(b: B, x: Any, dtype: torch.dtype) -> Any:
    """x as PyTorch holds it, where the last bit decides a result. tcc may keep 16-bit floats and numbers in f32."""
    if not dtype.is_floating_point or dtype.itemsize != 2:
        return x
    if not isinstance(x, Value):
        return torch.tensor(x, dtype=torch.float32).to(dtype).item()
    return x if x.op in ("input", "constant", "cast") else b.like("cast", x, dtype=dtype_name(dtype))


def with_dim(b: B, x: Any) -> Value:
    """PyTorch lets an op name dim 0 of a 0-dim tensor."""
    return b.reshape(b.value(x), x.shape or (1,))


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
    if not (core.op in ("argmax", "argmin", "argsort") and core.operand.shape[core.attrs["dim"]] <= size):
        core = b.cast(core, torch.int64)
        inside = b.elementwise("and", b.elementwise("ge", core, low), b.elementwise("lt", core, size))
        b.check(inside if but is None else b.elementwise("or", inside, b.elementwise("eq", core, but)), message)
    return b.value(indices, torch.int64 if indices.dtype.itemsize == 1 else None)
