"""A whole tensor's blocks, kept equal to it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .dtensors import held_by_this_rank, is_dtensor
from .memory import identity
from .signature import Orders, Port, same_orders

Blocks = list[Tensor | None]
"""A block for each rank of this process; None where a pipeline stage has no use for one."""


def converted(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    """A float may be rounded to another float. No other value may change."""
    if x.dtype == dtype:
        return x
    if x.is_complex() or (x.is_floating_point() and x.itemsize == 1):  # fp8 means nothing without its scale
        raise ValueError(f"'{name}' is {x.dtype}, but the graph needs {dtype}")
    result = x.to(dtype)
    if x.is_floating_point() and dtype.is_floating_point:
        size = x.abs().to(torch.promote_types(x.dtype, torch.float32))
        lost = (size > torch.finfo(dtype).max) & (size.isfinite() | ~result.float().isinf())
    else:
        lost = (result.to(x.dtype) != x) | (result.double() != x.double())
    if lost.any():
        raise ValueError(f"'{name}' holds {x[lost][0].item()}, which does not fit the graph's {dtype}")
    return result


def own_part(port: Port, x: Any, ranks: Sequence[int]) -> Tensor:
    def indices(held: Any) -> list[range] | None:
        lines = [range(line.start, line.stop) for line in held]
        return lines if all(lines) else None

    is_plain = len(ranks) == 1 and not (
        port.is_permuted or port.is_partial or any(p.is_partial() for p in x.placements)
    )
    if not is_plain or x.shape != port.shape or indices(port.held(ranks[0], {})) != indices(held_by_this_rank(x)):
        raise ValueError(f"'{port.name}' is a DTensor with another sharding or shape than the graph's")
    part: Tensor = x.detach().to_local()
    return part


class Cut(Blocks):
    """Blocks that stand for `whole`: views where its memory allows, and else copies, which `load` and `store` keep
    equal to it. Copies are made anew for each run, since PyTorch does not count writes through `.data` or NumPy.
    Once `whole` is None the blocks stand alone. Of a DTensor, `whole` is only this rank's part."""

    def __init__(self, port: Port, whole: Tensor, ranks: Sequence[int], device: torch.device) -> None:
        if not isinstance(whole, Tensor):
            raise TypeError(f"'{port.name}' must be a tensor, not {type(whole).__name__}")
        super().__init__([None] * len(ranks))
        self.port, self.ranks, self.device = port, ranks, device
        self.is_part = is_dtensor(whole)
        self.whole: Tensor | None = own_part(port, whole, ranks) if self.is_part else whole
        self.made: Blocks = list(self)
        self.copies: dict[int, int] = {}  # by the index of a block that is a copy: its version when it was loaded
        self.memory: object = None  # what the views are views of
        self.orders: Orders = {}

    def load(self, orders: Orders, written: bool = False, views: bool = True) -> None:
        """If the blocks are to be `written`, replicas cannot share a view."""
        if self.whole is not None and not all(map(operator.is_, self, self.made)):  # the caller has put in others
            self.whole = None
        if self.whole is None:
            if not same_orders(self.orders, orders):
                raise ValueError(f"'{self.port.name}' was cut with another {' or '.join(map(repr, self.orders))}")
            return
        port, whole = self.port, self.whole
        memory = (identity(whole), written)
        if memory == self.memory and not self.copies:
            return
        if whole.shape != port.shape and not self.is_part:
            raise ValueError(f"'{port.name}' has shape {list(whole.shape)}, but the graph needs {list(port.shape)}")
        if edited := [i for i, version in self.copies.items() if self.block(i)._version != version]:
            self.store(edited)
        if written:
            self.check_storable(whole)
        self.orders = port.own_orders(orders)
        viewed = set()
        for i, rank in enumerate(self.ranks):
            if not port.is_used(rank):
                continue
            held, place = whole if self.is_part else whole.detach()[port.held(rank, orders)], port.place(rank)
            is_view = views and not port.is_permuted and not port.part(rank) and not (written and place in viewed)
            if is_view and port.is_block(held, self.device):
                self[i] = self.made[i] = held
                viewed.add(place)
                self.copies.pop(i, None)
            else:
                self.load_copy(i, held)
        self.memory = memory

    def block(self, i: int) -> Tensor:
        block = self[i]
        assert block is not None
        return block

    def load_copy(self, i: int, held: Tensor) -> None:
        port = self.port
        if i not in self.copies:
            self[i] = port.new_block(self.device)
        try:
            if port.part(self.ranks[i]):
                self.block(i).zero_()
            else:
                port.fill(self.block(i), converted(port.name, held, port.dtype))
        finally:
            self.made[i], self.copies[i] = self[i], self.block(i)._version

    def check_storable(self, whole: Tensor) -> None:
        if whole.dtype != self.port.dtype:
            why = f"is {whole.dtype}, where the graph has {self.port.dtype}"
        elif self.port.is_partial and len(self.ranks) < self.port.signature.ranks:
            why = "is a sum over processes"
        else:
            return
        raise ValueError(f"'{self.port.name}' is written in place but {why}; cut it with copy=True")

    def store(self, chosen: Sequence[int] | None = None) -> None:
        """Carries what was written to the copies back to the whole."""
        if self.whole is None or not self.copies:
            return
        self.check_storable(self.whole)
        with torch.inference_mode():  # which may write any tensor
            if self.is_part:
                self.whole.copy_(self.block(0)[tuple(map(slice, self.whole.shape))])
            elif self.port.is_partial:
                self.whole.copy_(self.port.join(self, self.orders))
            else:
                for i in self.copies if chosen is None else chosen:
                    self.port.put(self.whole, self.block(i), self.ranks[i], self.orders)
        self.copies = {i: self.block(i)._version for i in self.copies}


def memory_of(blocks: Blocks) -> list[Tensor]:
    """What a write to the blocks changes."""
    if isinstance(blocks, Cut) and blocks.whole is not None:
        return [blocks.whole]
    return [block for block in blocks if block is not None]


def note_write(blocks: Blocks) -> None:
    """Tells autograd and every Cut that a run has written the blocks."""
    torch.autograd.graph.increment_version([block for block in blocks if block is not None])
    if isinstance(blocks, Cut):
        blocks.store()
