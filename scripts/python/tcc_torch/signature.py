"""The runtime's tcc_signature, and which part of each tensor a rank holds, as tcc_checkpoint.h tells."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from ctypes import CDLL, POINTER, Structure, c_bool, c_char_p, c_int, c_int8, c_int64, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .graph import DTYPES
from .memory import may_overlap

BY_INPUT = 2  # of tcc_balance
Orders = Mapping[str, Tensor]
"""The inputs that balance axes, by name: i32 permutations on the CPU."""
Index = tuple[slice | Tensor, ...]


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
        ("lengths", c_int8 * 8),
    )


class CSize(Structure):
    _fields_ = (("name", c_char_p), ("least", c_int64), ("most", c_int64))


class CLength(Structure):
    _fields_ = (("parts", c_int), ("terms", c_int64 * 16))


class CSignature(Structure):
    _fields_ = (
        ("workspace_bytes", c_int64),
        ("state_bytes", c_int64),
        ("mapped_bytes", c_int64),
        ("warm_up_bytes", c_int64),
        ("name", c_char_p),
        ("fingerprint", c_uint64),
        ("ranks", c_int),
        ("axis_count", c_int),
        ("axes", POINTER(CAxis)),
        ("pipeline_axis", c_int),
        ("input_count", c_int),
        ("output_count", c_int),
        ("tensors", POINTER(CTensor)),
        ("check_count", c_int),
        ("size_count", c_int),
        ("sizes", POINTER(CSize)),
        ("lengths", POINTER(CLength)),
    )


# What a Port calls, with the result and the arguments after the signature.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "tcc_axes_position": (c_int, POINTER(CAxes), c_int),
    "tcc_rank_uses": (c_bool, c_int, c_int),
    "tcc_signature_at": (c_bool, POINTER(c_int64), POINTER(CTensor), POINTER(CSignature)),
    "tcc_whole_index": (c_int64, c_int, c_int, c_int, c_int64, POINTER(c_void_p)),
}


def declare_functions(c: CDLL) -> None:
    for name, (result, *arguments) in FUNCTIONS.items():
        getattr(c, name).restype, getattr(c, name).argtypes = result, [POINTER(CSignature), *arguments]


def same_orders(some: Orders, others: Orders) -> bool:
    return all(name in others and torch.equal(order, others[name]) for name, order in some.items())


class Port:
    """An input or an output."""

    def __init__(self, c: CDLL, signature: CSignature, index: int) -> None:
        self.c, self.signature, self.index, self.raw = c, signature, index, signature.tensors[index]
        self.name: str = self.raw.name.decode()
        self.dtype: torch.dtype = list(DTYPES)[self.raw.dtype]
        self.shape, self.local_shape, self.strides = (
            tuple(sizes[: self.raw.dims]) for sizes in (self.raw.shape, self.raw.local_shape, self.raw.strides)
        )
        self.alias: int | None = self.raw.alias if index >= signature.input_count and self.raw.alias >= 0 else None
        self.varies = any(self.raw.lengths)
        self.is_partial = bool(self.raw.partial.count)
        self.sharding: list[CAxes] = self.raw.sharding[: self.raw.dims]
        alone = [axes.axes[0] for axes in self.sharding if axes.count == 1]
        self.is_permuted = any(signature.axes[axis].balance for axis in alone)
        self.order_names = {  # by axis
            axis: signature.tensors[signature.axes[axis].balance_input].name.decode()
            for axis in alone
            if signature.axes[axis].balance == BY_INPUT
        }
        self.known: dict[int, tuple[Orders, Index]] = {}  # by rank: what `held` last found

    @functools.cached_property
    def distribution(self) -> object:
        """Equal for two ports, of any graphs, whose ranks hold the same indices."""
        balances = [axes.count == 1 and self.signature.axes[axes.axes[0]].balance for axes in self.sharding]
        return self.shape, balances, [(self.place(rank), self.part(rank)) for rank in range(self.signature.ranks)]

    def sizes_from(self, shape: Sequence[int]) -> dict[int, int]:
        """By their numbers: the sizes that a whole tensor of this shape has a dim for."""
        sizes = {}
        for length, size in zip(self.raw.lengths, shape if len(shape) == len(self.shape) else ()):
            constant, *terms = self.signature.lengths[length].terms if length else [0]
            used = [(place, term) for place, term in enumerate(terms, 1) if term]
            if len(used) == 1 and used[0][0].bit_count() == 1:
                sizes[used[0][0].bit_length() - 1] = (size - constant) // used[0][1]
        return sizes

    def place(self, rank: int) -> tuple[int, ...]:
        """Which block the rank holds, along each dim."""
        return tuple(self.c.tcc_axes_position(self.signature, axes, rank) for axes in self.sharding)

    def part(self, rank: int) -> int:
        """Which addend of a partial tensor the rank holds."""
        return int(self.c.tcc_axes_position(self.signature, self.raw.partial, rank))

    def is_used(self, rank: int) -> bool:
        return bool(self.c.tcc_rank_uses(self.signature, self.index, rank))

    def own_orders(self, orders: Orders) -> Orders:
        if missing := [name for name in self.order_names.values() if name not in orders]:
            raise ValueError(f"the blocks of '{self.name}' depend on the input '{missing[0]}', which is missing")
        return {name: orders[name] for name in self.order_names.values()}

    def held(self, rank: int, orders: Orders) -> Index:
        """The index that takes what the rank holds from the whole tensor."""
        orders = self.own_orders(orders)
        if rank not in self.known or not same_orders(self.known[rank][0], orders):
            self.known[rank] = orders, self.find_held(rank, orders)
        return self.known[rank][1]

    def find_held(self, rank: int, orders: Orders) -> Index:
        pointers = (c_void_p * self.signature.axis_count)()
        for axis, name in self.order_names.items():
            pointers[axis] = orders[name].data_ptr()

        def along(dim: int) -> slice | Tensor:
            def index(position: int) -> int:
                return int(self.c.tcc_whole_index(self.signature, self.index, dim, rank, position, pointers))

            count = bisect.bisect(range(self.local_shape[dim]), False, key=lambda position: index(position) < 0)
            if not self.is_permuted:
                return slice(index(0), index(0) + count)
            line = torch.tensor([index(position) for position in range(count)], dtype=torch.int64, device="cpu")
            return line.view(count, *[1] * (len(self.shape) - 1 - dim))

        return tuple(map(along, range(len(self.shape))))

    def new_block(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # so that it counts its versions
            memory = torch.empty(self.raw.bytes, dtype=torch.uint8, device=device)
            return memory.view(self.dtype).as_strided(self.local_shape, self.strides)

    def is_block(self, x: Tensor, device: torch.device) -> bool:
        """Whether a rank can use x's memory as it is."""
        if (x.dtype, x.shape, x.device) != (self.dtype, self.local_shape, device) or x.data_ptr() % 16:
            return False
        return all(size == 1 or have == want for size, have, want in zip(x.shape, x.stride(), self.strides))

    def fill(self, block: Tensor, held: Tensor) -> None:
        """Leaves the padding alone."""
        part = block[tuple(map(slice, held.shape))]
        if not may_overlap(part):
            part.copy_(held)
            return
        offsets = torch.arange(self.raw.bytes // part.itemsize, device=part.device).as_strided(part.shape, self.strides)
        part.as_strided((self.raw.bytes // part.itemsize,), (1,))[offsets] = held = held.to(part.device)
        if not torch.allclose(part.double(), held.double(), rtol=0, atol=0, equal_nan=True):
            raise ValueError(f"the strides of '{self.name}' put several elements in one place, but they differ")

    def put(self, whole: Tensor, block: Tensor, rank: int, orders: Orders) -> None:
        held = self.held(rank, orders)
        sizes = [line.stop - line.start if isinstance(line, slice) else len(line) for line in held]
        whole[held] = block[tuple(map(slice, sizes))].to(whole.device)

    def join(self, blocks: Sequence[Tensor | None], orders: Orders) -> Tensor:
        """The whole tensor, from the blocks of all ranks."""
        held = [(rank, block) for rank, block in enumerate(blocks) if block is not None]
        if not self.is_partial and not any(axes.count for axes in self.sharding):
            return held[0][1]
        parts: dict[int, Tensor] = {}
        for rank, block in held:
            if self.part(rank) not in parts:
                parts[self.part(rank)] = block.new_zeros(self.shape)
            self.put(parts[self.part(rank)], block, rank, orders)
        return parts[0] if len(parts) == 1 else torch.stack(list(parts.values())).sum(0, dtype=self.dtype)
