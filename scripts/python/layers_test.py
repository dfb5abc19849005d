"""What PyTorch's operator samples do not reach: layers under sharding, their state, and the plans that they get."""

import copy
import json
import os
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tcc_torch


def run(graph, **tensors):
    with tcc_torch.build(graph, options=["-Werror", "--verify"]).load() as program:
        return program(**graph.tensors, **tensors)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 6, 3, padding=2, dilation=2, padding_mode="reflect"),
            nn.BatchNorm2d(6),
            nn.MaxPool2d(3, 2, 1),
            nn.ConvTranspose2d(6, 4, 3, 2, groups=2),
            nn.GroupNorm(2, 4),
            nn.Conv2d(4, 4, 3, groups=4),
            nn.AdaptiveAvgPool2d((5, 4)),
            nn.Flatten(2),
            nn.Conv1d(4, 3, 3, 2),
        )

    def forward(self, x):
        y = self.layers(x)
        return {"loss": y.cumsum(-1).sin().mean() + x.flatten(2).mul(y.mean()).topk(3).values.mean()}


@pytest.mark.parametrize("cuts", [["a", "b", None, None], [None, None, "b", "a"]])
def test_convolutions_and_norms_train_on_a_sharded_image(cuts):
    torch.manual_seed(0)
    model, x = Images(), torch.randn(3, 4, 11, 9)
    eager = copy.deepcopy(model)
    graph = tcc_torch.export(model, (x,), mesh={"a": 2, "b": 3}, plan={}, shardings={"x": cuts}, gradients=True)
    got, expected = run(graph, x=x), eager(x)
    expected["loss"].backward()
    expected |= {f"{name}.grad": weight.grad for name, weight in eager.named_parameters()}
    torch.testing.assert_close((got, model.state_dict()), (expected, eager.state_dict()), atol=1e-5, rtol=1e-4)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def test_complex_f64_and_empty_tensors_within_a_graph():
    def function(x, y):
        angles = torch.outer(torch.arange(6.0).double(), 1e4 ** torch.linspace(0, -1, 4, dtype=torch.float64))
        turns = torch.polar(torch.ones_like(angles), angles).to(torch.cfloat)
        z = torch.view_as_complex(torch.cat([y, x]).view(6, 4, 2))
        return {"turned": torch.view_as_real(z * turns), "none": x[:0] + y, "size": (z / z.sum().conj()).abs().max()}

    x, y = torch.randn(6, 8), torch.ones(0, 8)
    torch.testing.assert_close(run(tcc_torch.export(Function(function), (x, y)), x=x, y=y), function(x, y))


def test_composed_ops_stop_and_share_gradients_as_pytorch_does():
    def function(x, y):
        w, z = model.w, torch.view_as_complex(model.w)
        parts = [
            F.embedding(x, w, scale_grad_by_freq=True),
            F.max_unpool1d(w[None], y.expand(1, 4, 2), 2),
            torch.view_as_real(z * z.detach()),
            w.clone().mul_(w.detach()),
            w.median(),
        ]
        return sum(part.sin().sum() for part in parts)

    model, x, y = Function(function), torch.tensor([1, 3, 1, 1]), torch.tensor([2, 2])
    model.w = nn.Parameter(torch.randn(4, 2))
    got = run(tcc_torch.export(model, (x, y), gradients=True), x=x, y=y)["w.grad"]
    torch.testing.assert_close(got, *torch.autograd.grad(model(x, y), model.w))


def steps_of(function, tmp_path, *shapes):
    arguments = tuple(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    tcc_torch.export(Function(function), arguments).save(tmp_path / "graph.json")
    report = json.loads(subprocess.check_output([os.environ["TCC"], tmp_path / "graph.json", "--report", "-"]))
    return [step["kind"] for step in report["steps"]], report["totals"]["workspace_bytes"]


def test_what_convolutions_store(tmp_path):
    """The kernel that computes an image writes it as patches, so that they are no copy."""
    images = (32, 3, 224, 224)
    patches = steps_of(lambda x, w: F.conv2d(x * 2 - 1, w, stride=16).flatten(2).mT, tmp_path, images, (768, 3, 16, 16))
    assert patches == (["kernel", "matmul"], 2 * torch.Size(images).numel())
    assert steps_of(F.conv2d, tmp_path, (32, 64, 56, 56), (256, 64, 1, 1)) == (["matmul"], 0)
    depthwise = steps_of(lambda x, w: F.conv1d(x, w, padding=3, groups=512), tmp_path, (4, 512, 2048), (512, 1, 4))
    assert depthwise == (["kernel"], 0)
