"""Models that change their scores reach tcc's attention op, keep PyTorch's results, and store no scores."""

import json
import os
import subprocess

import pytest
import torch
import transformers
from torch import nn

import tcc_torch

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5, "initializer_range": 0.3}


class Loss(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, ids, real):
        return {"loss": self.function(self.model, ids, real).sin().sum()}


def hidden_states(model, ids, real):
    return model(input_ids=ids, attention_mask=real, use_cache=False).last_hidden_state


def gemma2():
    config = transformers.Gemma2Config(attn_logit_softcapping=1.5, query_pre_attn_scalar=8, **GROUPED)
    return Loss(transformers.AutoModel.from_config(config, attn_implementation="eager"), hidden_states)


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=16, num_layers=2, num_heads=4)
    config._attn_implementation = "eager"
    return Loss(transformers.T5EncoderModel(config), hidden_states)


def gpt_oss():
    """Its attention alone, since its experts have no fixed shapes."""
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention

    def attended(model, ids, real):
        x, places = model["embed"](ids), torch.arange(ids.shape[1])
        mask = torch.where(places <= places[:, None], 0.0, torch.finfo(x.dtype).min)
        return model["attention"](x, (torch.ones(1, 1, 4), torch.zeros(1, 1, 4)), mask)[0]

    config = transformers.GptOssConfig(**GROUPED)
    config._attn_implementation = "eager"
    model = nn.ModuleDict({"embed": nn.Embedding(50, 32), "attention": GptOssAttention(config, 0)})
    nn.init.normal_(model["attention"].sinks)
    return Loss(model, attended)


def alibi():
    def attended(model, ids, real):
        x, places = model["embed"](ids).unflatten(-1, (4, 8)).transpose(1, 2), torch.arange(ids.shape[1])
        ahead = places - places[:, None]
        bias = (model["slopes"].weight[..., None].abs() * ahead).masked_fill(ahead > 0, -torch.inf)
        return nn.functional.scaled_dot_product_attention(x, x, x, bias)

    return Loss(nn.ModuleDict({"embed": nn.Embedding(50, 32), "slopes": nn.Linear(1, 4, bias=False)}), attended)


def arguments(length):
    """The second sequence is padded on the left, so under a causal mask its first queries see nothing."""
    return {"ids": torch.randint(50, (2, length)), "real": (torch.arange(length) >= torch.tensor([[0], [3]])).long()}


def workspace(model, length, path):
    tcc_torch.export(model, (), arguments(length), gradients=True).save(path)
    return json.loads(subprocess.check_output([os.environ["TCC"], path, "--report", "-"]))["totals"]["workspace_bytes"]


@pytest.mark.parametrize("make", [gemma2, t5, gpt_oss, alibi])
def test_changed_scores(make, tmp_path):
    torch.manual_seed(0)
    model, given = make().eval(), arguments(19)
    graph = tcc_torch.export(model, (), given, gradients=True)
    assert "softmax" not in [node["op"] for node in graph.to_dict()["nodes"]]
    with tcc_torch.build(graph).load() as program:
        got = program(program.cut(graph.tensors), **given)
    expected = model(**given)
    expected["loss"].backward()
    expected |= {f"{name}.grad": weight.grad for name, weight in graph.tensors.items()}
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)
    short, long = (workspace(model, length, tmp_path / "graph.json") for length in (1024, 2048))
    assert long < 2.1 * short
