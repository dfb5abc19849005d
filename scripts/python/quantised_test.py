"""Few tokens and narrow weights, as model code writes them: PyTorch's values, in few launches and few bytes."""

import json
import os
import subprocess

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tcc_torch
from decoder_test import exported, generate


class Quantised(nn.Module):
    def __init__(self, weight, kind, group=128):
        super().__init__()
        self.kind = kind
        groups = weight.detach().float().unflatten(1, (-1, group if kind == "int4" else weight.shape[1]))
        scale = (groups.abs().amax(2, keepdim=True) / {"fp8": 448, "int8": 127, "int4": 7}[kind]).to(weight.dtype)
        levels = (groups / scale).flatten(1)
        if kind == "int4":
            nibbles = (levels.round() + 8).to(torch.uint8)
            levels = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        else:
            levels = levels.clamp(-448, 448).to(torch.float8_e4m3fn) if kind == "fp8" else levels.round().to(torch.int8)
        self.register_buffer("packed", levels)
        self.register_buffer("scale", scale)

    def forward(self, x):
        w = self.packed
        if self.kind == "int4":
            w = torch.stack([(w & 15).to(torch.int8) - 8, (w >> 4).to(torch.int8) - 8], -1).flatten(1)
        return F.linear(x, (w.to(x.dtype).unflatten(1, (self.scale.shape[1], -1)) * self.scale).flatten(1))


def report_of(graph, folder):
    graph.save(folder / "graph.json")
    command = [os.environ["TCC"], folder / "graph.json", "--report", "-"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@pytest.mark.parametrize("kind", ["fp8", "int8", "int4"])
def test_a_linear_layer_moves_little_but_its_weights(kind, tmp_path):
    torch.manual_seed(0)
    layer, x = Quantised(torch.randn(4096, 4096).bfloat16() / 64, kind), torch.randn(4, 4096).bfloat16()
    graph = tcc_torch.export(layer, (x,))
    (step,) = report_of(graph, tmp_path)["steps"]
    assert step["bytes_read"] + step["bytes_written"] <= 1.15 * layer.packed.nbytes
    assert "weights widened in pairs" in step["forms"]
    with tcc_torch.build(graph).load() as program:
        (y,) = program(program.cut(graph.tensors), x=x).values()
    torch.testing.assert_close(y, layer(x))


@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.bfloat16), (16, torch.float32)])
def test_a_llama_layer_is_five_launches(batch, dtype, tmp_path):
    def steps(layers):
        sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=100, **sizes)
        decoder = tcc_torch.Decoder(transformers.LlamaForCausalLM(config).to(dtype).eval(), batch, 512)
        return report_of(exported(decoder, 1, batch, ranks=1), tmp_path)["steps"]

    assert len(steps(3)) - len(steps(2)) == 5


def test_smollm2_in_int4_gives_the_same_tokens():
    name, count = "HuggingFaceTB/SmolLM2-135M-Instruct", 10
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    for parent in list(model.model.layers.modules()):
        for key, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, key, Quantised(child.weight, "int4", group=32))
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode("The")  # one token needs only the decoding graph
    tokens = [token for (token,) in generate(model, [prompt], count, ranks=1)]
    with torch.no_grad():  # PyTorch's choice after each of these tokens, in one pass
        assert model(torch.tensor([prompt + tokens[:-1]])).logits[0].argmax(-1).tolist() == tokens
    assert len(set(tokens)) > count // 2


class Stacked(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("cache", torch.randn(3, 2, 2, length, 16))
        self.register_buffer("counts", torch.zeros(length, 16))

    def forward(self, x, at):
        for layer in range(3):
            self.cache[layer, 0].index_copy_(1, at, x)
            self.cache[layer, 1, :, at] = 2 * x
            x = x + self.cache[layer, :, :, :4].sum((0, 2))[:, None]
        self.counts.index_add_(0, at, x[0], alpha=2)
        self.counts.index_put_((at,), x[1], accumulate=True)
        return x


def test_a_write_into_a_stacked_cache_touches_only_its_rows(tmp_path):
    model, reference, args = Stacked(4096), Stacked(4096), {"x": torch.randn(2, 2, 16), "at": torch.tensor([3, 900])}
    reference.load_state_dict(model.state_dict())
    graph = tcc_torch.export(model, (), args)
    assert report_of(graph, tmp_path)["totals"]["kernel_bytes"] < model.counts.nbytes / 8
    with tcc_torch.build(graph).load() as program:
        (y,) = program(program.cut(graph.tensors), **args).values()
    torch.testing.assert_close((y, model.state_dict()), (reference(**args), reference.state_dict()))
