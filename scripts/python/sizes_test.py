"""One export and one build, at many sizes."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

import tcc_torch


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Parameter(torch.randn(40, 8))

    def forward(self, x, y):
        return self.function(self, x, y)


def mixed(module, x, y):
    batch, tokens, _ = x.shape
    h = x + module.table[:tokens]
    scores = (h @ h.mT).masked_fill(~torch.ones(tokens, tokens, dtype=torch.bool).tril(), -torch.inf)
    flat = (scores.softmax(-1) @ h).reshape(batch * tokens, 8)
    return {
        "loss": F.cross_entropy(flat, y.flatten()) + (h * torch.arange(tokens)[:, None]).sum() / (3 * tokens + 1),
        "last": h[:, -1] - h.mean((0, 1)),
        "twice": torch.cat([h, h.cumsum(1)], 1),
    }


def test_two_sizes_with_gradients():
    module, dims = Call(mixed), {0: Dim("B", max=9), 1: Dim("T", max=40)}
    example = (torch.randn(2, 3, 8), torch.zeros(2, 3, dtype=torch.int64))
    graph = tcc_torch.export(
        module, example, dynamic_shapes=(dims, dims), buckets={"B": [9], "T": [8, 40]}, mesh={"dp": 2}, gradients=True
    )
    with tcc_torch.build(graph).load() as program:
        weights = program.cut(graph.tensors)
        for batch, tokens in (1, 1), (3, 8), (9, 40), (4, 9):
            x, y = torch.randn(batch, tokens, 8), torch.randint(8, (batch, tokens))
            wanted = module(x, y)
            wanted["table.grad"] = torch.autograd.grad(wanted["loss"], module.table)[0]
            torch.testing.assert_close(program(weights, x=x, y=y), wanted, rtol=1e-4, atol=1e-4)
        blocks = {**weights, **{name: list(cut) for name, cut in program.cut({"x": x, "y": y}, copy=True).items()}}
        torch.testing.assert_close(program.at(B=4, T=9).run(blocks)["loss"][0], wanted["loss"].detach())
        with pytest.raises(ValueError, match="give them with `at`"):
            program.run(blocks)
        with pytest.raises(ValueError, match="disagree about 'T'"):
            program(weights, x=x, y=y[:, 1:])
        with pytest.raises(ValueError, match="'B' is 10"):
            program(weights, x=torch.zeros(10, 2, 8), y=torch.zeros(10, 2, dtype=torch.int64))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_language_model(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, intermediate_size=48, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    shapes = {"input_ids": {1: Dim("T", max=64)}}
    graph = tcc_torch.export(model, (torch.zeros(2, 5, dtype=torch.int64),), dynamic_shapes=shapes, mesh={"tp": 2})
    assert graph.dims["T"] == {"buckets": [1, 4, 16, 64]}
    with tcc_torch.build(graph).load() as program:
        weights = program.cut(graph.tensors)
        for tokens in 1, 3, 17, 64:
            ids = torch.randint(50, (2, tokens))
            torch.testing.assert_close(
                program(weights, input_ids=ids)["logits"], model(ids).logits, rtol=1e-4, atol=1e-4
            )


def exported(function, dim, **keys):
    example = (torch.zeros(6, 8), torch.zeros(8))
    return tcc_torch.export(Call(lambda _, x, y: function(x)), example, dynamic_shapes=({0: dim}, None), **keys)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + x.shape[0] // 64, "only sums of products"),
        (lambda x: x * (1 / x.shape[0]), "only sums of products"),
        (lambda x: x if x.shape[0] != 20 else -x, "another way"),
        (lambda x: x if x.shape[0] % 2 == 0 else -x, "another way|only sums of products"),
        (lambda x: x if x.shape[0] < 20 else -x, "between 1 and 19"),
    ],
)
def test_what_has_no_formula_is_refused(function, message):
    with pytest.raises(tcc_torch.ExportError, match=message):
        exported(function, Dim.AUTO, buckets={"x_0": [50]})


def test_a_least_size_is_kept():
    with pytest.raises(tcc_torch.ExportError, match="needs a max"):
        exported(torch.neg, Dim("T"))
    graph = exported(lambda x: x if x.shape[0] > 4 else -x, Dim("T", min=5, max=20))
    with tcc_torch.build(graph).load() as program:
        assert program(x=torch.ones(5, 8), y=torch.ones(8))["output"].sum() == 40
        with pytest.raises(RuntimeError, match="at least 5"):
            program(x=torch.ones(4, 8), y=torch.ones(8))


def test_batch_norm_and_a_table_that_the_greatest_size_fills():
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(8)
            self.register_buffer("table", torch.randn(1, 1, 20, 20))

        def forward(self, x):
            count = x.shape[0]
            return (self.table[..., :count, :count] > 0).float() @ self.norm(x) + max(0, 20 - count)

    module, eager = Module(), Module()
    eager.load_state_dict(module.state_dict())
    graph = tcc_torch.export(module, (torch.zeros(6, 8),), dynamic_shapes=({0: Dim("T", max=20)},), buckets={"T": [20]})
    with tcc_torch.build(graph).load() as program:
        state = program.cut(graph.tensors)
        for x in (torch.randn(3, 8), torch.randn(20, 8)):
            torch.testing.assert_close(program(state, x=x)["output"], eager(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(module.state_dict(), eager.state_dict())


def test_a_guard_that_rules_out_a_size_is_named():
    with pytest.raises(tcc_torch.ExportError, match="for all sizes: .* != 20"):
        exported(lambda x: x if x.shape[0] != 20 else -x, Dim("T", max=50))
