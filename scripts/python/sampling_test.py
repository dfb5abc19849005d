"""Sampler, against the filters of transformers."""

import math
import os

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import tcc_torch
from plan_test import reported

SOAK = os.environ.get("TCC_SOAK")
ROWS, VOCABULARY = 2048 if SOAK else 64, 37
# Temperature, top-k and top-p.
SETTINGS = [(1.0, 0, 1.0), (0.5, 0, 1.0), (2.0, 5, 1.0), (1.0, 0, 0.7), (1.5, 8, 0.8), (1.0, 0, 0.0), (1.0, 1, 1.0)]


def inputs(logits, temperature=1.0, top_k=0, top_p=1.0, seed=0, position=0):
    given = {"position_ids": position, "temperature": temperature, "seed": seed, "top_k": top_k, "top_p": top_p}
    return {"logits": logits} | {name: torch.as_tensor(x).expand(len(logits)).clone() for name, x in given.items()}


def exported(ranks, rows=ROWS, vocabulary=VOCABULARY):
    example, keys = inputs(torch.zeros(rows, vocabulary)), {"name": f"on_{ranks}", "mesh": {"tp": ranks}}
    return tcc_torch.export(tcc_torch.Sampler(8), (), example, shardings={"logits": [None, "tp"]}, **keys)


@pytest.fixture(scope="module")
def programs():
    library = tcc_torch.build(exported(1), exported(3))
    with library.load("on_1") as one, library.load("on_3") as three:
        yield one, three


def probabilities(logits, temperature, top_k, top_p):
    scores = logits / temperature
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return (TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores).softmax(1)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_follow_the_distribution(programs, settings, varied):
    """The twin is slow, so but for a soak this runs in PyTorch. The next test shows that the tokens are the same."""
    sampler, rows = programs[1] if SOAK else tcc_torch.Sampler(8), 2048
    logits = torch.randn(1, VOCABULARY, generator=torch.manual_seed(0))
    logits[0, 3] = -math.inf
    tokens = sampler(**inputs(logits.repeat(rows, 1), *settings, **{varied: torch.arange(rows)}))["tokens"]
    counts, expected = tokens.bincount(minlength=VOCABULARY), probabilities(logits, *settings)[0] * rows
    assert not counts[expected == 0].any()
    freedom = int((expected > 0).sum()) - 1
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() <= freedom + 4 * math.sqrt(2 * freedom)


def test_a_token_depends_on_neither_the_mesh_nor_the_other_rows(programs):
    torch.manual_seed(0)
    logits, seeds = torch.randn(ROWS, VOCABULARY) * 2, torch.randint(-(2**62), 2**62, (ROWS,))
    temperatures, top_k = torch.rand(ROWS) * 2 * (torch.arange(ROWS) % 8 > 0), torch.randint(0, 9, (ROWS,))
    given = inputs(logits, temperatures, top_k, (torch.rand(ROWS) * 1.2).clamp(max=1), seeds, torch.arange(ROWS))
    tokens, order = programs[0](**given)["tokens"], torch.randperm(ROWS)
    assert torch.equal(programs[1](**{name: x[order] for name, x in given.items()})["tokens"], tokens[order])
    assert torch.equal(tcc_torch.Sampler(8)(**given)["tokens"], tokens)
    assert torch.equal(tokens[::8], logits[::8].argmax(1))


@pytest.mark.parametrize("top_p", [0.1, 0.5, 0.9, 0.99])
def test_top_p_keeps_what_transformers_keeps(top_p):
    logits = torch.randn(64, 500, generator=torch.manual_seed(0)) * 3
    kept = tcc_torch.sampling.among_top_p(logits - logits.amax(1, keepdim=True), torch.full((64, 1), top_p))
    assert torch.equal(kept, probabilities(logits.double(), 1, 0, top_p) > 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"temperature": -1.0}, "a temperature is outside"),
        ({"top_k": 9}, r"a top_k is outside \[0, 8\]"),
        ({"top_p": math.nan}, "a top_p is outside"),
        ({"logits": torch.zeros(ROWS, VOCABULARY).fill_diagonal_(math.nan)}, "infinite or NaN"),
    ],
)
def test_what_has_no_distribution_fails(programs, keys, message):
    with pytest.raises(RuntimeError, match=message):
        programs[1](**inputs(**{"logits": torch.zeros(ROWS, VOCABULARY), **keys}))


def test_the_logits_are_not_gathered(tmp_path):
    sent = [reported(exported(8, 64, size), tmp_path)["totals"]["bytes_sent"] for size in (32000, 128256)]
    assert sent[0] == sent[1] < 64 * 2000
