#!/usr/bin/env python3
"""Times tcc's grouped matmul beside torch._grouped_mm, in bf16, with each token's experts drawn at random.

"sorted" gives both sides the rows in the order of their groups, as PyTorch needs them; tcc's time still includes
putting them into tiles and back. "layer" starts from tokens and their experts, and has the gate, the way down and the
sum. With --rehearse it takes small sizes and the host twin, and its times mean nothing.
"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from in_torch import DEVICE, difference, median_us
from plans import print_table
from torch import Tensor, nn

import tcc_torch

REHEARSE = "--rehearse" in sys.argv


class Case(NamedTuple):
    name: str
    tokens: int
    experts: int
    chosen: int
    width: int
    hidden: int


CASES = [
    Case("Mixtral 8x7B", 8192, 8, 2, 4096, 14336),
    Case("Mixtral 8x7B", 16, 8, 2, 4096, 14336),
    Case("Qwen3-30B-A3B", 8192, 128, 8, 2048, 768),
    Case("Qwen3-30B-A3B", 16, 128, 8, 2048, 768),
    Case("an eighth of DeepSeek-V3", 4096, 32, 8, 7168, 2048),
]


class Product(nn.Module):
    def forward(self, x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(x, w.mT, ends)


class Layer(nn.Module):
    def forward(self, x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        product = torch.ops.tcc.grouped_matmul
        gate, up = (product(x[:, None], w.mT, chosen) for w in gate_up.chunk(2, 1))
        y: Tensor = product(F.silu(gate) * up, down.mT, chosen).sum(1)
        return y


def in_order(x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows by group, where each group ends, and where each row came from."""
    groups, order = chosen.flatten().sort()
    ends = torch.searchsorted(groups, torch.arange(experts, device=DEVICE), right=True, out_int32=True)
    return x[order // chosen.shape[1]], ends, order


def layer_in_torch(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    rows, ends, order = in_order(x, chosen, len(down))
    gate, up = torch._grouped_mm(rows, gate_up.mT, ends).chunk(2, 1)
    y = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    return torch.empty_like(y).index_copy_(0, order, y).view(*chosen.shape, -1).sum(1)


def race(module: nn.Module, peer: Callable[..., Tensor], **inputs: Tensor) -> list[str]:
    with tcc_torch.build(tcc_torch.export(module, (), inputs)).load() as program:
        blocks = program.cut(inputs, copy=True)
        worst = difference(program(blocks)["output"], peer(**inputs))
        ours = functools.partial(program.run, blocks, program.run(blocks), wait=False)
        times = median_us(ours, functools.partial(peer, **inputs), runs=1 if REHEARSE else 15)
        program.wait()
    return [*(f"{us:.1f}" for us in times), f"{times[1] / times[0]:.2f}", f"{worst:.0e}"]


def rows_of(case: Case) -> list[list[str]]:
    def normal(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=shape[-1] ** -0.5)

    x, chosen = (
        normal(case.tokens, case.width),
        torch.rand(case.tokens, case.experts, device=DEVICE).topk(case.chosen)[1],
    )
    gate_up, down = normal(case.experts, 2 * case.hidden, case.width), normal(case.experts, case.width, case.hidden)
    rows, ends, _ = in_order(x, chosen, case.experts)
    label = [case.name, str(case.tokens)]
    return [
        [*label, "sorted", *race(Product(), Product(), x=rows, w=gate_up, ends=ends)],
        [*label, "layer", *race(Layer(), layer_in_torch, x=x, chosen=chosen, gate_up=gate_up, down=down)],
    ]


def main() -> int:
    torch.manual_seed(0)
    rows = [row for case in ([Case("small", 24, 4, 2, 64, 32)] if REHEARSE else CASES) for row in rows_of(case)]
    title = "A rehearsal: these times mean nothing" if REHEARSE else f"Timed on {torch.cuda.get_device_name()}, in us"
    print_table(title, ["experts of", "tokens", "work", "tcc", "torch._grouped_mm", "speed", "results differ by"], rows)
    return any(not float(cells[-1]) < 0.03 for cells in rows)


if __name__ == "__main__":
    sys.exit(main())
