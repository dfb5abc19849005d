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


def filled(q, k, v, hidden, number):
    return (q @ k.mT / 3).masked_fill(hidden, number).softmax(-1) @ v


def merged(q, k, v, bias, mask):
    scores = torch.baddbmm(
        bias.repeat(2, 1, 1) * q.flatten(0, 1)[..., :1], q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3
    )
    weights = (scores.unflatten(0, (2, 4)) + mask).softmax(-1)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1))


class Forms(nn.Module):
    """Attention as people write it, and biases of each kind whose gradient needs no stored scores."""

    def __init__(self):
        super().__init__()
        self.embed, self.gate = nn.Embedding(50, 96), nn.Linear(8, 1)
        self.table, self.by_query = nn.Parameter(torch.randn(70, 4)), nn.Linear(8, 5)

    def forward(self, ids, real):
        q, k, v = self.embed(ids).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        places, lowest = torch.arange(ids.shape[1]), torch.finfo(q.dtype).min
        ahead = places - places[:, None]
        hidden = (ahead > 0) | (real[:, None, None] == 0)
        forgotten, near = self.gate(k).sigmoid().cumsum(2), (ahead.clamp(-2, 2) + 2).expand(2, 4, -1, -1)
        learnt = self.table[(ahead * 3).clamp(-35, 34).flatten() + 35].view(*ahead.shape, 4).permute(2, 0, 1)
        scores = torch.einsum("bihd,bhjd->bhij", q.transpose(1, 2), k) - learnt
        results = [
            filled(q, k, v, hidden, lowest),
            filled(q[0], k[0], v[0], ahead > 0, -torch.inf),
            merged(q, k, v, learnt, torch.where(hidden, lowest, 0)),
            torch.einsum("bhij,bhjd->bihd", scores.masked_fill(ahead > 0, -torch.inf).softmax(-1), v),
            *(
                nn.functional.scaled_dot_product_attention(q, k[:, :2], v[:, :2], bias, enable_gqa=True)
                for bias in (forgotten - forgotten.mT, self.by_query(k).gather(3, near.mT).mT)
            ),
        ]
        return {"loss": sum(x.sin().sum() for x in results)}


def arguments(length):
    """The second sequence is padded on the left, so under a causal mask its first queries see nothing."""
    return {"ids": torch.randint(50, (2, length)), "real": (torch.arange(length) >= torch.tensor([[0], [3]])).long()}


def workspace(model, length, path):
    tcc_torch.export(model, (), arguments(length), gradients=True).save(path)
    return json.loads(subprocess.check_output([os.environ["TCC"], path, "--report", "-"]))["totals"]["workspace_bytes"]


@pytest.mark.parametrize("make", [gemma2, t5, gpt_oss, alibi, Forms])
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


def test_a_softmax_whose_values_vary_in_size_is_no_attention():
    class Channels(nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x

    graph = tcc_torch.export(Channels(), (torch.randn(2, 4, 6),), dynamic_shapes=({2: torch.export.Dim("T", max=64)},))
    assert "softmax" in [node["op"] for node in graph.to_dict()["nodes"]]
