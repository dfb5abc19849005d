"""A tcc graph as it is built: values that know their type and the node that makes them."""

from __future__ import annotations

import json
import math
import os
import pathlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

# In the order of the runtime's tcc_dtype.
DTYPES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "bool",
}


class ExportError(Exception):
    """The module does something that a tcc graph cannot say."""


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise ExportError(f"tcc has no dtype {dtype}")
    return DTYPES[dtype]


@dataclass(eq=False, repr=False)
class Value:
    name: str
    op: str
    args: tuple[Value | float, ...]
    attrs: dict[str, Any]
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def operand(self) -> Value:
        assert isinstance(self.args[0], Value)
        return self.args[0]


@dataclass
class Graph:
    """What `export` returns."""

    name: str
    mesh: dict[str, int]
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Value] = field(default_factory=list)
    outputs: dict[str, tuple[Value, dict[str, Any]]] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The module's own parameters and state, by the names of the graph's inputs."""
    checkpoint: pathlib.Path | None = None
    """The file whose names the inputs have, if one was found."""

    def live_values(self) -> set[Value]:
        live = {value for value, _ in self.outputs.values()}
        for node in reversed(self.nodes):
            if node in live:
                live.update(arg for arg in node.args if isinstance(arg, Value))
        return live

    def to_dict(self) -> dict[str, Any]:
        live = self.live_values()
        return {
            "version": 1,
            "name": self.name,
            "mesh": [{"name": name, "size": size} for name, size in self.mesh.items()],
            "inputs": [
                {"name": x.name, "dtype": dtype_name(x.dtype), "shape": x.shape, **x.attrs} for x in self.inputs
            ],
            "nodes": [
                {"name": n.name, "op": n.op, "args": [a.name if isinstance(a, Value) else a for a in n.args], **n.attrs}
                for n in self.nodes
                if n in live
            ],
            "outputs": [{"name": name, "value": value.name, **keys} for name, (value, keys) in self.outputs.items()],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, a node to a line."""

        def text(value: Any) -> str:
            if isinstance(value, list) and value:
                return "[\n" + ",\n".join("    " + json.dumps(item) for item in value) + "\n  ]"
            return json.dumps(value)

        body = ",\n".join(f'  "{key}": {text(value)}' for key, value in self.to_dict().items())
        pathlib.Path(path).write_text("{\n" + body + "\n}\n")


def spelled(number: Any) -> Any:
    """JSON has no infinity or NaN, so the format takes them as text."""
    if isinstance(number, list):
        return [spelled(item) for item in number]
    return str(number) if isinstance(number, float) and not math.isfinite(number) else number


class Builder:
    """Adds nodes to a graph, each once, named after `scope`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.scope = ""
        self.uses: dict[str, int] = {}
        self.known: dict[str, Value] = {}

    def unique(self, name: str) -> str:
        self.uses[name] = self.uses.get(name, 0) + 1
        return name if self.uses[name] == 1 else self.unique(f"{name}_{self.uses[name]}")

    def input(self, name: str, like: torch.Tensor) -> Value:
        self.graph.inputs.append(Value(self.unique(name), "input", (), {}, like.dtype, tuple(like.shape)))
        return self.graph.inputs[-1]

    def node(
        self, op: str, args: Sequence[Value | float], to: torch.dtype, size: Sequence[int], /, **attrs: Any
    ) -> Value:
        dtype_name(to)
        if not all(size):
            raise ExportError("a tensor cannot be empty")
        key = repr((op, args, attrs))
        if key not in self.known:
            name = self.unique(f"{self.scope}/{op}" if self.scope else op)
            self.known[key] = Value(name, op, tuple(args), attrs, to, tuple(size))
            self.graph.nodes.append(self.known[key])
        return self.known[key]

    def like(self, op: str, x: Value, /, *rest: Value | float, **attrs: Any) -> Value:
        return self.node(op, [x, *rest], x.dtype, x.shape, **attrs)

    def resized(self, op: str, x: Value, dim: int, length: int, /, *rest: Value, **attrs: Any) -> Value:
        dim %= len(x.shape)
        return self.node(op, [x, *rest], x.dtype, (*x.shape[:dim], length, *x.shape[dim + 1 :]), dim=dim, **attrs)

    def filled(self, number: Any, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value:
        return self.node(
            "constant", [], dtype, shape, value=spelled(number), dtype=dtype_name(dtype), shape=list(shape)
        )

    def iota(self, shape: Sequence[int], dim: int, dtype: torch.dtype = torch.int64) -> Value:
        return self.node("iota", [], dtype, shape, shape=list(shape), dim=dim, dtype=dtype_name(dtype))

    def elementwise(self, op: str, *args: Value | float) -> Value:
        values = [arg for arg in args if isinstance(arg, Value)]
        dtype = torch.bool if op in ("eq", "ne", "lt", "le", "gt", "ge") else values[-1].dtype
        finite = [a if isinstance(a, Value) or math.isfinite(a) else self.filled(a, values[-1].dtype) for a in args]
        return self.node(op, finite, dtype, torch.broadcast_shapes(*(value.shape for value in values)))

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.node("cast", [x], dtype, x.shape, dtype=dtype_name(dtype))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        x = x.operand if x.op == "reshape" else x
        return x if x.shape == tuple(shape) else self.node("reshape", [x], x.dtype, shape, shape=list(shape))

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        if math.prod(shape) == math.prod(x.shape):
            return self.reshape(x, shape)
        return self.node("expand", [x], x.dtype, shape, shape=list(shape))

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        perm = [d % len(perm) for d in perm]
        return (
            x if perm == sorted(perm) else self.node("transpose", [x], x.dtype, [x.shape[d] for d in perm], perm=perm)
        )

    def slice(self, x: Value, dim: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        kept = range(x.shape[dim])[start:stop:step]
        if len(kept) == x.shape[dim]:
            return x
        return self.resized("slice", x, dim, len(kept), start=kept.start, stop=kept.stop, step=step)

    def take(self, x: Value, indices: Value, dim: int) -> Value:
        dim %= len(x.shape)
        return self.node("take", [x, indices], x.dtype, (*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]), dim=dim)

    def reduce(self, op: str, x: Value, dims: Any = None, keepdim: bool = False, **attrs: Any) -> Value:
        rank = len(x.shape)
        dims = sorted(d % rank for d in ([dims] if isinstance(dims, int) else dims or range(rank)) if rank)
        shape = [1 if d in dims else n for d, n in enumerate(x.shape) if keepdim or d not in dims]
        return self.node(op, [x], x.dtype, shape, dims=dims, keepdim=keepdim, **attrs)
