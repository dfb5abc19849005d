"""The exporter's ops and traps, on small modules. Needs no download."""

import json
import os
import pathlib
import subprocess

import jsonschema
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from torch import nn

import tcc_torch

ROOT = pathlib.Path(__file__).parents[2]


class Function(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, i):
        return self.function(self, x, i)


def arguments():
    torch.manual_seed(0)
    return torch.randn(2, 6, 8), torch.randint(0, 6, (2, 6))


def run(graph, **tensors):
    with tcc_torch.build(graph).load(graph.name) as program:
        return program(**graph.tensors, **tensors)


def ops_of(graph):
    return [node["op"] for node in graph.to_dict()["nodes"]]


def many_ops(_, x, i):
    written = x.clone()
    written[:, 1] = 3
    written[:, :, ::2] *= 2
    q, k = x[:, None, :4], x[:, None]
    return (
        (1 - x.abs().sqrt() / 3).floor() + torch.add(x, x, alpha=2).pow(3) + x.exp() ** 1.5 + x % 0.7,
        (i // 4 + i % 4 * 2 - i).float() + i / 4,
        torch.where((x > 0) & ~(i[..., None] == 2), x, 0.5).masked_fill(x < -1, -torch.inf).clamp(max=1),
        torch.cat([x.mT.flatten(1), x.permute(0, 2, 1).reshape(2, -1)], 1).chunk(3, 1)[1],
        F.pad(x, (1, -2, 0, 3), value=2.0)[:, -1],
        x[torch.arange(2)[:, None], i - 3],
        x.gather(1, i[:, :3, None]),
        x.scatter(2, i[..., None], x * 2),
        x.index_select(1, i[0]),
        torch.stack([x.var(-1), x.mean(-1), x.amax(-1), x.cumsum(2).sum(-1)]),
        x.argmax(1),
        (x > 1).any(-1),
        F.layer_norm(x, (6, 8)) + F.rms_norm(x, (8,), eps=1e-3) + x.log_softmax(1) + F.gelu(x),
        F.leaky_relu(x) + F.hardtanh(x) + F.silu(x),
        torch.einsum("bsd,btd->bst", x, x) + x @ x.mT + (x @ x[0, 0])[..., None],
        F.cross_entropy(x.mT, i, ignore_index=2),
        F.scaled_dot_product_attention(q, k, k, is_causal=True),
        F.scaled_dot_product_attention(q, k, k, attn_mask=x[0, :4, :6]),
        F.scaled_dot_product_attention(q, k, k, attn_mask=torch.where(i[0] > 0, 0.0, -torch.inf)[None]),
        x.sum() * (torch.arange(80.0)[:, None] * torch.arange(70.0) / 999).cos(),
        written,
    )


def test_ops_agree_with_pytorch():
    module, (x, i) = Function(many_ops), arguments()
    graph = tcc_torch.export(module, (x, i))
    results = run(graph, x=x, i=i)
    for index, expected in enumerate(module(x, i)):
        torch.testing.assert_close(results[f"output.{index}"], expected, atol=1e-4, rtol=1e-4, msg=f"output {index}")
    assert len(json.dumps(graph.to_dict())) < 40000, "a large constant is computed, not listed"


def test_a_view_sees_a_later_write():
    def function(_, x, i):
        y = x * 2
        row = y[:, 1]
        y[:, 1:3] += 1
        y[:, :, ::2] = 5
        x[0].zero_()
        return row + 1

    x, i = arguments()
    mine = x.clone()
    got = run(tcc_torch.export(Function(function), (x, i)), x=mine, i=i)["output"]
    torch.testing.assert_close((got, mine), (function(None, x, i), x))


def test_an_op_that_cannot_be_expressed_is_named_with_its_line():
    class Spectral(nn.Module):
        def forward(self, x):
            return torch.fft.fft(x).abs()

    with pytest.raises(
        tcc_torch.ExportError, match=r"export_test.py:\d+: .*aten.fft_fft.*\n +return torch.fft.fft\(x\)"
    ):
        tcc_torch.export(Spectral(), arguments()[:1])


def test_padding_idx_stops_a_gradient_on_a_data_and_tensor_parallel_mesh():
    parts = {
        "table": nn.Embedding(6, 8, padding_idx=2),
        "norm": nn.LayerNorm(8),
        "up": nn.Linear(8, 12),
        "down": nn.Linear(12, 8),
    }
    module = Function(lambda m, x, i: m.down(m.up(m.norm(m.table(i) + x)).tanh()).square().mean(), **parts)
    x, i = arguments()
    i[0, 0] = 2
    from torch.distributed.tensor.parallel import RowwiseParallel

    plan = {"up": "colwise", "down": RowwiseParallel(), "norm": "sequence_parallel"}
    graph = tcc_torch.export(
        module, (x, i), mesh={"dp": 2, "tp": 2}, plan=plan, shardings={"x": ["dp", None, None]}, gradients=True
    )
    assert [node["sharding"] for node in graph.to_dict()["nodes"] if "sharding" in node] == [[None, "tp", None]]
    results = run(graph, x=x, i=i)
    module(x, i).backward()
    for name, parameter in module.named_parameters():
        torch.testing.assert_close(results[f"{name}.grad"], parameter.grad)
    assert not results["table.weight.grad"][2].any()
    with pytest.raises(tcc_torch.ExportError, match="nothing matches 'upp'"):
        tcc_torch.export(module, (x, i), mesh={"tp": 2}, plan={"upp": "colwise"})


def small_llama(dtype=torch.float32):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=99, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def test_a_llama_keeps_its_ops_whole_and_its_tied_weight_once():
    graph = tcc_torch.export(small_llama(torch.bfloat16), (arguments()[1],), {"use_cache": False})
    assert [ops_of(graph).count(op) for op in ("rms_norm", "linear", "attention", "rsqrt")] == [3, 8, 1, 0]
    attention = next(node for node in graph.nodes if node.op == "attention")
    assert attention.attrs["causal"] and [x.shape[1] for x in attention.args] == [6, 2, 2]
    assert [name for name in graph.tensors if "layers" not in name] == [
        "model.embed_tokens.weight",
        "model.norm.weight",
    ]


def test_the_static_cache_wrapper_keeps_its_state():
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model, ids = small_llama(), arguments()[1][:1]
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 8}
    )
    expected = model(ids, use_cache=False).logits
    inputs = {"input_ids": ids[:, :1], "cache_position": torch.tensor([0])}
    graph = tcc_torch.export(TorchExportableModuleWithStaticCache(model), (), inputs)
    with tcc_torch.build(graph).load() as program:
        state = program.cut(graph.tensors)
        for t in range(6):
            logits = program(state, input_ids=ids[:, t : t + 1], cache_position=torch.tensor([t]))["output"]
            torch.testing.assert_close(logits[:, 0], expected[:, t])


def test_the_schema_takes_every_graph_and_not_a_misspelt_one():
    schema = json.loads(subprocess.check_output([os.environ["TCC"], "--emit", "schema"]))
    validator = jsonschema.Draft202012Validator(schema)
    validator.check_schema(schema)
    for path in ROOT.glob("testdata/*/*.yaml"):
        if path.name != "target.yaml":
            validator.validate(yaml.safe_load(path.read_text()))
    assert not validator.is_valid(
        {"outputs": ["y"], "nodes": [{"name": "y", "op": "softmax", "args": ["x"], "dims": 1}]}
    )
