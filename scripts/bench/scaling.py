#!/usr/bin/env python3
"""Times the compiler on large graphs: deep models, wide meshes, and many nodes. --million needs 12 GB."""

import functools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from plans import TCC, Json, print_table

D, F, HEADS, GROUPS, E = 8192, 28672, 64, 8, 128  # Llama 3 70B


class Builder:
    def __init__(self, mesh: dict[str, int] | None = None) -> None:
        axes = [{"name": name, "size": size} for name, size in (mesh or {}).items()]
        self.graph: Json = {"name": "large", "mesh": axes, "inputs": [], "nodes": [], "outputs": []}

    def input(self, shape: list[int], sharding: list[str | None] | None = None, dtype: str = "bf16") -> str:
        name = f"in{len(self.graph['inputs'])}"
        declared = {"sharding": sharding} if sharding else {}
        self.graph["inputs"].append({"name": name, "dtype": dtype, "shape": shape, **declared})
        return name

    def op(self, op: str, *args: str | float, **attributes: object) -> str:
        name = f"n{len(self.graph['nodes'])}"
        self.graph["nodes"].append({"name": name, "op": op, "args": args, **attributes})
        return name


def llama_layer(b: Builder, x: str, rope: tuple[str, str], batch: int, length: int) -> str:
    def heads(h: str, count: int) -> str:
        flat = b.op("linear", h, b.input([count * E, D], ["tp", "fsdp"]))
        return b.op("transpose", b.op("reshape", flat, shape=[batch, length, count, E]), perm=[0, 2, 1, 3])

    def rotated(t: str) -> str:
        high = b.op("neg", b.op("slice", t, dim=-1, start=E // 2))
        turned = b.op("concat", high, b.op("slice", t, dim=-1, stop=E // 2), dim=-1)
        return b.op("add", b.op("mul", t, rope[0]), b.op("mul", turned, rope[1]))

    h = b.op("rms_norm", x, b.input([D]))
    attended = b.op("attention", rotated(heads(h, HEADS)), rotated(heads(h, GROUPS)), heads(h, GROUPS), causal=True)
    merged = b.op("reshape", b.op("transpose", attended, perm=[0, 2, 1, 3]), shape=[batch, length, D])
    x = b.op("add", x, b.op("linear", merged, b.input([D, D], ["fsdp", "tp"])))
    h = b.op("rms_norm", x, b.input([D]))
    gate, up = (b.op("linear", h, b.input([F, D], ["tp", "fsdp"])) for _ in range(2))
    return b.op("add", x, b.op("linear", b.op("mul", b.op("silu", gate), up), b.input([D, F], ["fsdp", "tp"])))


def llama(layers: int, ranks: int, trains: bool = False) -> Json:
    b, batch, length = Builder({"fsdp": ranks // 8, "tp": 8}), ranks // 8, 8192
    tokens: list[str | None] = ["fsdp", "tp", None]
    x, dy = b.input([batch, length, D], tokens), b.input([batch, length, D], tokens)
    rope = b.input([length, E]), b.input([length, E])
    for _ in range(layers):
        x = llama_layer(b, x, rope, batch, length)
    b.graph["outputs"].append({"name": x, "sharding": tokens})
    for weight in b.graph["inputs"][4:] if trains else []:
        declared = {"sharding": weight["sharding"]} if "sharding" in weight else {}
        b.graph["outputs"].append({"name": b.op("grad", x, weight["name"], dy), **declared})
    return b.graph


def chain(nodes: int) -> Json:
    b = Builder()
    x = b.input([256, 1024], dtype="f32")
    for i in range(nodes):
        x = b.op("sin", x) if i % 2 else b.op("add", x, i % 97 + 1)
    b.graph["outputs"].append(x)
    return b.graph


def fan_out(nodes: int) -> Json:
    b = Builder()
    x = b.op("exp", b.input([256, 1024], dtype="f32"))
    b.graph["outputs"] += [b.op("add", x, i + 1) for i in range(nodes - 1)]
    return b.graph


def reductions(nodes: int) -> Json:
    b = Builder()
    x = b.input([256, 1024], dtype="f32")
    kinds = [("sum", [1]), ("max", [0, 1]), ("sum", [0])]
    for i in range(nodes // 2):
        b.graph["outputs"].append(b.op(kinds[i % 3][0], b.op("add", x, i + 1), dims=kinds[i % 3][1]))
    return b.graph


def compile_once(graph: pathlib.Path) -> tuple[float, float, int]:
    """CPU seconds in all and in fusing and splitting, and the peak of memory in bytes."""
    log = graph.with_suffix(".log")
    with log.open("w") as errors:
        command = [TCC, str(graph), "-o", str(graph.with_suffix(".cu")), "--time-passes"]
        _, status, usage = os.wait4(subprocess.Popen(command, stderr=errors).pid, 0)
    if status:
        raise SystemExit(log.read_text())
    passes = [line.split() for line in log.read_text().splitlines()]
    fusing = sum(float(words[1]) for words in passes if words[:-2] in (["fuse"], ["split"])) / 1000
    return usage.ru_utime + usage.ru_stime, fusing, usage.ru_maxrss * 1024


def measure(title: str, make: Callable[[], Json]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "graph.json")
        # In a child, since a process that is started from a large one reports that one's memory.
        if not (writer := os.fork()):
            path.write_text(json.dumps(make()))
            os._exit(0)
        os.waitpid(writer, 0)
        runs, deadline = [compile_once(path)], time.monotonic() + 10
        while len(runs) < 5 and time.monotonic() + runs[0][0] < deadline:
            runs.append(compile_once(path))
        seconds, fusing, peak = min(runs)
        with path.with_suffix(".cu").open() as source:  # by lines, to stay small
            kernels = sum("__global__" in line for line in source)
    return [title, f"{seconds:.3f}", f"{fusing:.3f}", f"{peak / 1e6:.0f}", str(kernels)]


def main() -> None:
    models = [(8, 8, False), (80, 8, False), (800, 8, False), (80, 4096, False), (2, 512, True), (80, 512, True)]
    rows = []
    for layers, ranks, trains in models:
        title = f"Llama 3 70B {'training step' if trains else 'forward'}, {layers} layers, {ranks} ranks"
        rows.append(measure(title, functools.partial(llama, layers, ranks, trains)))
    for title, shape in (("chain", chain), ("fan-out", fan_out), ("reductions", reductions)):
        for nodes in (10_000, 100_000, 1_000_000)[: 3 if "--million" in sys.argv else 2]:
            rows.append(measure(f"{title}, {nodes:,} nodes", functools.partial(shape, nodes)))
    heading = ["graph", "CPU seconds", "of which fusing", "peak MB", "distinct kernels"]
    print_table("Compile time on this machine, the best of up to five runs", heading, rows)


if __name__ == "__main__":
    main()
