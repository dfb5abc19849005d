#!/usr/bin/env python3
"""Holds the cost model against collective matmuls that others have timed and published.

Each machine's rates, and the model's cost of a step and share of interference, were set from the rows marked as
fitted. The others were held out of that, though they were in view when the model's form was chosen.
`hidden` is (base - overlapped) / (base - matmul alone).
"""

import pathlib
import re
import statistics
import tempfile
from typing import NamedTuple

from plans import ROOT, Json, print_table, report

# The built-in target that a machine starts from, and the figures in which it differs.
MACHINES: dict[str, tuple[str, dict[str, int]]] = {
    "A800": ("a100", {"link_gb_per_s": 136, "copy_gb_per_s": 160}),
    "H800": ("h100", {"link_gb_per_s": 155, "copy_gb_per_s": 160}),
    "H100 500 W": ("h100", {"half_gflops": 605_000, "link_gb_per_s": 265, "memory_gb_per_s": 2400}),
    "H100": ("h100", {}),
}


class Row(NamedTuple):
    source: str
    machine: str
    gpus: int
    gathers: bool
    m: int
    n: int
    k: int
    matmul: float | None
    base: float | None
    overlapped: float
    fitted: bool = False
    overheads: bool = False  # It seems to show launch overhead or tuning as much as hardware: only the base counts.


FLUX, RECIPES = "Flux, performance_report.md", "symm-mem-recipes, README"
JAX, KITTENS = "JAX, collective_matmul.md", "ParallelKittens, table 3"
ROWS = [
    Row(FLUX, "A800", 8, True, 4096, 6144, 12288, 2438, 3099, 2469, fitted=True),
    Row(FLUX, "A800", 8, False, 4096, 12288, 6144, 2453, 3100, 2508),
    Row(FLUX, "H800", 8, True, 4096, 6144, 12288, 846, 1429, 957, fitted=True),
    Row(FLUX, "H800", 8, False, 4096, 12288, 6144, 818, 1408, 932),
    Row(RECIPES, "H100 500 W", 8, True, 4096, 1792, 4096, 105, 230, 213, fitted=True),
    Row(RECIPES, "H100 500 W", 8, True, 16384, 1792, 4096, 391, 819, 514),
    Row(RECIPES, "H100 500 W", 8, True, 4096, 3584, 8192, 403, 652, 543),
    Row(RECIPES, "H100 500 W", 8, True, 8192, 3584, 8192, 828, 1291, 948, fitted=True),
    Row(RECIPES, "H100 500 W", 8, True, 16384, 3584, 8192, 1672, 2541, 1846),
    Row(RECIPES, "H100 500 W", 8, True, 8192, 6656, 16384, 2879, 3847, 3243),
    Row(JAX, "H100", 2, True, 2048, 4096, 4096, 86, 147, 102),
    Row(JAX, "H100", 4, True, 4096, 4096, 4096, 172, 290, 212),
    Row(JAX, "H100", 8, True, 8192, 4096, 4096, 344, 565, 436, fitted=True),
    Row(KITTENS, "H100", 8, False, 32768, 32768, 1024, 2918, None, 6613),
    Row(KITTENS, "H100", 8, False, 32768, 32768, 2048, 5567, None, 7531),
    Row(KITTENS, "H100", 8, False, 32768, 32768, 4096, 11780, None, 11828),
    Row(KITTENS, "H100", 8, False, 32768, 32768, 8192, 23285, None, 25325),
    Row("pytorch 143160", "H100", 8, True, 2048, 3584, 8192, None, 301, 277, overheads=True),
    Row("kraken 2", "H100", 8, True, 1024, 6656, 8192, None, 284, 395, overheads=True),
    Row("kraken 2", "H100", 8, True, 4096, 6656, 8192, None, 912, 810, overheads=True),
    Row("kraken 19", "H100", 8, False, 512, 4096, 14336, None, 134, 308, overheads=True),
    Row("kraken 19", "H100", 8, False, 2048, 4096, 14336, None, 423, 410, overheads=True),
    Row("Flux 90", "H100", 8, True, 8192, 7168, 8192, None, 1692, 1315, overheads=True),
    Row("Flux 90", "H100", 8, False, 8192, 8192, 3584, None, 1040, 1241, overheads=True),
]


def collective_matmul(gpus: int, gathers: bool, m: int, n: int, k: int) -> Json:
    product = {"name": "y", "op": "linear", "args": ["whole" if gathers else "x", "w"]}
    moved = {"axes": ["tp"], "dim": 0}
    gather = {"name": "whole", "op": "all_gather", "args": ["x"], **moved}
    scatter = {"name": "part", "op": "reduce_scatter", "args": ["y"], **moved}
    return {
        "mode": "manual",
        "mesh": [{"name": "tp", "size": gpus}],
        "inputs": [
            {"name": "x", "dtype": "bf16", "shape": [m // gpus if gathers else m, k]},
            {"name": "w", "dtype": "bf16", "shape": [n, k]},
        ],
        "nodes": [gather, product] if gathers else [product, scatter],
        "outputs": [{"name": "y" if gathers else "part", "sharding": ["tp", None]}],
    }


def estimates(row: Row) -> tuple[float, float, float]:
    """The matmul alone, the base, and the `peer` strategy."""
    name, figures = MACHINES[row.machine]
    text = (ROOT / "configs" / f"{name}.yaml").read_text()
    for key, value in figures.items():
        text = re.sub(rf"(?m)^{key}:.*$", f"{key}: {value}", text)
    with tempfile.TemporaryDirectory() as folder:
        target = pathlib.Path(folder, "target.yaml")
        target.write_text(text)
        graph = collective_matmul(row.gpus, row.gathers, row.m, row.n, row.k)
        base, peer = (report(graph, "--target", str(target), "--overlap", s) for s in ("none", "peer"))
    matmul = sum(step["estimated_us"] for step in base["steps"] if step["kind"] == "matmul")
    return matmul, base["totals"]["estimated_us"], peer["totals"]["estimated_us"]


def pair(published: float | None, estimated: float) -> str:
    return f"{'-' if published is None else round(published)} / {estimated:.0f}"


def main() -> None:
    table = []
    errors: dict[str, list[float]] = {"overlapped time": [], "base time": [], "hidden fraction": []}
    agreed = []
    for row in ROWS:
        matmul, base, peer = estimates(row)
        hidden, their_hidden = (base - peer) / (base - matmul), None
        if row.base and row.matmul:
            their_hidden = (row.base - row.overlapped) / (row.base - row.matmul)
        if row.base and not row.fitted:
            errors["base time"].append(abs(base / row.base - 1))
        if row.base and row.overheads:
            agreed.append((peer < base) == (row.overlapped < row.base))
        if not row.fitted and not row.overheads:
            errors["overlapped time"].append(abs(peer / row.overlapped - 1))
            errors["hidden fraction"] += [] if their_hidden is None else [abs(hidden - their_hidden)]
        use = "fitted" if row.fitted else "base only" if row.overheads else "held out"
        shape = f"{'gather' if row.gathers else 'scatter'} {row.m} x {row.n} x {row.k}"
        percent = None if their_hidden is None else 100 * their_hidden
        figures = [pair(row.matmul, matmul), pair(row.base, base), pair(row.overlapped, peer)]
        table.append([row.source, f"{row.gpus} {row.machine}", shape, use, *figures, pair(percent, 100 * hidden)])
    heading = ["source", "GPUs", "shape", "use", "matmul", "base", "overlapped", "hidden, %"]
    print_table("Published / estimated, in microseconds", heading, table)
    print()
    for what, values in errors.items():
        print(f"error in {what}, {len(values)} rows: median {statistics.median(values):.1%}, worst {max(values):.1%}")
    print(f"whether overlap wins, on the 'base only' rows: {sum(agreed)} of {len(agreed)} agree")


if __name__ == "__main__":
    main()
