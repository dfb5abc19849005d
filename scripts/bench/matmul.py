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

import torch
from in_torch import difference, median_us, random_block
from matmul_cases import Case, graph_of
from plans import Json, print_table, report, save

import tcc_torch

REHEARSE = "--rehearse" in sys.argv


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
    cases = [case._replace(m=72, n=144, k=80) for case in CASES[-6::5]] if REHEARSE else CASES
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
