#!/usr/bin/env python3
"""Times a tensor-parallel Llama MLP and block in tcc, in PyTorch with plain NCCL, and in its async tensor parallelism.

    torchrun --nproc-per-node 8 scripts/bench/many_gpus.py

With --rehearse it needs no GPU: it takes small sizes, the host twin and Gloo, and its times mean nothing.
"""

import functools
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory
import torch.nn.functional as F
import yaml
from in_torch import DEVICE, difference, median_us, random_block
from plans import Json, print_table, workload
from torch import Tensor

import tcc_torch


def world() -> Any:
    assert dist.group.WORLD
    return dist.group.WORLD.group_name


def gather_linears(x: Tensor, weights: list[Tensor], overlapped: bool) -> list[Tensor]:
    if overlapped:
        return list(torch.ops.symm_mem.fused_all_gather_matmul(x, [w.T for w in weights], 1, world())[1])
    ops = torch.ops._c10d_functional
    whole = torch.cat(ops.wait_tensor(ops.all_gather_into_tensor(x, dist.get_world_size(), world())).split(len(x)), 1)
    return [F.linear(whole, w) for w in weights]


def linear_scatter(x: Tensor, w: Tensor, overlapped: bool) -> Tensor:
    ops, size = torch.ops._c10d_functional, dist.get_world_size()
    if overlapped:
        result: Tensor = torch.ops.symm_mem.fused_matmul_reduce_scatter(x, w.T, "sum", 1, world())
    else:
        result = ops.wait_tensor(
            ops.reduce_scatter_tensor(torch.cat(F.linear(x, w).chunk(size, 1)), "sum", size, world())
        )
    return result


def llama_mlp(t: Json, overlapped: bool) -> Tensor:
    x: Tensor = t["x"]
    gate, up = gather_linears(F.rms_norm(x, x.shape[-1:], t["norm"], 1e-5), [t["w_gate"], t["w_up"]], overlapped)
    return x + linear_scatter(F.silu(gate) * up, t["w_down"], overlapped)


def llama_block(t: Json, overlapped: bool) -> Tensor:
    x, size = t["x"], t["cos"].shape[1]
    projected = gather_linears(F.rms_norm(x, x.shape[-1:], t["norm1"], 1e-5), [t["wq"], t["wk"], t["wv"]], overlapped)
    q, k, v = (y.unflatten(-1, (-1, size)).transpose(1, 2) for y in projected)
    q, k = (y * t["cos"] + torch.cat([-y[..., size // 2 :], y[..., : size // 2]], -1) * t["sin"] for y in (q, k))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
    return llama_mlp({**t, "x": x + linear_scatter(attended, t["wo"], overlapped), "norm": t["norm2"]}, overlapped)


def row(name: str, rehearse: bool) -> list[str]:
    ports = {port["name"]: port for port in yaml.safe_load(workload(name).read_text())["inputs"]}
    options = ["--mesh", f"tp={dist.get_world_size()}", *["--small"] * rehearse]
    function = {"llama_mlp": llama_mlp, "llama_block": llama_block}[name]
    runs = 1 if rehearse else 20
    with tcc_torch.build(workload(name), options=options).load(name) as program:
        tensors = {}
        for i, port in enumerate(program.inputs):
            torch.manual_seed(i + 100 * dist.get_rank() * (port.shape != port.local_shape))
            tensors[port.name] = random_block(ports[port.name], port.local_shape, {})
        blocks: Json = {key: [x] for key, x in tensors.items()}
        outputs: Json = program.run(blocks)
        times = median_us(lambda: program.run(blocks, outputs), runs=runs)
    compiled = function if rehearse else torch.compile(function, dynamic=False)
    variants = [functools.partial(compiled, tensors, overlapped) for overlapped in (False, True)[: 2 - rehearse]]
    times += median_us(*variants, runs=runs)
    return [
        name,
        *(f"{us:.1f}" for us in times),
        *["not run"] * rehearse,
        f"{difference(outputs['y'][0], variants[0]()):.1e}",
    ]


def main() -> int:
    rehearse = "--rehearse" in sys.argv
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    if DEVICE == "cuda":
        torch.distributed._symmetric_memory.enable_symm_mem_for_group(world())
    rows = [row(name, rehearse) for name in ("llama_mlp", "llama_block")]
    if dist.get_rank() == 0:
        title = (
            "A rehearsal: these times mean nothing"
            if rehearse
            else f"Timed on {dist.get_world_size()} x {torch.cuda.get_device_name()}, in us"
        )
        print_table(title, ["workload", "tcc", "PyTorch, NCCL", "PyTorch, async TP", "results differ by"], rows)
    dist.destroy_process_group()
    return any(not float(cells[-1]) < 0.1 for cells in rows)


if __name__ == "__main__":
    sys.exit(main())
