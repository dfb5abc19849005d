"""generate.py and serve.c, against the greedy tokens of transformers."""

import itertools
import os
import pathlib
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from generate import Request, Server, main

import tcc_torch
from decoder_test import small

SOAK = os.environ.get("TCC_SOAK")
# Of each request: its prompt's length, how many tokens it wants, and the step at which it arrives.
REQUESTS = [(21, 6, 0), (3, 9, 0), (1, 4, 1), (38, 5, 2), (16, 1, 2), (9, 9, 6), (17, 3, 7), (30, 7, 9)]
SEQUENCES, LENGTH, PAGES, BUCKETS = 4, 48, 5, [4, 16]
SAMPLED = {"temperature": 1.5, "seed": 7, "top_k": 20, "top_p": 0.9}
SMALL = {"num_hidden_layers": 1, "tie_word_embeddings": True, "sliding_window": None}


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None)[0].tolist()


def sampled(model, prompt, count):
    """On its own, and without a cache."""
    tokens, settings = list(prompt), {name: torch.tensor([x]) for name, x in SAMPLED.items()}
    for _ in range(count):
        logits = model(torch.tensor([tokens])).logits[:, -1].detach()
        tokens.append(tcc_torch.Sampler()(logits, torch.tensor([len(tokens) - 1]), **settings)["tokens"].item())
    return tokens


def prompts_from(tokens):
    return [tokens[i : i + length] for i, (length, *_) in enumerate(REQUESTS)]


def check_server(model, prompts):
    decoder = tcc_torch.PagedDecoder(
        model, sequences=SEQUENCES, length=LENGTH, pages=PAGES, sampler=tcc_torch.Sampler()
    )
    graph = decoder.export(BUCKETS, mesh={"tp": 2}, filters=())
    requests = [Request(list(prompt), len(prompt) + count) for prompt, (_, count, _) in zip(prompts, REQUESTS)]
    lacked_pages = False
    with tcc_torch.build(graph).load() as program:
        server = Server(decoder, graph, program)
        for step in itertools.takewhile(lambda i: i < 10 or server.waiting or server.running, itertools.count()):
            for request in (request for request, (*_, arrival) in zip(requests, REQUESTS) if arrival == step):
                server.add(request)
            server.admit()
            lacked_pages |= bool(server.waiting) and len(server.running) < SEQUENCES
            if server.running:
                server.step()
    assert lacked_pages
    for request, prompt in zip(requests, prompts):
        assert request.tokens == greedy(model, prompt, request.length - len(prompt))


@pytest.mark.skipif(not SOAK, reason="takes minutes")
def test_smollm2_serves_requests_that_the_cache_cannot_hold_at_once():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = "The river rises in the hills north of the town, and for most of the year a child can wade across it. " * 3
    check_server(model, prompts_from(transformers.AutoTokenizer.from_pretrained(name).encode(text)))


def test_a_small_model_does_too():
    check_server(small("llama", keys=SMALL), prompts_from(torch.randint(0, 50, (50,)).tolist()))


def test_the_example_in_c(tmp_path, monkeypatch):
    model = small("llama", keys=SMALL)
    model.save_pretrained(tmp_path / "model")
    for name in ("Makefile", "generate.py", "serve.c"):
        shutil.copy(pathlib.Path(__file__).with_name(name), tmp_path)
    options = f"--model model --length {LENGTH} --pages {PAGES} --buckets 16"
    monkeypatch.chdir(tmp_path)
    if not SOAK:  # which spares make a start of Python
        monkeypatch.setattr(sys, "argv", f"generate.py --save decoder.json {options}".split())
        main()
    variables = [f"TCC={os.environ['TCC']}", f"PYTHON={sys.executable}", f"EXPORT={options}", "DEVICE=host"]
    subprocess.run(["make", "serve", "CC=cc -Wall -Wextra -Werror", *variables], check=True)

    def serve(text, *stop):
        command = [tmp_path / "serve", tmp_path / "model", *map(str, stop)]
        return subprocess.run(command, input=text, capture_output=True, text=True, check=False)

    prompts, lines, expected = prompts_from(torch.randint(0, 50, (50,)).tolist()), [], []
    for i, (prompt, (_, count, _)) in enumerate(zip(prompts, REQUESTS)):
        settings, reference = (SAMPLED.values(), sampled) if i % 2 else ((0, 0, 0, 1), greedy)
        lines.append(" ".join(map(str, [count, *settings, *prompt])))
        expected.append(" ".join(map(str, [f"{i + 1}:", *reference(model, prompt, count)[len(prompt) :]])))
    done = serve("\r\n\r\n".join(lines))
    assert (sorted(done.stdout.splitlines()), done.stderr, done.returncode) == (expected, "", 0)
    first = expected[0].split()[1]
    assert serve(lines[0], first).stdout == f"1: {first}\n"
    for text, message in [
        ("49 0 0 0 1 5", "request 1 does not fit the cache"),
        ("1 0 0 0 1 5 x", "not an integer"),
        ("1 0 0 0 1", "needs a prompt"),
        ("1 0 0 0 1 50", "an index is outside [0, 50)"),
    ]:
        done = serve(text)
        assert done.returncode == 1
        assert message in done.stderr
