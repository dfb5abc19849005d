#!/usr/bin/env python3
"""How long it takes to get from a graph to code: tcc alone, tcc with nvcc, and torch.compile from an empty cache."""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time

from plans import TCC, print_table, workload

IN_PYTORCH_TOO = ("fp8_delayed_cast", "layer_norm_backward", "cross_entropy_step")
SHARDED = ("llama_mlp", "llama_block_train")


def seconds(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start


def time_pytorch(name: str) -> None:
    """Runs in a process of its own. Without a GPU the back end is another, and the sizes are small, to fit."""
    import torch
    from in_torch import DEVICE, load

    function, inputs = load(name, small=DEVICE == "cpu")
    start = time.perf_counter()
    torch.compile(function, dynamic=False)(**inputs)
    print(f"{time.perf_counter() - start:.1f} s" + " (for the CPU)" * (DEVICE == "cpu"))


def row(name: str, folder: str) -> list[str]:
    source, nvcc = f"{folder}/{name}.cu", os.environ.get("TCC_NVCC")
    alone = statistics.median(seconds(TCC, str(workload(name)), "-o", source) for _ in range(21))
    cells = [name, f"{alone * 1e3:.1f} ms", "no nvcc", "not installed" if name in IN_PYTORCH_TOO else ""]
    if nvcc:
        flags = [
            word
            for flag in ("--nvcc-flags", "--cflags")
            for word in subprocess.check_output([TCC, flag], text=True).split()
        ]
        cells[2] = f"{alone + seconds(nvcc, *flags, '-c', source, '-o', source + '.o'):.1f} s"
    if name in IN_PYTORCH_TOO and all(importlib.util.find_spec(module) for module in ("torch", "yaml")):
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/{name}"}
        cells[3] = subprocess.check_output([sys.executable, __file__, name], env=environment, text=True).strip()
    return cells


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(name, folder) for name in (*SHARDED, *IN_PYTORCH_TOO)]
    print_table("Compile time, timed on this machine", ["workload", "tcc", "tcc and nvcc", "torch.compile"], rows)


if __name__ == "__main__":
    time_pytorch(sys.argv[1]) if sys.argv[1:] else main()
