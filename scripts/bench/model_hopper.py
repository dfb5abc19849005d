#!/usr/bin/env python3
"""Holds the cost model of the Hopper matmul against the times that it was fitted to.

Those are of a hand-written prototype with the same main loop, and of cuBLASLt with a second kernel for the epilogue, on
one H100 SXM. The gather and the scatter are one rank's side of eight, with that GPU's own memory for the peers'.
"""

import pathlib
import tempfile

import model
from matmul_cases import Case, graph_of
from plans import Json, print_table, report, save

# The prototype's microseconds, then cuBLASLt's.
PRODUCTS = [
    (Case("none", 8192, 4096, 4096), 347, 345),
    (Case("none", 8192, 8192, 8192), 1361, 1390),
    (Case("none", 1024, 7168, 8192), 171, 173),
    (Case("none", 16384, 3072, 768), 116, 119),
    (Case("none", 512, 4096, 4096), 27, 26),
    (Case("none", 8192, 7168, 8192, "f8e4m3"), 687, 658),
    (Case("gelu", 16384, 3072, 768), 171, 192),
    (Case("gelu", 8192, 16384, 4096), 1518, 1592),
    (Case("gate", 8192, 14336, 4096), 2450, 2642),
    (Case("gate", 8192, 8192, 2048), 726, 858),
]
COLLECTIVES = [(True, 8192, 7168, 8192, 1236), (False, 8192, 8192, 3584, 626)]


def own_us(graph: Json, *flags: str) -> float:
    """Launches are so dear on this target that every epilogue goes inside. One of the usual cost is put back."""
    with tempfile.TemporaryDirectory() as folder:
        target = save({"name": "eager", "base": "h100", "launch_ns": 10**6}, pathlib.Path(folder))
        steps = report(graph, "--target", str(target), *flags)["steps"]
    return float(next(step["estimated_us"] for step in steps if "wgmma" in step.get("forms", []))) - 1000 + 3


def main() -> None:
    rows = []
    for case, prototype, library in PRODUCTS:
        apart = report(graph_of(case, bare=case.epilogue == "none"), "--no-hopper")["totals"]["estimated_us"]
        times = [prototype, own_us(graph_of(case, bare=False)), library, apart]
        rows.append([f"{case.m} x {case.n} x {case.k}, {case.dtype}", case.epilogue, *(f"{us:.0f}" for us in times)])
    for gathers, m, n, k, prototype in COLLECTIVES:
        steps = report(model.collective_matmul(8, gathers, m, n, k), "--overlap", "kernel")["steps"]
        estimate = f"{steps[0]['estimated_us']:.0f}"
        rows.append([f"{m} x {n} x {k}, bf16", "gather" if gathers else "scatter", str(prototype), estimate, "", ""])
    heading = ["product", "with", "prototype, timed", "tcc, estimated", "cuBLASLt, timed", "estimated"]
    print_table("One H100, in microseconds", heading, rows)


if __name__ == "__main__":
    main()
