"""PagedDecoder, on small random models, against the same model without a cache."""

import os

import pytest
import torch
import transformers

import tcc_torch
from decoder_test import CLOSE, MIXED, small
from plan_test import reported

LATENT = {"kv_lora_rank": 16, "q_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 10}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 2}
FAMILIES = {
    "gemma2": ("gemma2", "eager", {**MIXED, "attn_logit_softcapping": 1.0}),
    "deepseek_v3": ("deepseek_v3", "sdpa", LATENT),
    "wide_latents": ("deepseek_v3", "sdpa", {**LATENT, "kv_lora_rank": 512, "initializer_range": 0.1}),
    "qwen3": ("qwen3", "sdpa", {**MIXED, "use_sliding_window": True}),
    "mistral": ("mistral", "sdpa", {"num_hidden_layers": 1}),
    "gemma3": ("gemma3_text", "sdpa", MIXED),
    "gpt_oss": ("gpt_oss", "eager", {**MIXED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma4": ("gemma4_text", "sdpa", {**MIXED, "global_head_dim": 16, "hidden_size_per_layer_input": 0}),
    "gpt2": ("gpt2", "sdpa", {"num_key_value_heads": 4}),
}
COMPILED = FAMILIES if os.environ.get("TCC_SOAK") else ["deepseek_v3"]
SIZES = {"sequences": 3, "length": 12, "pages": 8, "page_size": 4, "prompts": 2}
TABLE = torch.tensor([[5, 0, 3], [7, 1, 6], [2, 4, -1]], dtype=torch.int32)
# How many tokens each sequence has in each step.
STEPS = [(5, 0, 0), (1, 3, 2), (1, 1, 0), (0, 6, 1), (2, 1, 4), (1, 1, 1), (1, 0, 0)]


def long_rope(short):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 2.0, "rope_theta": 100.0}
    return {"rope_type": "longrope", "original_max_position_embeddings": short, **factors}


def step_of(sequences, positions, ids, table=TABLE):
    """With one token of padding."""
    flat = {"input_ids": ids, "position_ids": positions, "sequence_ids": sequences}
    padded = {name: torch.tensor([*x, -(name == "sequence_ids")]) for name, x in flat.items()}
    return {**padded, "page_table": table, "logits_to_keep": torch.arange(8).clamp(max=len(ids))}


def check_steps(model, run):
    ids, done = torch.randint(0, 50, (3, 12)), [0, 0, 0]
    expected = model(ids, use_cache=False).logits
    for counts in STEPS:
        tokens = [(s, done[s] + i) for s, count in enumerate(counts) for i in range(count)]
        sequences, positions = zip(*(tokens[i] for i in torch.randperm(len(tokens))))
        logits = run(**step_of(sequences, positions, ids[sequences, positions].tolist()))["logits"]
        torch.testing.assert_close(logits[: len(tokens)], expected[sequences, positions], **CLOSE)
        done = [old + new for old, new in zip(done, counts)]


def check_compiled(model, then=lambda *_: None):
    graph = tcc_torch.PagedDecoder(model, **SIZES).export([8], rows=8, mesh={"tp": 2})
    with tcc_torch.build(graph).load() as program:
        state = program.cut(graph.tensors, copy=True)
        check_steps(model, lambda **inputs: program(state, **inputs))
        then(program, state)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_and_running_sequences_share_steps(family):
    model = small(*FAMILIES[family])
    with torch.no_grad():
        check_steps(model, tcc_torch.PagedDecoder(model, **SIZES))
    if family in COMPILED:
        check_compiled(model)


def test_the_position_of_padding_changes_no_rotation():
    model = small("llama", keys={"rope_parameters": long_rope(12)})
    decoder = tcc_torch.PagedDecoder(model, **SIZES)

    def run(position_ids, **step):
        return decoder(position_ids=position_ids.masked_fill(step["sequence_ids"] < 0, 99), **step)

    with torch.no_grad():
        check_steps(model, run)


def test_a_bad_step_fails_and_writes_no_other_page():
    def fail(program, state):
        without_first = torch.where(TABLE == 5, -1, TABLE)
        before = [block.clone() for block in state["cache.0.k"]]
        for step, message in [
            (step_of([3], [0], [1]), r"a sequence is outside \[0, 3\)"),
            (step_of([-2], [0], [1]), r"a sequence is outside \[0, 3\)"),
            (step_of([0], [12], [1]), r"a position is outside \[0, 12\)"),
            (step_of([1], [-1], [1]), r"a position is outside \[0, 12\)"),
            (step_of([2], [8], [1]), r"a token's page is outside \[0, 8\)"),
            (step_of([0], [0], [1], TABLE + 3), r"a token's page is outside \[0, 8\)"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                program(state, **step)
        assert all(map(torch.equal, before, state["cache.0.k"]))
        with pytest.raises(RuntimeError, match="a token sees a position that has no page"):
            program(state, **step_of([0], [8], [1], without_first))
        with pytest.raises(RuntimeError, match="more than 2 sequences have several tokens"):
            program(state, **step_of([0, 0, 1, 1, 2, 2], [0, 1] * 3, [1] * 6))

    check_compiled(small(*FAMILIES["gemma2"]), fail)


@torch.no_grad()
def test_a_page_behind_every_window_may_be_freed():
    model, ids = small(*FAMILIES["mistral"]), torch.arange(8)
    decoder, freed = tcc_torch.PagedDecoder(model, **SIZES), torch.where(TABLE == 5, -1, TABLE)
    decoder(**step_of([0] * 7, range(7), range(7)))
    logits = decoder(**step_of([0], [7], [7], freed))["logits"]
    torch.testing.assert_close(logits[0], model(ids[None]).logits[0, 7], **CLOSE)
    with pytest.raises(RuntimeError, match="has no page"):
        decoder(**step_of([0], [6], [6], freed))


def test_a_real_step_copies_no_page_and_computes_only_the_logits_asked_for(tmp_path):
    config = transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=8, vocab_size=128256)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    decoder = tcc_torch.PagedDecoder(model, sequences=64, length=8192, pages=100000, prompts=2)
    report = reported(decoder.export(2048, mesh={"tp": 4}), tmp_path)
    assert report["totals"]["workspace_bytes"] < 100e6  # a rank's pool has 819 MB, and all logits would have 131
    assert not any("updates in order" in step.get("forms", ()) for step in report["steps"])


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda: small("bloom", "eager"), "attention interface"),
        (lambda: small("gemma3_text", keys={"use_bidirectional_attention": True}), "see later ones"),
        (lambda: small("llama", keys={"attention_dropout": 0.1}).train(), "with dropout"),
        (lambda: small("llama", keys={"rope_parameters": long_rope(8)}), "at most 8, and is 12"),
        (lambda: small("lfm2", keys={"layer_types": ["conv", "full_attention"]}), "keys and values alone"),
    ],
)
def test_a_model_that_the_cache_would_change_is_refused(model, why):
    with pytest.raises(tcc_torch.ExportError, match=why):
        tcc_torch.PagedDecoder(model(), **SIZES).export(8)
