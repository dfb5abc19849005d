"""Python's integers and bools that come from a tensor's `item()`. They may decide assertions, and nothing else."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from .constants import FoldingBuilder
from .graph import ExportError, Value

OPERATORS = {getattr(operator, name): name for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul")}
OPERATORS |= {operator.and_: "bitwise_and", operator.or_: "bitwise_or"}
ITEM = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
FROM_DATA = "tcc cannot express a Python number or a shape that depends on the data"


@dataclass
class Scalar:
    value: Value  # an i64 with no dims


def on_scalars(b: FoldingBuilder, target: Any, args: Any) -> Scalar | None:
    if target in ITEM and not args[0].dtype.is_floating_point:
        return Scalar(b.reshape(b.value(args[0], torch.int64), ()))
    if not all(
        isinstance(x, Scalar | int) for x in args[: 1 if target is torch.ops.aten._assert_scalar.default else None]
    ):
        target = None
    xs = [x.value if isinstance(x, Scalar) else int(x) for x in args if isinstance(x, Scalar | int)]
    if target is torch.ops.aten._assert_scalar.default:
        b.check(b.value(xs[0], torch.bool), "an assertion failed")
        return None
    if target is torch.sym_ite:
        return Scalar(b.elementwise("where", b.value(xs[0], torch.bool), b.value(xs[1], torch.int64), xs[2]))
    if target is torch.sym_not:
        target, xs = operator.eq, [xs[0], 0]
    if target not in OPERATORS:
        raise ExportError(FROM_DATA)
    return Scalar(b.cast(b.elementwise(OPERATORS[target], *xs), torch.int64))
