"""Decoder, on small random models, against the same model without a cache."""

import pytest
import torch
import transformers

import tcc_torch

TOKENS, PROMPT = 16, 6
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 4,
    "initializer_range": 0.3,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "qwen3": ("qwen3", "sdpa", {**MIXED, "use_sliding_window": True}),
    "qwen3_eager": ("qwen3", "eager", {**MIXED, "use_sliding_window": True}),
    "mistral": ("mistral", "sdpa", {"num_hidden_layers": 1}),
    "gemma2": ("gemma2", "eager", MIXED),
    "gemma3": ("gemma3_text", "sdpa", MIXED),
}


def small(kind, implementation="sdpa", keys=()):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **dict(keys)})
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


def exported(decoder, tokens, batch=2, ranks=2):
    ids = torch.zeros(batch, tokens, dtype=torch.int64)
    by_heads = {"cache.*": [None, "tp", None, None]}
    return tcc_torch.export(decoder, (ids, ids), name=f"tokens_{tokens}", mesh={"tp": ranks}, shardings=by_heads)


def generate(model, prompts, count, ranks):
    """Yields the greedy next token of every prompt, `count` times."""
    batch, bucket = len(prompts), max(16, *map(len, prompts))
    decoder = tcc_torch.Decoder(model, batch, bucket + count)
    graphs = exported(decoder, bucket, batch, ranks), exported(decoder, 1, batch, ranks)
    library = tcc_torch.build(*graphs)
    with library.load(graphs[0].name) as prefill, library.load(graphs[1].name) as decode:
        state = decode.cut(graphs[1].tensors, copy=True)
        ids = torch.tensor([prompt + [0] * (bucket - len(prompt)) for prompt in prompts])
        positions = torch.arange(bucket).repeat(batch, 1)
        last = torch.tensor([len(prompt) - 1 for prompt in prompts])
        for step in range(count):
            logits = (decode if step else prefill)(state, input_ids=ids, position_ids=positions)["logits"].cpu()
            ids = logits[range(batch), last].argmax(-1, keepdim=True)
            positions, last = positions[range(batch), last, None] + 1, torch.zeros_like(last)
            yield ids.flatten().tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_without_a_cache(family):
    """The first prompt is shorter than its bucket, so the two sequences are at different positions."""
    model = small(*FAMILIES[family])
    ids, rows = torch.randint(0, 50, (2, TOKENS)), torch.arange(2)[:, None]
    expected = model(ids, use_cache=False).logits
    decoder = tcc_torch.Decoder(model, 2, TOKENS)
    graphs = exported(decoder, PROMPT), exported(decoder, 1)
    library = tcc_torch.build(*graphs)
    with library.load(graphs[0].name) as prefill, library.load(graphs[1].name) as decode:
        state = decode.cut(graphs[1].tensors)
        padded = ids[:, :PROMPT].clone()
        padded[0, 3:] = 0
        logits = prefill(state, input_ids=padded, position_ids=torch.arange(PROMPT).repeat(2, 1))["logits"]
        torch.testing.assert_close((logits[0, :3], logits[1]), (expected[0, :3], expected[1, :PROMPT]), **CLOSE)
        for step in range(TOKENS - 3):
            at = (torch.tensor([[3], [PROMPT]]) + step).clamp(max=TOKENS - 1)
            logits = decode(state, input_ids=ids[rows, at], position_ids=at)["logits"]
            torch.testing.assert_close(logits, expected[rows, at], **CLOSE)
        for position in (TOKENS, -1):
            with pytest.raises(RuntimeError, match="a position is outside the cache, which holds 16"):
                decode(state, input_ids=ids[:, :1], position_ids=torch.tensor([[0], [position]]))
        with pytest.raises(RuntimeError, match=r"modeling_\w+.py:\d+: an index is outside \[0, 50\)"):
            decode(state, input_ids=torch.tensor([[50], [1]]), position_ids=at)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda: small("gpt_neo", "eager", {"attention_types": [[["local"], 2]], "num_layers": 2}), "in a buffer"),
        (lambda: small("openai-gpt", "eager"), "does not make its masks"),
        (lambda: small("bloom", "eager"), "from the length of the cache"),
        (lambda: small("gemma3_text", keys={"use_bidirectional_attention": True}), "see later ones"),
    ],
)
def test_a_model_that_the_cache_would_change_is_refused(model, why):
    ids = torch.zeros(2, 1, dtype=torch.int64)
    with pytest.raises(tcc_torch.ExportError, match=why):
        tcc_torch.export(tcc_torch.Decoder(model(), 2, TOKENS), (ids, ids))
