"""Whole training steps in one graph, against PyTorch's. Needs no download."""

import copy
import functools
import os

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import tcc_torch
from export_test import Function, arguments, run
from families_test import FAMILIES
from plan_test import reported

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def train_both(model, inputs, make_optimizer, limit, **keys):
    """Three steps at falling rates, after which the model and the optimiser are those that PyTorch leaves."""
    eager = copy.deepcopy(model)
    optimizer, reference = make_optimizer(model), make_optimizer(eager)
    graph = tcc_torch.export(model, (), inputs, optimizer=optimizer, max_grad_norm=limit, **keys)
    tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    with tcc_torch.build(graph, options=["-Werror"]).load() as program:
        state = program.cut(graph.tensors)
        for _ in range(3):
            results = program(state, **tensors, lr=torch.tensor([group["lr"] for group in reference.param_groups]))
            loss = eager(**inputs)["loss"]
            loss.backward()
            norm = {"grad_norm": nn.utils.clip_grad_norm_(eager.parameters(), limit)} if limit else {}
            torch.testing.assert_close(results, {"loss": loss, **norm}, atol=1e-4, rtol=1e-4)
            reference.step()
            reference.zero_grad()
            reference.param_groups[0]["lr"] *= 0.5
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], atol=1e-4, rtol=1e-4)
    return graph


def test_a_sharded_step_with_checkpoints_clipping_and_adamw(tmp_path):
    torch.manual_seed(0)
    model, inputs = FAMILIES["Qwen3"]()
    model.train().gradient_checkpointing_enable()
    inputs["labels"] = inputs["input_ids"]
    keys = {"mesh": {"fsdp": 2, "tp": 2}, "plan": "auto"}
    graph = train_both(model, inputs, lambda m: torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4), 0.5, **keys)
    assert any(node.attrs.get("recompute") for node in graph.nodes if node.op == "attention")
    shapes = {port["name"]: port["local_shape"] for port in reported(graph, tmp_path)["inputs"]}
    for name, shape in (("up_proj", [12, 32]), ("down_proj", [16, 24])):
        assert (
            shapes[f"model.layers.1.mlp.{name}.weight"] == shapes[f"model.layers.1.mlp.{name}.weight.exp_avg"] == shape
        )


def test_every_option_of_the_optimisers():
    """`stopped` has no gradient, and so does not decay; `frozen` is in no group."""

    def function(m, x, i):
        return {"loss": m.frozen(m.d(m.c(m.b(m.a(x).tanh())))).sin().mean() * m.stopped(x).mean().detach().cos()}

    def groups(m, *options):
        parts = ([*m.a.parameters(), *m.stopped.parameters()], m.b.parameters(), m.c.parameters(), m.d.parameters())
        return [{"params": part, **keys} for part, keys in zip(parts, options)]

    decay, moving = {"weight_decay": 0.3}, {"momentum": 0.8}
    sgd = (decay, moving | decay, moving | {"nesterov": True}, {"maximize": True, "lr": 0.2})
    adam = (decay, {"amsgrad": True, "betas": (0, 0.1)}, decay | {"decoupled_weight_decay": True}, {"maximize": True})
    for kind, options in ((torch.optim.SGD, sgd), (torch.optim.Adam, adam)):
        inputs = dict(zip("xi", arguments()))
        module = Function(function, **{name: nn.Linear(8, 8) for name in ("a", "b", "c", "d", "frozen", "stopped")})
        train_both(module, inputs, lambda m, kind=kind, options=options: kind(groups(m, *options), lr=0.1), None)


def test_a_step_that_would_differ_is_refused():
    module = Function(lambda m, x, i: m.layer(x).sum(), layer=nn.Linear(8, 8))
    refused = {
        "not of .*RMSprop": torch.optim.RMSprop(module.parameters()),
        "no parameter of the module": torch.optim.SGD([torch.ones(1, requires_grad=True)]),
        "dampening": torch.optim.SGD(module.parameters(), momentum=0.9, dampening=0.5),
    }
    for message, optimizer in refused.items():
        with pytest.raises(tcc_torch.ExportError, match=message):
            tcc_torch.export(module, arguments(), optimizer=optimizer)
    with pytest.raises(tcc_torch.ExportError, match="max_grad_norm needs"):
        tcc_torch.export(module, arguments(), max_grad_norm=1)


def test_the_caller_chooses_the_outputs():
    module = Function(
        lambda m, x, i: {"logits": m.head(x), "loss": m.layer(x).sum()}, layer=nn.Linear(8, 8), head=nn.Linear(8, 8)
    )
    graph = tcc_torch.export(module, arguments(), gradients=True, outputs=["loss"])
    assert list(graph.outputs) == ["loss", "layer.weight.grad", "layer.bias.grad"]
    assert list(tcc_torch.export(module, arguments(), outputs=["log*"]).tensors) == ["head.weight", "head.bias"]
    with pytest.raises(tcc_torch.ExportError, match="nothing matches 'los'"):
        tcc_torch.export(module, arguments(), outputs=["los"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_shrink_the_workspace(reentrant, tmp_path):
    def workspace(call):
        def function(m, x, i):
            x = m.first(x)
            for block in m.blocks:
                x = call(block, x)
            return x.sum()

        blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(8))
        module = Function(function, first=nn.Linear(64, 64), blocks=blocks)
        graph = tcc_torch.export(module, (torch.randn(4096, 64), torch.ones(1)), gradients=True)
        return reported(graph, tmp_path)["totals"]["workspace_bytes"]

    assert workspace(lambda *args: checkpoint(*args, use_reentrant=reentrant)) < workspace(lambda f, x: f(x)) / 3


def matches_with_gradients(module, tolerance, reference=None):
    x, i = arguments()
    graph = tcc_torch.export(module, (x, i), gradients=True)
    loss = (reference or module)(x, i)
    gradients = dict(zip(graph.tensors, torch.autograd.grad(loss, list(graph.tensors.values()))))
    expected = {"output": loss} | {f"{name}.grad": gradient for name, gradient in gradients.items()}
    torch.testing.assert_close(run(graph, x=x, i=i), expected, atol=tolerance, rtol=tolerance)
    return graph


def test_autocast_around_a_checkpoint():
    def function(m, x, i):
        with torch.autocast("cpu", torch.bfloat16):
            return m.b(checkpoint(lambda y: m.a(y).sin(), x, use_reentrant=False)).float().square().mean()

    graph = matches_with_gradients(Function(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), 5e-3)
    assert [(x.dtype, "recompute" in x.attrs) for x in graph.nodes if x.op == "linear"] == [
        (torch.bfloat16, True),
        (torch.bfloat16, False),
    ]


def test_scaled_products():
    def function(m, x, i):
        x, w = x.flatten(0, 1).repeat(1, 2), m.layer.weight.detach().to(torch.float8_e4m3fn).t()
        rows, columns = x.abs().amax(1, keepdim=True), torch.linspace(1, 2, 16)[None]
        x, one, bias = (x / rows).to(torch.float8_e4m3fn), rows[0, 0], m.layer.bias.detach()
        by_tensor = torch._scaled_mm(x, w, one, torch.tensor(0.5), bias, out_dtype=torch.float32)
        return by_tensor, torch._scaled_mm(x, w, rows, columns, out_dtype=torch.float32)

    module, (x, i) = Function(function, layer=nn.Linear(16, 16)), arguments()
    graph = tcc_torch.export(module, (x, i))
    assert sum(node.op == "scaled_matmul" for node in graph.nodes) == 2
    torch.testing.assert_close(tuple(run(graph, x=x, i=i).values()), module(x, i), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not os.environ.get("TCC_SOAK"), reason="slow")
def test_flex_attention():
    """The first two stay whole. The last has blocks but no mask_mod, which PyTorch's eager form would ignore."""
    window = create_block_mask(lambda b, h, q, k: (q > k) & (q - k < 4), None, None, 6, 6, "cpu")
    first_two = BlockMask.from_kv_blocks(
        torch.ones(1, 1, 3, dtype=torch.int32), torch.zeros(1, 1, 3, 3, dtype=torch.int32), BLOCK_SIZE=2
    )

    def function(m, x, i):
        q, k, slopes = x.view(2, 6, 4, 2).transpose(1, 2), x.view(2, 6, 4, 2).transpose(1, 2)[:, :2].cos(), x[0, 0]
        changes = [
            lambda s, b, h, q, k: 5 * torch.tanh(s / 5),
            lambda s, b, h, q, k: s + slopes[h] * (k - q),
            lambda s, b, h, q, k: torch.where(i[b][q] >= i[b, k], s.square(), -s),
        ]
        results = [flex_attention(q, k, k.sin(), change, window, enable_gqa=True) for change in changes]
        return *results, flex_attention(q, q, q, block_mask=first_two)

    module, (x, i) = Function(function), arguments()
    graph, q = tcc_torch.export(module, (x, i)), x.view(2, 6, 4, 2).transpose(1, 2)
    assert sum(node["op"] == "attention" for node in graph.to_dict()["nodes"]) == 3
    expected = (*module(x, i)[:3], nn.functional.scaled_dot_product_attention(q, q[:, :, :2], q[:, :, :2]))
    torch.testing.assert_close(tuple(run(graph, x=x, i=i).values()), expected)


def test_the_gradients_of_flex_attention():
    def function(attend, m, x, i):
        q = m.layer(x).view(2, 6, 2, 4).transpose(1, 2)
        with torch.no_grad():
            stopped = attend(q, m.slopes.weight)
        return (attend(q, m.slopes.weight) * stopped).sum()

    def flex(q, slopes):
        return flex_attention(q, q, q, lambda s, b, h, i, j: s + slopes[h, i] * j)

    def plain(q, slopes):
        return (q @ q.mT / 2 + slopes[:, :, None] * torch.arange(6)).softmax(-1) @ q

    parts = {"layer": nn.Linear(8, 8), "slopes": nn.Linear(6, 2, bias=False)}
    module, reference = (Function(functools.partial(function, attend), **parts) for attend in (flex, plain))
    matches_with_gradients(module, 1e-4, reference)
