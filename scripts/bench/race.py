#!/usr/bin/env python3
"""race.py [NAME...]: tcc beside PyTorch on one GPU, on the modules of contests.py and the one-device workloads.

The peer is the quicker of eager PyTorch and torch.compile with coordinate-descent tuning. Each side is launched plainly
or from a CUDA graph, whichever is quicker. A contest has a process of its own: some compile at once, then each is timed
alone. --rehearse takes small sizes, the host twin and eager PyTorch, and its times mean nothing.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.synchronize import Barrier, Lock
from typing import Any

import contests
import torch
from in_torch import DEVICE, difference, load, median_us
from plans import print_table, workload
from torch.utils import _pytree as pytree
from traffic import ONE_DEVICE

import tcc_torch

Run = Callable[[], Any]


def from_module(name: str) -> tuple[tcc_torch.Program, Any, Callable[[Any], Run], Any]:
    """The program and its blocks, then how to call a form of the peer, and the peer."""
    train = name.endswith("_train")
    with torch.device(DEVICE):
        module, args = contests.CONTESTS[name]()
    torch.set_grad_enabled(train)
    graph = tcc_torch.export(module, args, gradients=train)
    program = tcc_torch.build(graph).load()
    given = [port.name for port in program.inputs if port.name not in graph.tensors]
    written = {program.inputs[port.alias].name for port in program.outputs if port.alias is not None}
    tensors = {key: x.clone() if key in written else x for key, x in graph.tensors.items()}
    trained = [graph.tensors[port.name[:-5]] for port in program.outputs if port.name.endswith(".grad")]

    def call(f: Any) -> Run:
        return (lambda: (loss := f(*args), torch.autograd.grad(loss, trained))) if train else lambda: f(*args)

    return program, program.cut({**tensors, **dict(zip(given, args, strict=True))}, copy=True), call, module


def from_workload(name: str) -> tuple[tcc_torch.Program, Any, Callable[[Any], Run], Any]:
    function, inputs = load(name, small=contests.SMALL)
    program = tcc_torch.build(workload(name), options=["--small"] * contests.SMALL).load(name)
    return program, program.cut(inputs, copy=True), lambda f: lambda: f(**inputs), function


def replayed(run: Run) -> Run:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def prepare(name: str, compiles: bool) -> tuple[list[Run], float, int]:
    """Runs of tcc, of eager PyTorch and perhaps of torch.compile; how far tcc's results are from the last one's; and
    the bytes that must move, where memory is the limit."""
    program, blocks, call, peer = (from_module if name in contests.CONTESTS else from_workload)(name)
    peers = [call(peer)] + ([call(torch.compile(peer, dynamic=False))] if compiles else [])
    pairs = zip(program(blocks).values(), pytree.tree_leaves(peers[-1]()), strict=True)
    worst = max(difference(a.flatten()[: 1 << 24], b.detach().flatten()[: 1 << 24]) for a, b in pairs)
    outputs = program.run(blocks)
    ports = sum(math.prod(port.shape) * port.dtype.itemsize for port in [*program.inputs, *program.outputs])
    floor = ONE_DEVICE[name][0] if name in ONE_DEVICE else ports if name in contests.STREAMS else 0
    return [lambda: program.run(blocks, outputs, wait=False), *peers], worst, 0 if contests.SMALL else floor


def time_runs(name: str, runs: list[Run]) -> list[float]:
    def best(run: Run, captures: bool) -> float:
        return min(median_us(run, *[replayed(run) for _ in range(captures)], runs=1 if contests.SMALL else 9))

    ours, *theirs = (best(run, DEVICE == "cuda" and i != 1 and "_train" not in name) for i, run in enumerate(runs))
    return [ours, min(theirs)]


def contestant(name: str, compiles: bool, ready: Barrier, alone: Lock, rows: Any) -> None:
    runs: list[Run] = []
    try:
        if DEVICE == "cuda":
            from torch._inductor.runtime.triton_heuristics import CachingAutotuner

            torch.cuda.set_stream(torch.cuda.Stream())
            tune: Any = CachingAutotuner.bench

            def tune_alone(*args: Any, **keywords: Any) -> Any:
                with alone:
                    return tune(*args, **keywords)

            CachingAutotuner.bench = tune_alone  # type: ignore[method-assign]
        runs, worst, floor = prepare(name, compiles)
        torch.cuda.empty_cache()
    except Exception:
        traceback.print_exc()
    with contextlib.suppress(threading.BrokenBarrierError):
        ready.wait()
    if not runs:
        return
    with alone:
        ours, theirs = time_runs(name, runs)
        copy = median_us(torch.ones(floor // 2, dtype=torch.uint8, device=DEVICE).clone)[0] if floor else 0
        figures = [f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}", f"{copy / ours:.0%}" if copy else ""]
        rows[name] = [name, *figures, f"{worst:.0e}"]
        print(*rows[name], file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*contests.CONTESTS, *ONE_DEVICE])
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count() or 1), help="contests at once")
    options = parser.parse_args()
    os.environ.update(
        TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_COORDINATE_DESCENT_TUNING="1", OMP_NUM_THREADS="1"
    )
    context = multiprocessing.get_context("spawn")
    rows, alone = context.Manager().dict(), context.Lock()
    for first in range(0, len(options.names), options.jobs):
        names = options.names[first : first + options.jobs]
        shared = (not options.rehearse and not options.eager, context.Barrier(len(names), timeout=600), alone, rows)
        children = [context.Process(target=contestant, args=(name, *shared)) for name in names]
        for child in children:
            child.start()
        for child in children:
            child.join()
    title = (
        "A rehearsal: these times mean nothing"
        if options.rehearse
        else f"Timed on {torch.cuda.get_device_name()}, in us"
    )
    table = [rows.get(name, [name, "failed", "", "", "", "nan"]) for name in options.names]
    print_table(title, ["contest", "tcc", "PyTorch", "speed", "of a copy's speed", "results differ by"], table)
    return any(not float(cells[-1]) < 0.1 for cells in table)


if __name__ == "__main__":
    sys.exit(main())
