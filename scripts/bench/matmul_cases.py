"""Graphs of one matmul and its epilogue."""

from typing import NamedTuple

from plans import Json


class Case(NamedTuple):
    epilogue: str
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    transposed: str = ""  # the operands whose outer dim in memory is k


# Each is a list of (name, op, operands and attributes), after the product h and, for a gate, g.
EPILOGUES: dict[str, list[tuple[str, str, Json]]] = {
    "none": [("y", "neg", {"args": ["h"]})],
    "gelu": [("y", "gelu", {"args": ["h"]})],
    "bias, gelu": [("z", "add", {"args": ["h", "bias"]}), ("y", "gelu", {"args": ["z"]})],
    "gate": [("z", "silu", {"args": ["h"]}), ("y", "mul", {"args": ["z", "g"]})],
    "relu, residual": [("z", "relu", {"args": ["h"]}), ("y", "add", {"args": ["z", "residual"]})],
    "silu, fp8 and maximum": [
        ("z", "silu", {"args": ["h"]}),
        ("size", "abs", {"args": ["z"]}),
        ("amax", "max", {"args": ["size"]}),
        ("y", "cast", {"args": ["z"], "dtype": "f8e4m3"}),
    ],
}


def graph_of(case: Case, bare: bool) -> Json:
    m, n, k = case[1:4]
    weight = {"dtype": case.dtype, "shape": [k, n], "layout": [0, 1] if "b" in case.transposed else [1, 0]}
    inputs: dict[str, Json] = {
        "a": {"dtype": case.dtype, "shape": [m, k], "layout": [1, 0] if "a" in case.transposed else [0, 1]},
        "b": weight,
        "b2": weight,
        "scale": {"dtype": "f32", "shape": [], "x-range": [0.1, 0.2]},
        "bias": {"dtype": case.dtype, "shape": [n]},
        "residual": {"dtype": case.dtype, "shape": [m, n]},
    }
    op, scales = ("scaled_matmul", ["scale", "scale"]) if case.dtype == "f8e4m3" else ("matmul", [])
    steps = [("h", op, {"args": ["a", "b", *scales]})] + [("g", op, {"args": ["a", "b2"]})] * (case.epilogue == "gate")
    nodes = [{"name": name, "op": op, **rest} for name, op, rest in steps + EPILOGUES[case.epilogue] * (not bare)]
    used = {arg for node in nodes for arg in node["args"]}
    return {
        "name": "model",
        "inputs": [{"name": name, **port} for name, port in inputs.items() if name in used],
        "nodes": nodes,
        "outputs": [node["name"] for node in nodes if node["name"] not in used],
    }
