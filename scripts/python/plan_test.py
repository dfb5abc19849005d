"""How an export is sharded: with no plan, by the names of its axes, and by DTensors. Needs no download."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import tcc_torch


def reported(graph, directory):
    graph.save(directory / "graph.json")
    return json.loads(subprocess.check_output([os.environ["TCC"], directory / "graph.json", "--report", "-"]))


def share_of_a_rank(graph, report):
    """Of the module's own tensors."""
    ports = [port for port in report["inputs"] if port["name"] in graph.tensors]
    return sum(math.prod(port["local_shape"]) for port in ports) / sum(math.prod(port["shape"]) for port in ports)


@pytest.mark.parametrize("tokens", [1, 2048] if os.environ.get("TCC_SOAK") else [2048])
def test_qwen3_8b_needs_no_plan(tokens, tmp_path):
    layers = 36 if os.environ.get("TCC_SOAK") else 4
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(**sizes, vocab_size=151936, head_dim=128, num_hidden_layers=layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        inputs = {"input_ids": torch.zeros(1, tokens, dtype=torch.int64), "use_cache": False}
    graphs = [tcc_torch.export(model, (), inputs, mesh={"tp": 2}, plan=plan) for plan in (None, "auto")]
    own, chosen = (reported(graph, tmp_path) for graph in graphs)
    share, ratio = share_of_a_rank(graphs[1], chosen), chosen["totals"]["estimated_us"] / own["totals"]["estimated_us"]
    print(f"a rank holds {share:.3f} of the weights, and the estimate is {ratio:.3f} of the tp_plan's")
    assert share < 0.51 and ratio < 1.05


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 21), nn.Tanh(), nn.Linear(21, 8))


def local_shapes(graph, directory):
    report = reported(graph, directory)
    return {port["name"]: port["local_shape"] for port in report["inputs"] + report["outputs"]}


def test_the_planner_takes_the_styles_that_it_does_not_know(tmp_path):
    with pytest.warns(UserWarning, match="does not know the style 'diagonal'"):
        graph = tcc_torch.export(mlp(), (torch.randn(4, 8),), mesh={"tp": 3}, plan={"0": "diagonal", "2": "rowwise"})
    shapes = local_shapes(graph, tmp_path)
    assert (shapes["0.weight"], shapes["0.bias"], shapes["2.weight"]) == ([7, 8], [7], [8, 7])
    with pytest.raises(tcc_torch.ExportError, match="a mapping or 'auto'"):
        tcc_torch.export(mlp(), (torch.randn(4, 8),), mesh={"tp": 3}, plan="colwise")


def test_dp_cuts_the_batch_and_fsdp_the_parameters_too(tmp_path):
    def shapes(**keys):
        found = local_shapes(tcc_torch.export(mlp(), (torch.randn(12, 8),), **keys), tmp_path)
        return [found[name] for name in ("input", "0.weight", "2.weight", "output")]

    assert shapes(mesh={"dp": 2}) == [[6, 8], [21, 8], [8, 21], [6, 8]]
    assert shapes(mesh={"dp": 2, "fsdp": 2, "tp": 3}) == [[3, 8], [4, 8], [4, 7], [3, 8]]
    by_hand = {"input": [None, "dp"]}
    assert shapes(mesh={"dp": 2}, shardings=by_hand) == [[12, 4], [21, 8], [8, 21], [12, 8]]
    assert shapes(mesh={"dp": 3}, plan={"0": "colwise"}) == [[12, 8], [7, 8], [8, 21], [12, 8]]


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, x):
        return {"loss": (self.mlp(x) - x).square().mean()}


def train_dtensors():
    """In each of two processes. The 21 hidden units make uneven blocks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.distributed.init_process_group("gloo")
    for axis in ("tp", "fsdp"):
        model, whole, x = Regression(), Regression(), torch.randn(4, 8)
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
        if axis == "tp":
            parallelize_module(model.mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        else:
            fully_shard(model, mesh=mesh)
        optimizers = [torch.optim.SGD(own.parameters(), 0.5, momentum=0.9) for own in (model, whole)]
        graph = tcc_torch.export(model, (x,), optimizer=optimizers[0])
        shardings = {port["name"]: port.get("sharding") for port in graph.to_dict()["inputs"]}
        assert graph.mesh == {axis: 2} and shardings["x"] == (["fsdp", None] if axis == "fsdp" else None)
        assert shardings["mlp.2.weight"] == ([None, "tp"] if axis == "tp" else ["fsdp", None])
        with tcc_torch.build(graph).load() as program:
            state = program.cut(graph.tensors)
            for _ in range(2):
                loss = whole(x)["loss"]
                torch.testing.assert_close(program(state, x=x, lr=torch.tensor([0.5]))["loss"], loss)
                loss.backward()
                optimizers[1].step()
                optimizers[1].zero_grad()
            turned = model.mlp[0].weight.redistribute(placements=[torch.distributed.tensor.Shard(1)])
            with pytest.raises(ValueError, match="'mlp.0.weight' is a DTensor with another sharding"):
                program.cut({"mlp.0.weight": turned})
        torch.testing.assert_close([x.full_tensor() for x in model.parameters()], list(whole.parameters()))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(not os.environ.get("TCC_SOAK"), reason="starts processes")
def test_dtensors_keep_their_placements_and_are_trained_in_place():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launcher, __file__], check=True, timeout=600)


if __name__ == "__main__":
    train_dtensors()
