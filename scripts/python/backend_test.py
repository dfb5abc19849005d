"""torch.compile's backend, against eager PyTorch. Needs no download."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

import tcc_torch
from families_test import FAMILIES, MORE_FAMILIES, configured, tensors_of
from tcc_torch import cache

SOAK = bool(os.environ.get("TCC_SOAK"))


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """The graphs that were built, and not found in the cache."""
    built, build = [], cache.build
    monkeypatch.setenv("TCC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "build", lambda graph, **keys: built.append(graph) or build(graph, **keys))
    torch.compiler.reset()
    torch.manual_seed(0)
    return built


def compiled(function, **keys):
    return torch.compile(function, backend=tcc_torch.backend, fullgraph=True, **keys)


def with_gradients(function, inputs, *args, **kwargs):
    results = [x for x in tensors_of(function(*args, **kwargs)) if x.requires_grad]
    weights = [torch.arange(x.numel()).view(x.shape).cos().to(x.dtype) for x in results]
    return results, torch.autograd.grad(results, inputs, weights, allow_unused=True)


def test_four_steps_of_adamw_with_a_change_of_length(builds):
    model = AutoModelForCausalLM.from_config(configured("qwen3")).train()
    batches, losses = [torch.randint(3, 99, (2, length)) for length in (8, 8, 12, 12)], []
    for own, run in ((copy.deepcopy(model), None), (model, compiled(model))):
        optimizer = torch.optim.AdamW(own.parameters(), lr=0.01)
        for ids in batches:
            losses.append((run or own)(input_ids=ids, labels=ids, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(losses[4:], losses[:4], atol=1e-4, rtol=0)
    assert len(builds) == 4
    assert all(any(node.op == "attention" for node in graph.nodes) for graph in builds)
    assert max(x.shape.count(99) for x, _ in builds[0].outputs.values() if len(x.shape) == 2 and 32 in x.shape) == 0


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return -3 * dy


def test_a_custom_backward_state_views_and_a_checkpoint():
    module = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.AvgPool2d(2), nn.Upsample(scale_factor=2))

    def function(module, x, count):
        count += 1
        y = Reversed.apply(module[1:](checkpoint(module[0], x.mT, use_reentrant=False)) * 3)
        q = y.sin()
        causal = F.scaled_dot_product_attention(q, q, q * 2, is_causal=True)
        return y.permute(0, 2, 3, 1) * 2, y, y[1:, 1], causal, F.scaled_dot_product_attention(q, q, q, q[0, :, :1])

    x, found = torch.randn(2, 2, 8, 8, requires_grad=True), []
    for own, run in ((copy.deepcopy(module), function), (module, compiled(function))):
        count = torch.zeros(2)
        results, gradients = with_gradients(run, [x, own[0].weight, own[1].bias], own, x, count)
        found.append((results, gradients, count, [y.stride() for y in results[:3]]))
        assert results[2].untyped_storage() is results[1].untyped_storage()
    torch.testing.assert_close(found[1], found[0], atol=1e-3, rtol=1e-4)


def test_backward_ops_that_pytorch_does_not_decompose():
    def function(x, table, grid):
        y = F.interpolate(F.pad(x, (1, 2, 0, 1), "replicate"), scale_factor=1.5, mode="nearest-exact")
        pooled = F.adaptive_max_pool2d(F.grid_sample(y, grid, align_corners=False), 2)
        return F.hardshrink(pooled), F.embedding_bag(torch.tensor([[0, 2], [2, 1]]), table, mode="max")

    xs = [torch.randn(shape, requires_grad=True) for shape in ((1, 2, 3, 3), (4, 2), (1, 3, 3, 2))]
    got, expected = (with_gradients(run, xs, *xs) for run in (compiled(function, mode="reduce-overhead"), function))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_ops_on_lists_and_the_fast_path_of_an_encoder(builds):
    layers = [nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=first).eval() for first in (False, True)]
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])

    def function(x):
        ys = [layer(x, src_key_padding_mask=padding) for layer in layers]
        ys += layers[0].self_attn(x, x, x, attn_mask=padding[1].expand(3, 3))
        torch._foreach_addcdiv_(ys, ys, torch._foreach_maximum(ys, 0.5), [1, 2, 3, 4])
        ys = torch._foreach_addcmul(ys, ys, ys, x[0, 0, :4])
        return ys, torch._foreach_norm(torch._foreach_lerp(ys, torch._foreach_neg(ys), 0.25))

    with torch.no_grad():
        torch.testing.assert_close(compiled(function)(x), function(x), atol=1e-4, rtol=1e-4)
    assert sum(node.op == "attention" for node in builds[0].nodes) == 3


def test_dropout_follows_the_seed_and_its_gradient_has_its_mask():
    run = compiled(lambda x: checkpoint(lambda y: F.dropout(y, 0.5) * y, x, use_reentrant=False))
    x = torch.ones(256, requires_grad=True)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x), first) and not torch.equal(first, second) and 90 < first.count_nonzero() < 166
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 2 * first)


def test_builds_are_kept_and_a_damaged_one_is_made_again(builds, tmp_path):
    def run(size, factor=2.5):
        x = torch.randn(size)
        torch.testing.assert_close(compiled(lambda x, factor: x.exp() * factor)(x, factor), x.exp() * factor)

    run(3)
    torch.compiler.reset()
    run(3)
    assert len(builds) == 1
    (entry,) = tmp_path.glob("builds-*/*")
    entry.write_bytes(entry.read_bytes()[:4000])
    torch.compiler.reset()
    run(3)
    assert len(builds) == 2
    run(5, 3.5)
    run(5, 4.5)


@pytest.mark.skipif(not SOAK, reason="slow")
def test_more_shapes_than_stay_loaded_and_a_result_that_is_written():
    run = compiled(lambda x: (x * 3).t(), dynamic=True)
    for size in (*range(2, 12), 2):
        x = torch.randn(size, 13, requires_grad=size == 2)
        y = run(x).mul_(2)
        torch.testing.assert_close(y, 6 * x.t())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 6))


def test_what_tcc_cannot_do_is_an_error_with_the_line():
    with pytest.raises(tcc_torch.ExportError, match=r"backend_test.py:\d+: .*linalg"):
        compiled(lambda x: torch.linalg.qr(x).R)(torch.randn(3, 3))
    with pytest.raises(RuntimeError, match="an index is outside"):
        compiled(F.embedding)(torch.tensor([3]), torch.randn(3, 2))


@pytest.mark.skipif(not SOAK, reason="slow")
@pytest.mark.parametrize(
    "family", FAMILIES | {name: MORE_FAMILIES[name] for name in ("ResNet", "ConvNeXt", "Swin", "DINOv2", "BLOOM")}
)
def test_a_familys_gradients(family):
    model, inputs = (FAMILIES | MORE_FAMILIES)[family]()
    parameters = [x for x in model.eval().parameters() if x.requires_grad]
    got, expected = (with_gradients(run, parameters, **inputs) for run in (compiled(model), model))
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.skipif(not SOAK, reason="slow")
def test_autocast():
    model, inputs = FAMILIES["Qwen3"]()
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (run(**inputs, labels=inputs["input_ids"]).loss for run in (compiled(model), model))
    gradients = [torch.autograd.grad(loss, model.lm_head.weight) for loss in (got, expected)]
    torch.testing.assert_close((got, gradients[0]), (expected, gradients[1]), atol=2e-2, rtol=2e-2)
