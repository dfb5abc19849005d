#!/usr/bin/env python3
"""Times tcc's Hopper matmul beside cuBLASLt: bare products, and epilogues against the library and a second kernel.

Only a matmul with an epilogue is tcc's own, so a bare product is given a negation, which the peer is spared. The peer
is the same graph under --no-hopper. With --rehearse it takes small sizes and the host twin, and its times mean nothing.
"""

import functools
import pathlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from in_torch import difference, median_us, random_block
from plans import Json, print_table, report, save

import tcc_torch

REHEARSE = "--rehearse" in sys.argv


class Case(NamedTuple):
    epilogue: str
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    transposed: str = ""  # the operands whose outer dim in memory is k


CASES = [
    Case("none", 8192, 8192, 8192),
    Case("none", 8192, 4096, 4096),
    Case("none", 8192, 4096, 4096, "f16"),
    Case("none", 8192, 4096, 14336, transposed="b"),
    Case("none", 14336, 4096, 8192, transposed="ab"),
    Case("none", 1024, 7168, 8192),
    Case("none", 16384, 3072, 768),
    Case("none", 512, 4096, 4096),
    Case("none", 1001, 1000, 328),
    Case("none", 8192, 7168, 8192, "f8e4m3"),
    Case("none", 8192, 7168, 3584, "f8e4m3"),
    Case("gelu", 16384, 3072, 768),
    Case("gelu", 8192, 16384, 4096),
    Case("bias, gelu", 16384, 4096, 1024),
    Case("gate", 8192, 14336, 4096),
    Case("gate", 8192, 8192, 2048),
    Case("gate", 32, 14336, 4096),
    Case("relu, residual", 8192, 4096, 4096),
    Case("silu, fp8 and maximum", 8192, 7168, 8192, "f8e4m3"),
]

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
    m, n, k = (size % 128 + 64 if REHEARSE else size for size in case[1:4])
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


def build(graph: Json, options: list[str]) -> tcc_torch.Library:
    with tempfile.TemporaryDirectory() as folder:
        return tcc_torch.build(save(graph, pathlib.Path(folder)), options=options)


def row(case: Case, ours: tcc_torch.Library, theirs: tcc_torch.Library) -> list[str]:
    graph = graph_of(case, bare=False)
    inputs = {port["name"]: random_block(port, port["shape"], {}) for port in graph["inputs"]}
    with ours.load() as own, theirs.load() as peer:
        blocks = own.cut(inputs, copy=True)
        results = [list(program(blocks).values()) for program in (own, peer)]
        runs = [functools.partial(program.run, blocks, program.run(blocks)) for program in (own, peer)]
        times = median_us(*runs, runs=1 if REHEARSE else 15)
    sign = -1 if case.epilogue == "none" else 1
    worst = max(difference(sign * a.float(), b) for a, b in zip(*results, strict=True))
    fused = "wgmma" in report(graph)["steps"][0].get("forms", [])
    shape = f"{case.m} x {case.n} x {case.k}, {case.dtype}" + f", {case.transposed} transposed" * bool(case.transposed)
    chosen = "" if case.epilogue == "none" else "inside" if fused else "apart"
    return [case.epilogue, shape, *(f"{us:.1f}" for us in times), f"{times[1] / times[0]:.2f}", chosen, f"{worst:.0e}"]


def main() -> int:
    if not REHEARSE and torch.cuda.get_device_capability() != (9, 0):
        print("\nThis GPU is not a Hopper, so tcc's own matmul was not timed.")
        return 0
    cases = CASES[-6::5] if REHEARSE else CASES
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        # Launches are so dear here that every epilogue goes inside.
        target = save({"name": "eager", "base": "h100", "launch_ns": 10**6}, pathlib.Path(folder))
        ours = pool.map(lambda case: build(graph_of(case, False), ["--target", str(target)]), cases)
        theirs = pool.map(lambda case: build(graph_of(case, case.epilogue == "none"), ["--no-hopper"]), cases)
        rows = [row(*built) for built in list(zip(cases, ours, theirs))]
    title = "A rehearsal: these times mean nothing" if REHEARSE else f"Timed on {torch.cuda.get_device_name()}, in us"
    heading = ["epilogue", "m x n x k", "tcc's matmul", "cuBLASLt", "speed", "the model puts it", "results differ by"]
    print_table(title, heading, rows)
    return any(not float(cells[-1]) < 0.03 for cells in rows)


if __name__ == "__main__":
    sys.exit(main())
