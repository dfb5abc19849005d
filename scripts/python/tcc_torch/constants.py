"""Tensors that are known when exporting: folded by PyTorch, and written in the shortest form."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .graph import DTYPES, Builder, ExportError, Graph, Value, dtype_name

LISTED_ELEMENTS = 4096


def without_repeats(x: torch.Tensor) -> torch.Tensor:
    """Cuts to size 1 each dim along which nothing changes."""
    for dim in range(x.dim()):
        first = x.narrow(dim, 0, 1).expand_as(x)
        if torch.equal(x, first) and (x.itemsize == 1 or torch.equal(x.signbit(), first.signbit())):
            x = x.narrow(dim, 0, 1)
    return x


class FoldingBuilder(Builder):
    """Takes a known tensor wherever a value is wanted."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # By a tensor's id: how to compute it in the graph, which beats listing a large one.
        self.recipes: dict[int, tuple[torch.Tensor, Callable[[], Any]]] = {}
        self.folded: dict[Value, torch.Tensor] = {}  # the tensor that a value stands for

    def value(self, x: Any, dtype: torch.dtype | None = None) -> Value:
        if not isinstance(x, Value):
            x = x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=dtype)
            known = x if x.dtype in DTYPES or not dtype else x.to(dtype)
            x = self.constant(known)
            self.folded[x] = known
        return self.cast(x, dtype or x.dtype)

    def constant(self, x: torch.Tensor) -> Value:
        dtype_name(x.dtype)
        if not x.numel():
            raise ExportError("a tensor cannot be empty")
        core = without_repeats(x)
        if core.numel() == 1:
            return self.filled(core.item(), x.dtype, x.shape)
        counts = x.dtype in (torch.int32, torch.int64) and core.numel() in core.shape
        if counts and len(steps := core.flatten().diff().unique()) == 1:
            iota, first = self.iota(x.shape, core.shape.index(core.numel()), x.dtype), int(core.flatten()[0])
            iota = iota if steps == 1 else self.elementwise("mul", iota, int(steps))
            return self.elementwise("add", iota, first) if first else iota
        if core.numel() > LISTED_ELEMENTS and id(x) in self.recipes:
            with contextlib.suppress(Exception):  # if the op has no rule for this form, listing is still right
                return self.value(self.recipes[id(x)][1]())
        return self.expand(self.filled(core.tolist(), x.dtype, core.shape), x.shape)
