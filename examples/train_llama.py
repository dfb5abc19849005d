#!/usr/bin/env python3
"""Trains a two-layer Llama with AdamW on a 2x2x2 mesh, beside PyTorch on one device, and prints both losses.

The whole step is one graph: forward, backward and optimiser. A layer is a pipeline stage, the batch and the state are
sharded over `fsdp`, and heads, hidden units and the vocabulary over `tp`. The weights and moments are updated in place.
"""

import argparse
import json
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import tcc_torch

DIMS = {"B": 8, "S": 16, "V": 96, "D": 64, "F": 128, "H": 4, "G": 2, "E": 16}
LAYERS, NORM_EPS, ROPE_BASE = 2, 1e-5, 10000.0
RATE, BETAS, EPS, DECAY = 3e-3, (0.9, 0.95), 1e-8, 0.1
COLUMNS, ROWS = ["tp", "fsdp"], ["fsdp", "tp"]
# At these sizes latency is all, and tcc would sooner gather the batch than the weights. So activations are pinned.
STREAM, SPLIT = ["fsdp", "tp", None], ["fsdp", None, "tp"]


def drawn(low: float, high: float) -> dict[str, Any]:
    """The values that `tcc check` is to give an input."""
    return {"x-range": [low, high]}


class Step:
    """The graph of a training step, as it is written."""

    def __init__(self) -> None:
        self.inputs: list[dict[str, Any]] = []
        self.nodes: list[dict[str, Any]] = []
        self.outputs: list[dict[str, Any]] = []
        self.weights: list[tuple[dict[str, Any], int]] = []
        self.stage = 0

    def input(self, name: str, shape: list[str], dtype: str = "f32", **keys: Any) -> str:
        self.inputs.append({"name": name, "dtype": dtype, "shape": shape, **keys})
        return name

    def weight(self, module: str, shape: list[str], sharding: list[str]) -> str:
        name = self.input(f"{module}.weight", shape, sharding=sharding, **drawn(-0.2, 0.2))
        self.weights.append((self.inputs[-1], self.stage))
        return name

    def node(self, op: str, *args: str | float, name: str = "", **keys: Any) -> str:
        name = name or f"{op}_{len(self.nodes)}"
        self.nodes.append({"name": name, "op": op, "args": args, "stage": self.stage, **keys})
        return name

    def linear(self, module: str, x: str, shape: list[str], sharding: list[str]) -> str:
        pinned = {"sharding": SPLIT} if sharding == COLUMNS else {}
        return self.node("linear", x, self.weight(module, shape, sharding), name=module, **pinned)

    def norm(self, module: str, x: str) -> str:
        return self.node("rms_norm", x, self.weight(module, ["D"], ["fsdp"]), eps=NORM_EPS, name=module)

    def heads(self, module: str, x: str, count: str) -> str:
        flat = self.linear(module, x, [f"{count}*E", "D"], COLUMNS)
        return self.node("transpose", self.node("reshape", flat, shape=["B", "S", count, "E"]), perm=[0, 2, 1, 3])

    def rotated(self, x: str) -> str:
        low, high = self.node("slice", x, dim=-1, stop="E/2"), self.node("slice", x, dim=-1, start="E/2")
        turned = self.node("concat", self.node("neg", high), low, dim=-1)
        return self.node("add", self.node("mul", x, "cos"), self.node("mul", turned, "sin"))

    def layer(self, name: str, x: str) -> str:
        h = self.norm(f"{name}.input_layernorm", x)
        q, k, v = (self.heads(f"{name}.self_attn.{part}_proj", h, count) for part, count in zip("qkv", "HGG"))
        attended = self.node("attention", self.rotated(q), self.rotated(k), v, causal=True)
        merged = self.node("reshape", self.node("transpose", attended, perm=[0, 2, 1, 3]), shape=["B", "S", "H*E"])
        x = self.node("add", x, self.linear(f"{name}.self_attn.o_proj", merged, ["D", "H*E"], ROWS), sharding=STREAM)
        h = self.norm(f"{name}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{name}.mlp.{part}_proj", h, ["F", "D"], COLUMNS) for part in ("gate", "up"))
        mix = self.node("mul", self.node("silu", gate, recompute=True), up, recompute=True)
        return self.node("add", x, self.linear(f"{name}.mlp.down_proj", mix, ["D", "F"], ROWS), sharding=STREAM)

    def update(self, state: str, value: str) -> None:
        self.outputs.append({"name": f"{state}.next", "value": value, "alias": state})

    def moment(self, weight: dict[str, Any], suffix: str, sample: str, beta: float) -> str:
        """Updates a running mean, and returns it without its bias towards zero."""
        state = self.input(
            f"{weight['name']}.{suffix}", weight["shape"], sharding=weight["sharding"], **drawn(0.001, 0.01)
        )
        mean = self.node("add", self.node("mul", state, beta), self.node("mul", sample, 1 - beta))
        self.update(state, mean)
        return self.node("div", mean, f"{suffix}_correction")

    def adamw(self, weight: dict[str, Any], loss: str) -> None:
        name = weight["name"]
        gradient = self.node("grad", loss, name, name=f"{name}.grad")
        first = self.moment(weight, "exp_avg", gradient, BETAS[0])
        second = self.moment(weight, "exp_avg_sq", self.node("mul", gradient, gradient), BETAS[1])
        direction = self.node("div", first, self.node("add", self.node("sqrt", second), EPS))
        self.update(name, self.node("sub", self.node("mul", name, 1 - RATE * DECAY), self.node("mul", direction, RATE)))


def training_step() -> dict[str, Any]:
    step = Step()
    tokens, labels = (
        step.input(name, ["B", "S"], "i64", sharding=["fsdp", None], microbatch_dim=0, **drawn(0, DIMS["V"]))
        for name in ("tokens", "labels")
    )
    for name in ("cos", "sin"):
        step.input(name, ["S", "E"])
    for name in ("exp_avg_correction", "exp_avg_sq_correction"):
        step.input(name, [], **drawn(0.1, 1))
    x = step.node("take", step.weight("model.embed_tokens", ["V", "D"], COLUMNS), tokens, sharding=STREAM)
    for layer in range(LAYERS):
        step.stage = layer
        x = step.layer(f"model.layers.{layer}", x)
    logits = step.linear("lm_head", step.norm("model.norm", x), ["V", "D"], COLUMNS)
    loss = step.node("mean", step.node("cross_entropy", logits, labels), name="loss")
    for weight, stage in step.weights:
        step.stage = stage
        step.adamw(weight, loss)
    return {
        "name": "llama_step",
        "dims": DIMS,
        "mesh": [{"name": axis, "size": 2} for axis in ("pp", "fsdp", "tp")],
        "pipeline": {"axis": "pp", "microbatches": 2},
        "inputs": step.inputs,
        "nodes": step.nodes,
        "outputs": [loss, *step.outputs],
    }


def graph_text() -> str:
    """JSON, a node to a line."""
    return json.dumps(training_step()).replace('{"name"', '\n  {"name"').lstrip()


def new_model() -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=DIMS["V"],
        hidden_size=DIMS["D"],
        intermediate_size=DIMS["F"],
        num_hidden_layers=LAYERS,
        num_attention_heads=DIMS["H"],
        num_key_value_heads=DIMS["G"],
        rms_norm_eps=NORM_EPS,
        rope_theta=ROPE_BASE,
    )
    return LlamaForCausalLM(config)


def batches(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Tokens and the next ones, of rows that count upwards by one or by two."""
    random = torch.Generator().manual_seed(1)
    for _ in range(count):
        start, stride = (torch.randint(*span, (DIMS["B"], 1), generator=random) for span in ((0, DIMS["V"]), (1, 3)))
        rows = (start + stride * torch.arange(DIMS["S"] + 1)) % DIMS["V"]
        yield rows[:, :-1], rows[:, 1:]


def train_with_tcc(steps: int) -> Iterator[float]:
    state = new_model().state_dict()
    state |= {
        f"{name}.{moment}": torch.zeros_like(x) for name, x in state.items() for moment in ("exp_avg", "exp_avg_sq")
    }
    angles = torch.outer(torch.arange(DIMS["S"]), ROPE_BASE ** -(torch.arange(0, DIMS["E"], 2) / DIMS["E"])).repeat(
        1, 2
    )
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, "step.json")
        path.write_text(graph_text())
        library = tcc_torch.build(path, device="host")
    with library.load("llama_step") as program:
        blocks = program.cut({**state, "cos": angles.cos(), "sin": angles.sin()}, copy=True)
        for step, (tokens, labels) in enumerate(batches(steps), 1):
            first, second = (torch.tensor(1 - beta**step) for beta in BETAS)
            outputs = program(
                blocks, tokens=tokens, labels=labels, exp_avg_correction=first, exp_avg_sq_correction=second
            )
            yield outputs["loss"].item()


def train_with_pytorch(steps: int) -> Iterator[float]:
    model = new_model()
    optimiser = torch.optim.AdamW(model.parameters(), RATE, BETAS, EPS, DECAY)
    for tokens, labels in batches(steps):
        loss = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--graph", action="store_true", help="print the graph, for tcc explain, and stop")
    options = parser.parse_args()
    if options.graph:
        print(graph_text())
        return
    print("step  tcc on the host twin   PyTorch")
    for step, (ours, theirs) in enumerate(zip(train_with_tcc(options.steps), train_with_pytorch(options.steps)), 1):
        print(f"{step:4} {ours:21.6f} {theirs:9.6f}")


if __name__ == "__main__":
    main()
