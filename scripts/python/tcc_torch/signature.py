"""The runtime's tcc_signature, and which part of each tensor a rank holds."""

from collections.abc import Mapping
from ctypes import POINTER, Structure, c_char_p, c_int, c_int8, c_int64, c_size_t, c_uint64
from typing import Any

import torch
from torch import Tensor

from .graph import DTYPES

HEAD_TAIL, BY_INPUT = 1, 2


class CAxis(Structure):
    _fields_ = (("name", c_char_p), ("size", c_int), ("balance", c_int), ("balance_input", c_int))


class CAxes(Structure):
    _fields_ = (("count", c_int8), ("axes", c_int8 * 8))


class CTensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("dims", c_int),
        ("shape", c_int64 * 8),
        ("local_shape", c_int64 * 8),
        ("strides", c_int64 * 8),
        ("bytes", c_int64),
        ("sharding", CAxes * 8),
        ("partial", CAxes),
        ("alias", c_int),
        ("stages", c_char_p),
    )


class CSignature(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("fingerprint", c_uint64),
        ("ranks", c_int),
        ("axis_count", c_int),
        ("axes", POINTER(CAxis)),
        ("pipeline_axis", c_int),
        ("input_count", c_int),
        ("output_count", c_int),
        ("tensors", POINTER(CTensor)),
    )


class Port:
    """An input or an output."""

    def __init__(self, signature: CSignature, index: int) -> None:
        self.signature, self.raw = signature, signature.tensors[index]
        self.name: str = self.raw.name.decode()
        self.dtype: torch.dtype = list(DTYPES)[self.raw.dtype]
        self.shape, self.local_shape, self.strides = (
            tuple(sizes[: self.raw.dims]) for sizes in (self.raw.shape, self.raw.local_shape, self.raw.strides)
        )
        self.alias: int | None = self.raw.alias if index >= signature.input_count and self.raw.alias >= 0 else None

    def position(self, axes: list[int], rank: int) -> int:
        sizes = [axis.size for axis in self.signature.axes[: self.signature.axis_count]]
        position = 0
        for axis in axes:
            position = position * sizes[axis] + rank // torch.Size(sizes[axis + 1 :]).numel() % sizes[axis]
        return position

    def part(self, rank: int) -> int:
        """Which addend of a partial tensor the rank holds."""
        return self.position(self.raw.partial.axes[: self.raw.partial.count], rank)

    def is_used(self, rank: int) -> bool:
        return not self.raw.stages or self.raw.stages[self.position([self.signature.pipeline_axis], rank)] == ord("1")

    def indices(self, dim: int, rank: int, orders: Mapping[str, Any]) -> slice | Tensor:
        """The whole tensor's indices that the rank holds along `dim`. `orders` has the inputs that balance axes."""
        axes = self.raw.sharding[dim].axes[: self.raw.sharding[dim].count]
        size, block, position = self.shape[dim], self.local_shape[dim], self.position(axes, rank)
        held = slice(min(size, position * block), min(size, (position + 1) * block))
        axis = self.signature.axes[axes[0]] if len(axes) == 1 else CAxis()
        if axis.balance == HEAD_TAIL:
            return torch.arange(size).view(-1, block // 2)[[position, -1 - position]].flatten()
        if axis.balance == BY_INPUT:
            return torch.as_tensor(orders[self.signature.tensors[axis.balance_input].name.decode()][held]).long().cpu()
        return held

    def new_block(self, device: torch.device) -> Tensor:
        memory = torch.empty(self.raw.bytes, dtype=torch.uint8, device=device)
        return memory.view(self.dtype).as_strided(self.local_shape, self.strides)

    def is_block(self, x: Tensor, device: torch.device) -> bool:
        """Whether a rank can use x's memory as it is."""
        if (x.dtype, x.shape, x.device) != (self.dtype, self.local_shape, device) or x.data_ptr() % 16:
            return False
        return all(size == 1 or have == want for size, have, want in zip(x.shape, x.stride(), self.strides))

    def cut(self, whole: Tensor, rank: int, device: torch.device, orders: Mapping[str, Any]) -> Tensor:
        """A view where the memory allows it, else a copy."""
        if whole.shape != self.shape:
            raise ValueError(f"'{self.name}' has shape {list(whole.shape)}, but the graph needs {list(self.shape)}")
        held = whole.detach()
        for dim in range(whole.dim()):
            held = held[(slice(None),) * dim + (self.indices(dim, rank, orders),)]
        if self.part(rank):
            return self.new_block(device).zero_()
        if self.is_block(held, device):
            return held
        block = self.new_block(device)
        block[tuple(map(slice, held.shape))] = held
        return block

    def join(self, blocks: list[Tensor | None], orders: Mapping[str, Any]) -> Tensor:
        held = [(rank, block) for rank, block in enumerate(blocks) if block is not None]
        if not self.raw.partial.count and not any(axes.count for axes in self.raw.sharding):
            return held[0][1]
        parts: dict[int, Tensor] = {}
        for rank, block in held:
            if self.part(rank) not in parts:
                parts[self.part(rank)] = block.new_zeros(self.shape)
            lines = [torch.arange(size)[self.indices(dim, rank, orders)] for dim, size in enumerate(self.shape)]
            where = tuple(line.view(-1, *[1] * (len(lines) - 1 - dim)) for dim, line in enumerate(lines))
            parts[self.part(rank)][where] = block[tuple(slice(len(line)) for line in lines)]
        return parts[0] if len(parts) == 1 else torch.stack(list(parts.values())).sum(0, dtype=self.dtype)
