#!/usr/bin/env python3
"""Trains an fp8 linear layer with delayed scaling on two ranks, beside the same recipe in PyTorch.

Each cast takes its scale from the largest values of earlier steps, so it need not wait for this step's. The graph is
fp8_linear.yaml.
"""

import argparse
import pathlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import tcc_torch

GRAPH = pathlib.Path(__file__).with_name("fp8_linear.yaml")
M, K, N, HISTORY, RATE = 256, 128, 64, 4, 4.0


def new_state() -> dict[str, Tensor]:
    guesses = {"x_history": 4.0, "w_history": 0.25, "dy_history": 0.001}
    w = 0.05 * torch.randn(N, K, generator=torch.Generator().manual_seed(0))
    return {"w": w, **{name: torch.full((HISTORY,), guess) for name, guess in guesses.items()}}


def batches(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    random = torch.Generator().manual_seed(1)
    teacher = torch.randn(N, K, generator=random) / K**0.5
    for _ in range(count):
        x = torch.randn(M, K, generator=random)
        yield x, x @ teacher.T


def train_with_tcc(steps: int, options: Sequence[str] = ()) -> Iterator[tuple[float, Tensor]]:
    """Yields each step's loss, and the gradient that an earlier layer would get."""
    with tcc_torch.build(GRAPH, options=options, device="host").load("fp8_step") as program:
        state = program.cut({**new_state(), "rate": torch.tensor(RATE)}, copy=True)
        for x, target in batches(steps):
            outputs = program(state, x=x, target=target)
            yield outputs["loss"].item(), outputs["dx"]


def through_fp8(x: Tensor, history: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns x's fp8 values and the worth of one, and records its largest value."""
    largest = torch.finfo(dtype).max
    step = history.max() / largest
    history.copy_(torch.cat([history[1:], x.abs().max()[None]]))
    return (x / step).clamp(-largest, largest).to(dtype).float(), step


def train_with_pytorch(steps: int) -> Iterator[tuple[float, Tensor]]:
    state = new_state()
    for x, target in batches(steps):
        x_q, x_step = through_fp8(x, state["x_history"], torch.float8_e4m3fn)
        w_q, w_step = through_fp8(state["w"], state["w_history"], torch.float8_e4m3fn)
        y = (x_q @ w_q.T * x_step * w_step).requires_grad_()
        loss = torch.nn.functional.mse_loss(y, target)
        dy_q, dy_step = through_fp8(torch.autograd.grad(loss, y)[0], state["dy_history"], torch.float8_e5m2)
        state["w"] -= dy_q.T @ x_q * dy_step * x_step * RATE
        yield loss.item(), dy_q @ w_q * dy_step * w_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    print("step  tcc on the host twin   PyTorch")
    for step, (ours, theirs) in enumerate(zip(train_with_tcc(steps), train_with_pytorch(steps)), 1):
        print(f"{step:4} {ours[0]:21.6f} {theirs[0]:9.6f}")


if __name__ == "__main__":
    main()
