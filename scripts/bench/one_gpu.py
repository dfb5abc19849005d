#!/usr/bin/env python3
"""Times each one-device workload in tcc and in torch.compile, beside a plain copy of the floor's bytes.

With --rehearse it needs no GPU: it takes small sizes, the host twin and eager PyTorch, and its times mean nothing.
"""

import sys

import torch
from in_torch import DEVICE, difference, load, median_us
from plans import print_table, workload
from traffic import ONE_DEVICE

import tcc_torch


def row(name: str, floor: int, rehearse: bool) -> list[str]:
    function, inputs = load(name, small=rehearse)
    compiled = function if rehearse else torch.compile(function, dynamic=False)
    source = torch.zeros(1 if rehearse else floor // 2, dtype=torch.uint8, device=DEVICE)
    with tcc_torch.build(workload(name), options=["--small"] * rehearse).load(name) as program:
        blocks = program.cut(inputs)
        ours, theirs = program(blocks), compiled(**inputs)
        outputs = program.run(blocks)
        runs = 1 if rehearse else 20
        times = [
            median_us(f, runs) for f in (lambda: program.run(blocks, outputs), lambda: compiled(**inputs), source.clone)
        ]
    worst = max(difference(ours[key], theirs[key]) for key in ours)
    return [name, *(f"{us:.1f}" for us in times), f"{times[2] / times[0]:.0%}", f"{worst:.1e}"]


def main() -> int:
    rehearse = "--rehearse" in sys.argv
    rows = [row(name, floor, rehearse) for name, (floor, _) in ONE_DEVICE.items()]
    title = "A rehearsal: these times mean nothing" if rehearse else f"Timed on {torch.cuda.get_device_name()}, in us"
    print_table(title, ["workload", "tcc", "torch.compile", "copy", "of the copy's speed", "results differ by"], rows)
    return any(not float(cells[-1]) < 0.1 for cells in rows)


if __name__ == "__main__":
    sys.exit(main())
