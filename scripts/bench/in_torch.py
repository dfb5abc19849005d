"""The one-device workloads as PyTorch functions, and a way to time any function, for comparisons."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from plans import Json, report, workload
from torch import Tensor

from tcc_torch.graph import DTYPES

BY_NAME = {name: dtype for dtype, name in DTYPES.items()}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def cast(n: Json, x: Tensor) -> Tensor:
    dtype = BY_NAME[n["dtype"]]
    return (x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if dtype.itemsize == 1 else x).to(dtype)


def scaled_matmul(_: Json, a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Tensor:
    return torch._scaled_mm(a.contiguous(), b.mT.contiguous().mT, sa, sb, out_dtype=torch.bfloat16)


OPS: dict[str, Callable[..., Any]] = {
    "abs": lambda n, x: x.abs(),
    "add": lambda n, a, b: a + b,
    "mul": lambda n, a, b: a * b,
    "div": lambda n, a, b: a / b,
    "matmul": lambda n, a, b: a @ b,
    "cast": cast,
    "scaled_matmul": scaled_matmul,
    "clamp": lambda n, x: x.clamp(n.get("min"), n.get("max")),
    "max": lambda n, x: x.amax(n.get("dims", ()), n.get("keepdim", False)),
    "mean": lambda n, x: x.mean(n.get("dims"), n.get("keepdim", False)),
    "reshape": lambda n, x: x.reshape(n["shape"]),
    "transpose": lambda n, x: x.permute(n["perm"]) if "perm" in n else x.mT,
    "rms_norm": lambda n, x, w=None: F.rms_norm(x, x.shape[-1:], w, n.get("eps", 1e-6)),
    "layer_norm": lambda n, x, w=None, b=None: F.layer_norm(x, x.shape[-1:], w, b, n.get("eps", 1e-5)),
    "cross_entropy": lambda n, x, labels: F.cross_entropy(x.float(), labels.long(), reduction="none"),
}


def random_block(port: Json, shape: tuple[int, ...], dims: Json) -> Tensor:
    dtype = BY_NAME[port["dtype"]]
    low, high = (dims.get(end, end) for end in port.get("x-range", [-1, 1]))
    x = torch.empty(shape, device=DEVICE).uniform_(low, high)
    return (x if dtype.is_floating_point else x.clamp(0, high - 1)).to(dtype)


def load(name: str, small: bool) -> tuple[Callable[..., Json], Json]:
    """The workload's function, and inputs for it."""
    tree = yaml.safe_load(workload(name).read_text())
    dims = {**tree["dims"], **(tree["x-small"] if small else {})}
    shapes = {port["name"]: port["shape"] for port in report(workload(name), *["--small"] * small)["inputs"]}
    inputs = {port["name"]: random_block(port, shapes[port["name"]], dims) for port in tree["inputs"]}
    forward = [n for n in tree["nodes"] if n["op"] != "grad"]
    gradients = [n for n in tree["nodes"] if n["op"] == "grad"]
    for n in forward:
        n["shape"] = [math.prod(int(dims.get(f, f)) for f in str(size).split("*")) for size in n.get("shape", [])]
    outputs = [port if isinstance(port, dict) else {"name": port} for port in tree["outputs"]]

    def evaluate(values: Json) -> Json:
        for n in forward:
            values[n["name"]] = OPS[n["op"]](n, *[values[a] if isinstance(a, str) else a for a in n["args"]])
        return values

    def function(**given: Tensor) -> Json:
        if gradients:  # a workload's gradients are all of one y
            y, _, *dy = gradients[0]["args"]
            wanted = [n["args"][1] for n in gradients]

            def loss(*xs: Tensor) -> tuple[Tensor, Json]:
                values = evaluate({**given, **dict(zip(wanted, xs))})
                return values[y], values

            result, pull_back, values = torch.func.vjp(loss, *[given[x] for x in wanted], has_aux=True)  # type: ignore[misc]
            values.update(
                zip([n["name"] for n in gradients], pull_back(given[dy[0]] if dy else torch.ones_like(result)))
            )
        else:
            values = evaluate(dict(given))
        returned = {port["name"]: values[port.get("value", port["name"])] for port in outputs}
        columns = [port["name"] for port in outputs if port.get("layout") == [1, 0]]
        return {key: x.mT.contiguous().mT if key in columns else x.contiguous() for key, x in returned.items()}

    return function, inputs


def median_us(*functions: Callable[[], Any], runs: int = 20) -> list[float]:
    """Of each in turn. On a GPU between events, from a flushed L2, and of the slowest rank. On a CPU by the clock."""
    flushed = torch.empty(128 << 20 if DEVICE == "cuda" else 0, dtype=torch.uint8, device=DEVICE)
    times = []
    for function in functions * (runs + 2):
        if DEVICE == "cuda":
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            torch.cuda._sleep(10_000_000)  # so that the chip rests, and the host has queued everything
            flushed.max()  # a read, so that no dirty line is written back during the call
            events[0].record()
            function()
            events[1].record()
            events[1].synchronize()
            times.append(events[0].elapsed_time(events[1]) * 1e3)
        else:
            start = time.perf_counter()
            function()
            times.append((time.perf_counter() - start) * 1e6)
    slowest = torch.tensor(times, device=DEVICE).reshape(-1, len(functions))[2:]
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(slowest, torch.distributed.ReduceOp.MAX)
    return [statistics.median(column) for column in slowest.T.tolist()]


def difference(a: Tensor, b: Tensor) -> float:
    """In root mean square, as a share of b's."""
    return float((a.float() - b.float()).norm() / b.float().norm())
