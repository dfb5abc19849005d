#!/usr/bin/env python3
"""Generates text for several prompts with a tensor-parallel model, by continuous batching over a paged cache.

One graph serves every step, and samples too. On GPUs, start it with torchrun and --nproc-per-node equal to --ranks.
With --save it only writes that graph, for serve.c.
"""

import argparse
import os
import time
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tcc_torch

FILTERS_OFF = {"top_k": 0, "top_p": 1}


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    length: int  # at which it is done
    temperature: float = 0
    seed: int = 0
    top_k: int = 0
    top_p: float = 1
    cached: int = 0  # how many of its tokens the cache has
    pages: list[int] = field(default_factory=list)


class Server:
    """Admits requests in order, each with all the pages that it will need."""

    def __init__(self, decoder: tcc_torch.PagedDecoder, graph: tcc_torch.Graph, program: tcc_torch.Program) -> None:
        self.decoder, self.program, self.state = decoder, program, program.cut(graph.tensors, copy=True)
        self.most_tokens = next(port.shape[0] for port in program.inputs if port.name == "input_ids")
        self.settings = [port.name for port in program.inputs if port.name in ("temperature", "seed", "top_k", "top_p")]
        self.free_pages = list(range(decoder.pages))
        self.waiting: list[Request] = []
        self.running: dict[int, Request] = {}  # by sequence

    def pages_for(self, request: Request) -> int:
        return -(-(request.length - 1) // self.decoder.page_size)  # the last token is never read

    def add(self, request: Request) -> None:
        fits = self.pages_for(request) <= min(self.decoder.pages, self.decoder.table_shape[1])
        if not fits or not 0 < len(request.tokens) < request.length:
            raise ValueError("a request needs a prompt and a token to generate, and must fit the cache")
        if any(getattr(request, name) != off for name, off in FILTERS_OFF.items() if name not in self.settings):
            raise ValueError("a request asks for a filter that the graph lacks")
        self.waiting.append(request)

    def admit(self) -> None:
        for sequence in sorted(set(range(self.decoder.table_shape[0])) - set(self.running)):
            if self.waiting and self.pages_for(self.waiting[0]) <= len(self.free_pages):
                request = self.running[sequence] = self.waiting.pop(0)
                request.pages = [self.free_pages.pop() for _ in range(self.pages_for(request))]

    def choose_tokens(self) -> list[tuple[int, int]]:
        """Sequences and positions: a token of each that generates, and then as much of the prompts as fits."""
        unread = [[(s, i) for i in range(r.cached, len(r.tokens))] for s, r in self.running.items()]
        prompts = [tokens for tokens in unread if len(tokens) > 1][: self.decoder.prompts]
        chosen = [tokens[0] for tokens in unread if len(tokens) == 1] + [token for each in prompts for token in each]
        return chosen[: self.most_tokens]

    def step(self) -> None:
        self.admit()
        chosen, table = self.choose_tokens(), torch.full(self.decoder.table_shape, -1)
        last = {sequence: i for i, (sequence, _) in enumerate(chosen)}
        for sequence, request in self.running.items():
            table[sequence, : len(request.pages)] = torch.tensor(request.pages)
        rows = [self.running.get(sequence, Request([], 0)) for sequence in range(len(table))]
        inputs = {name: [getattr(row, name) for row in rows] for name in self.settings}
        inputs["input_ids"] = [self.running[sequence].tokens[position] for sequence, position in chosen]
        inputs["sequence_ids"], inputs["position_ids"] = map(list, zip(*chosen))
        inputs["logits_to_keep"] = [last.get(sequence, 0) for sequence in range(len(table))]
        tensors = {name: torch.tensor(values) for name, values in inputs.items()}
        drawn = self.program(self.state, page_table=table, **tensors)["tokens"].tolist()
        for sequence, i in last.items():
            request = self.running[sequence]
            request.cached = chosen[i][1] + 1
            if request.cached == len(request.tokens):
                request.tokens.append(drawn[sequence])
            if len(request.tokens) == request.length:
                self.free_pages += self.running.pop(sequence).pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The capital of France is"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=20, help="to generate for each prompt")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sequences", type=int, default=4, help="that run at once")
    parser.add_argument("--length", type=int, default=256, help="of the longest sequence")
    parser.add_argument("--pages", type=int, default=32, help="of 16 tokens")
    parser.add_argument("--buckets", type=int, nargs="+", default=[4, 32], help="of a step's tokens")
    parser.add_argument("--save", metavar="GRAPH")
    options = parser.parse_args()
    if "LOCAL_RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).eval()
    decoder = tcc_torch.PagedDecoder(
        model, sequences=options.sequences, length=options.length, pages=options.pages, sampler=tcc_torch.Sampler()
    )
    filters = [name for name, off in FILTERS_OFF.items() if options.save or getattr(options, name) != off]
    graph = decoder.export(options.buckets, mesh={"tp": options.ranks}, filters=filters, name="decoder")
    if options.save:
        graph.save(options.save)
        print(f"the checkpoint is {graph.checkpoint}")
        return
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    requests = [
        Request(ids, len(ids) + options.tokens, options.temperature, options.seed + i, options.top_k, options.top_p)
        for i, ids in enumerate(map(tokenizer.encode, options.prompts))
    ]
    with tcc_torch.build(graph).load(graph.name) as program:
        server = Server(decoder, graph, program)
        for request in requests:
            server.add(request)
        start, steps = time.monotonic(), 0
        while server.waiting or server.running:
            server.step()
            steps += 1
        seconds = time.monotonic() - start
    if os.environ.get("RANK", "0") == "0":
        print(*(tokenizer.decode(request.tokens) for request in requests), f"{seconds / steps:.3f} s a step", sep="\n")


if __name__ == "__main__":
    main()
