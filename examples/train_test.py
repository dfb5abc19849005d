"""The training examples, against PyTorch."""

import json
import os
import pathlib
import subprocess

import pytest
import torch
import train_fp8
import train_llama

FULL_SIZE = {"B": 8, "S": 4096, "V": 128256, "D": 4096, "F": 14336, "H": 32, "G": 8, "E": 128}


def tcc(*words: str, graph: str) -> str:
    return subprocess.run([os.environ["TCC"], *words], input=graph, capture_output=True, text=True, check=True).stdout


def test_llama_losses_follow_pytorch() -> None:
    ours, theirs = list(train_llama.train_with_tcc(20)), list(train_llama.train_with_pytorch(20))
    assert ours == pytest.approx(theirs, abs=1e-3, rel=0)
    assert ours[-1] < ours[0] - 1


def test_llama_step_passes_check() -> None:
    assert "could explain" not in tcc("check", "-", "--device", "host", graph=train_llama.graph_text())


@pytest.mark.parametrize("sizes", [{}, FULL_SIZE])
def test_adamw_is_fused_and_in_place(sizes: dict[str, int]) -> None:
    """One launch computes a weight and both its moments, and no other step touches any of them."""
    graph = train_llama.training_step()
    plan = tcc("-", "--emit=ir", *(f"-D{name}={size}" for name, size in sizes.items()), graph=json.dumps(graph))
    launches = [
        set(line.split(None, 1)[1].split(", ")) for line in plan.splitlines() if line.startswith("       computes")
    ]
    values = {output["alias"]: output["value"] for output in graph["outputs"][1:]}
    weights = [name for name in values if name.endswith(".weight")]
    assert len(weights) == 21
    for weight in weights:
        state = {values[weight + suffix] for suffix in ("", ".exp_avg", ".exp_avg_sq")}
        assert [launch & state for launch in launches if launch & state] == [state]
    assert "still needed" not in plan


def test_fp8_losses_follow_pytorch() -> None:
    ours, theirs = list(train_fp8.train_with_tcc(20)), list(train_fp8.train_with_pytorch(20))
    assert [loss for loss, _ in ours] == pytest.approx([loss for loss, _ in theirs], abs=1e-3, rel=0)
    assert ours[-1][0] < ours[0][0] / 50
    # wgmma keeps 14 bits of an fp8 product, which moves a few elements of dy to the next fp8 value.
    assert (ours[0][1] - theirs[0][1]).norm() < 0.01 * theirs[0][1].norm()
    _, dx = next(train_fp8.train_with_tcc(1, ["--no-hopper"]))
    torch.testing.assert_close(dx, theirs[0][1], atol=1e-7, rtol=1e-3)


def test_fp8_weight_is_updated_in_place(tmp_path: pathlib.Path) -> None:
    """The histories shift, so they go through the workspace. That must not send the weight there too."""
    report = json.loads(tcc("-", "-o", str(tmp_path / "fp8.cu"), "--report", "-", graph=train_fp8.GRAPH.read_text()))
    assert sum("w_next" in step["nodes"] for step in report["steps"]) == 1
