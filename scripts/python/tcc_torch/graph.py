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

from .lines import model_line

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
    torch.int8: "i8",
    torch.uint8: "u8",
}
NOTHING = "nothing"  # the output of a graph whose results are all empty
MOST_DIMS, MESSAGE_BYTES = 8, 1024
# The format's ops that take more than floats.
MOVES = {
    "cast",
    "reshape",
    "transpose",
    "expand",
    "slice",
    "concat",
    "pad",
    "dynamic_update",
    "take",
    "gather",
    "scatter",
    "index_add",
    "scatter_add",
}
ON_BOOLS = {"and", "or", "not", "where", "eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum", "max", "min"}
ON_INTEGERS = {"neg", "abs", "sign", "relu", "add", "sub", "mul", "div", "mod", "clamp", "sum", "argmax"}
ON_INTEGERS |= {"prod", "argmin", "cumsum", "cumprod", "cummax", "cummin", "sort", "argsort", "random"}
ON_INTEGERS |= {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "shift_left", "shift_right"}


class ExportError(Exception):
    """The module does something that a tcc graph cannot say."""


def dtype_name(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        raise ExportError("a complex tensor cannot be an input or an output; use view_as_real and view_as_complex")
    if dtype not in DTYPES:
        raise ExportError(f"tcc has no dtype {dtype}")
    return DTYPES[dtype]


def check_type(dtype: torch.dtype, shape: Sequence[int], what: str) -> None:
    try:
        dtype_name(dtype)
    except ExportError as error:
        raise ExportError(f"{what}: {error}") from None
    if not all(shape) or len(shape) > MOST_DIMS:
        raise ExportError(f"{what} has shape {list(shape)}, but cannot be empty or have more than {MOST_DIMS} dims")


def check_operands(op: str, args: Sequence[Value | float]) -> None:
    """Refuses here, where the model's line is known, what tcc would refuse."""
    dtypes = [arg.dtype for arg in args[op == "where" :] if isinstance(arg, Value)]
    if not dtypes or op in MOVES or op in ("scaled_matmul", "grouped_matmul"):
        return
    dtype = dtypes[0]
    if dtype.is_floating_point:
        fits = dtype.itemsize > 1
    else:
        fits = op in ON_BOOLS or (op in ON_INTEGERS and dtype != torch.bool)
    if not fits or (len(set(dtypes)) > 1 and op not in ("attention", "cross_entropy", "grad")):
        raise ExportError(f"tcc has no {op} of {' and '.join(sorted({dtype_name(each) for each in dtypes}))}")
    for number in () if dtype.is_floating_point or dtype == torch.bool else args:
        if not isinstance(number, Value) and not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max:
            raise ExportError(f"{number} does not fit {dtype_name(dtype)}")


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
    checks: dict[Value, str] = field(default_factory=dict)
    """Conditions that must hold in every run, and the message for each."""
    empty_inputs: dict[str, list[int]] = field(default_factory=dict)
    """The shapes of arguments with no elements, for which the format has no ports."""
    empty_outputs: dict[str, tuple[list[int], str, int]] = field(default_factory=dict)
    """The same for results, with each one's dtype and its place among all."""
    dims: dict[str, Any] = field(default_factory=dict)
    """Those that are given at run time. The values' `shape`s are then only examples."""

    def live_values(self, also: Value | None = None) -> set[Value]:
        live = {value for value, _ in self.outputs.values()} | set(self.checks) | ({also} if also else set())
        for node in reversed(self.nodes):
            if node in live:
                live.update(arg for arg in node.args if isinstance(arg, Value))
        return live

    def computes_like(self, other: Graph) -> bool:
        """Whether the outputs are the same expressions of the inputs."""
        numbers: dict[str, int] = {}

        def numbered(graph: Graph) -> dict[str, int]:
            own: dict[Any, int] = {}
            for x in graph.inputs + graph.nodes:
                args = [(own[arg],) if isinstance(arg, Value) else arg for arg in x.args]
                own[x] = numbers.setdefault(repr(x.name if x.op == "input" else (x.op, args, x.attrs)), len(numbers))
            return {name: own[value] for name, (value, _) in graph.outputs.items()}

        return numbered(self) == numbered(other)

    def to_dict(self) -> dict[str, Any]:
        live = self.live_values()
        checks = [{"name": holds.name, "message": message} for holds, message in self.checks.items()]
        return {
            "version": 1,
            "name": self.name,
            **({"dims": self.dims} if self.dims else {}),
            "mesh": [{"name": name, "size": size} for name, size in self.mesh.items()],
            "inputs": [
                {"name": x.name, "dtype": dtype_name(x.dtype), "shape": x.shape, **x.attrs}
                | ({} if x in live else {"x-unused": True})  # an argument may serve only for its shape
                for x in self.inputs
            ],
            "nodes": [
                {"name": n.name, "op": n.op, "args": [a.name if isinstance(a, Value) else a for a in n.args], **n.attrs}
                for n in self.nodes
                if n in live
            ],
            "outputs": [{"name": name, "value": value.name, **keys} for name, (value, keys) in self.outputs.items()],
            **({"checks": checks} if checks else {}),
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
        self.stack = ""  # of the model's call that is being exported
        self.uses: dict[str, int] = {}
        self.known: dict[str, Value] = {}

    def unique(self, name: str) -> str:
        self.uses[name] = self.uses.get(name, 0) + 1
        return name if self.uses[name] == 1 else self.unique(f"{name}_{self.uses[name]}")

    def input(self, name: str, like: torch.Tensor) -> Value:
        check_type(like.dtype, like.shape, f"'{name}'")
        self.graph.inputs.append(Value(self.unique(name), "input", (), {}, like.dtype, tuple(like.shape)))
        return self.graph.inputs[-1]

    def output(self, name: str, value: Value, **keys: Any) -> None:
        if name in self.graph.outputs:
            raise ExportError(f"two outputs would be called '{name}'")
        self.graph.outputs[name] = (value, keys)

    def check(self, holds: Value, message: str) -> None:
        """Makes a run fail unless all of `holds` is true. The file's folder would tie the graph to this machine."""
        line = model_line(self.stack)
        text = line._replace(file=os.path.basename(line.file)).says(message).replace("\n    ", ", in: ")
        self.graph.checks.setdefault(holds, " ".join(text.encode()[:MESSAGE_BYTES].decode(errors="ignore").split()))

    def node(
        self, op: str, args: Sequence[Value | float], to: torch.dtype, size: Sequence[int], /, **attrs: Any
    ) -> Value:
        check_type(to, size, "a tensor")
        check_operands(op, args)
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
