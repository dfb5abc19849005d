#!/usr/bin/env python3
"""Generates text greedily with a tensor-parallel model and a key-value cache that is updated in place.

Shapes are fixed when compiling, so there is one graph for each bucket of token counts. All are linked into one library,
and share the weights and the cache. On GPUs, start it with torchrun and --nproc-per-node equal to --ranks.
"""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tcc_torch

BUCKETS = (1, 16, 64)


def export_bucket(decoder: tcc_torch.Decoder, batch: int, tokens: int, ranks: int) -> tcc_torch.Graph:
    ids = torch.zeros(batch, tokens, dtype=torch.int64)
    by_heads = {"cache.*": [None, "tp", None, None]}
    return tcc_torch.export(decoder, (ids, ids), name=f"tokens_{tokens}", mesh={"tp": ranks}, shardings=by_heads)


def generate(model: Any, prompts: list[list[int]], count: int, ranks: int) -> Iterator[list[int]]:
    """Yields the next token of every prompt, `count` times."""
    longest, batch = max(map(len, prompts)), len(prompts)
    bucket = next(size for size in (*BUCKETS, longest) if size >= longest)
    decoder = tcc_torch.Decoder(model, batch, bucket + count)
    graphs = {size: export_bucket(decoder, batch, size, ranks) for size in {bucket, 1}}
    library = tcc_torch.build(*graphs.values())
    with contextlib.ExitStack() as stack:
        programs = {size: stack.enter_context(library.load(graph.name)) for size, graph in graphs.items()}
        state = programs[1].cut(graphs[1].tensors, copy=True)
        ids = torch.tensor([prompt + [0] * (bucket - len(prompt)) for prompt in prompts])
        positions = torch.arange(bucket).repeat(batch, 1)
        last = torch.tensor([len(prompt) - 1 for prompt in prompts])
        for _ in range(count):
            logits = programs[ids.shape[1]](state, input_ids=ids, position_ids=positions)["logits"].cpu()
            ids = logits[range(batch), last].argmax(-1, keepdim=True)
            positions, last = positions[range(batch), last, None] + 1, torch.zeros_like(last)
            yield ids.flatten().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The capital of France is"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args()
    if "LOCAL_RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    prompts = [tokenizer.encode(prompt) for prompt in options.prompts]
    steps = [(tokens, time.monotonic()) for tokens in generate(model, prompts, options.tokens, options.ranks)]
    if os.environ.get("RANK", "0") == "0":
        for i, prompt in enumerate(prompts):
            print(tokenizer.decode(prompt + [tokens[i] for tokens, _ in steps]))
        print(f"{(steps[-1][1] - steps[0][1]) / max(len(steps) - 1, 1):.3f} s a token")


if __name__ == "__main__":
    main()
