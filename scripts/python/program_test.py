"""Building and calling: what a program sees of the caller's tensors, and what it refuses."""

import json
import os
import pathlib
import subprocess

import pytest
import torch
import torch.nn.functional as F

import tcc_torch

ROOT = pathlib.Path(__file__).parents[2]
TP = [{"name": "tp", "size": 2}]


def port(name, shape, dtype="f32", **keys):
    return {"name": name, "dtype": dtype, "shape": shape, **keys}


def node(name, op, *args, **keys):
    return {"name": name, "op": op, "args": args, **keys}


def counter(**keys):
    outputs = ["y", {"name": "c.next", "value": "y", "alias": "c"}]
    return {"inputs": [port("c", [4, 8], **keys)], "nodes": [node("y", "add", "c", 1)], "outputs": outputs}


def echo(*inputs):
    return {"inputs": inputs, "outputs": [{"name": f"{x['name']}.out", "value": x["name"]} for x in inputs]}


COUNTERS = {
    "alone": counter(),
    "replicated": {**counter(), "mesh": TP},
    "by_rows": {**counter(sharding=["tp", None]), "mesh": TP},
    "by_columns": {**counter(sharding=[None, "tp"]), "mesh": TP},
    "uneven": {**counter(sharding=["tp", None]), "mesh": [{"name": "tp", "size": 3}]},
    "head_tail": {**counter(sharding=["tp", None]), "mesh": [{**TP[0], "balance": "head_tail"}]},
}
GRAPHS = {
    **COUNTERS,
    "addends": {
        **counter(partial=["tp"]),
        "mesh": TP,
        "outputs": ["y", {"name": "c.next", "value": "y", "alias": "c", "partial": ["tp"]}],
    },
    "reader": {**echo(port("c", [4, 8])), "mesh": TP},
    "weights": {
        **echo(*(port(name, [4, 8], sharding=s) for name, s in {"a": ["tp", None], "b": [None, "tp"]}.items())),
        "mesh": TP,
    },
    "dtypes": echo(*(port(dtype, [1], dtype) for dtype in ("f32", "f16", "f8e4m3", "i32", "bool"))),
    "windows": echo(port("x", [3, 2], strides=[1, 1])),
    "accumulate": {
        "inputs": [port("total", [2, 4]), port("x", [2, 4])],
        "nodes": [node("sum", "add", "total", "x"), node("y", "neg", "x")],
        "outputs": ["y", {"name": "sum", "alias": "total"}],
    },
    "ordered": {
        "mesh": [{**TP[0], "balance": {"input": "order"}}],
        "inputs": [port("order", [4], "i32"), port("x", [4], sharding=["tp"])],
        "nodes": [node("i", "iota", shape=[4], dim=0, dtype="f32"), node("y", "mul", "x", "i")],
        "outputs": [{"name": "y", "sharding": ["tp"]}],
    },
}


def saved(directory, name, graph):
    (directory / f"{name}.json").write_text(json.dumps(graph))
    return directory / f"{name}.json"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("graphs")
    return tcc_torch.build(*(saved(directory, name, graph) for name, graph in GRAPHS.items()))


def test_a_library_that_is_built_again_at_one_path_is_the_new_one(tmp_path):
    path, x = tmp_path / "lib.so", torch.tensor([-3.0])
    graphs = [
        {"name": "model", "inputs": [port("x", [1])], "nodes": [node("y", op, "x")], "outputs": ["y"]}
        for op in ("abs", "sign")
    ]
    first, second = (tcc_torch.build(saved(tmp_path, "g", graph), path=path) for graph in graphs)
    with pytest.raises(RuntimeError, match="failed"):
        tcc_torch.build(tmp_path / "g.json", tmp_path / "g.json", path=path)
    with pytest.raises(ValueError, match="is an input"):
        tcc_torch.build(tmp_path / "g.json", path=tmp_path / "g.json")
    for built, expected in ((first, 3), (second, -1), (tcc_torch.Library(path), -1)):
        with built.load() as program:
            assert program(x=x)["y"].item() == expected
    assert sorted(os.listdir(tmp_path)) == ["g.json", "lib.so"]
    assert json.loads((tmp_path / "g.json").read_text())["name"] == "model"


def test_a_library_that_build_did_not_make_is_refused(tmp_path):
    subprocess.run(
        ["cc", "-shared", "-x", "c", "-", "-o", tmp_path / "lib.so"], input=b"int model_signature;", check=True
    )
    with pytest.raises(RuntimeError, match="build it again"):
        tcc_torch.Library(tmp_path / "lib.so")


@pytest.mark.skipif(not os.environ.get("TCC_NVCC"), reason="needs nvcc")
def test_a_library_for_gpus_has_tccs_architecture_and_all_that_python_calls(tmp_path, monkeypatch):
    nvcc = pathlib.Path(os.environ["TCC_NVCC"])
    monkeypatch.setenv("NVCC", str(nvcc))
    tcc_torch.build(saved(tmp_path, "g", counter()), device="cuda", path=tmp_path / "lib.so")
    flags = subprocess.check_output([os.environ["TCC"], "--nvcc-flags"], text=True)
    assert f"-arch {flags.split('code=')[-1].strip()} ".encode() in (tmp_path / "lib.so").read_bytes()


def test_a_name_that_the_graph_lacks_is_refused(library):
    c = torch.zeros(4, 8)
    with library.load("alone") as program:
        for call in (
            lambda: program(c=c, mask=c),
            lambda: program({"mask": [c]}, c=c),
            lambda: program.run({"c": [c], "mask": [c]}),
            lambda: program.run({"c": [c]}, {"mask": [c.clone()]}),
            lambda: program.cut({"c": c, "mask": torch.ones(4)}),
        ):
            with pytest.raises(ValueError, match="alone has no (in|out)put 'mask'"):
                call()
        assert not c.any() and not program.has_checks
        assert list(program.cut({"c": c, "tied": c.detach()})) == ["c"]


LAYOUTS = {
    "dense": lambda: torch.zeros(4, 8),
    "transposed": lambda: torch.zeros(8, 4).T,
    "misaligned": lambda: torch.zeros(33)[1:].view(4, 8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*COUNTERS, "addends"])
def test_state_is_written_to_the_callers_tensor(library, name, layout):
    start = torch.arange(32.0).view(4, 8)
    c = LAYOUTS[layout]().copy_(start)
    with library.load(name) as program:
        blocks = program.cut({"c": c})
        for step, call in enumerate([lambda: program(c=c), lambda: program(blocks)] * 2, 1):
            assert torch.equal(call()["y"], start + step) and torch.equal(c, start + step)
        c.zero_()
        assert program(blocks)["y"].eq(1).all()
        own = program.cut({"c": c}, copy=True)
        c.zero_()
        assert [program(own)["y"].unique().item() for _ in range(2)] == [2, 3] and not c.any()


def test_graphs_share_state_only_if_they_shard_it_alike(library):
    c = torch.zeros(4, 8)
    with library.load("reader") as reader, library.load("replicated") as writer:
        blocks = reader.cut({"c": c})
        for step in (1, 2):
            writer(blocks)
            assert reader(blocks)["c.out"].eq(step).all()
    with (
        library.load("by_rows") as rows,
        library.load("head_tail") as balanced,
        pytest.raises(ValueError, match="'c' was cut for another shape or sharding"),
    ):
        balanced(rows.cut({"c": c}))


def step_with(kind, **keys):
    def update(w):
        w.grad = torch.ones_like(w)
        kind([w], lr=0.5, **keys).step()

    return update


UPDATES = {
    "sgd": step_with(torch.optim.SGD),
    "fused_adam": step_with(torch.optim.AdamW, fused=True),
    "data": lambda w: w.data.mul_(2),
    "numpy": lambda w: w.detach().numpy().fill(7),
    "new_data": lambda w: setattr(w, "data", w.data + 1),
}


@pytest.mark.parametrize("update", UPDATES)
def test_a_program_sees_every_update_of_the_tensors_that_were_cut(library, update):
    weights = {name: torch.nn.Parameter(torch.randn(4, 8)) for name in "ab"}
    with library.load("weights") as program:
        blocks = program.cut(weights)
        assert blocks["a"][0].data_ptr() == weights["a"].data_ptr()
        for mode in (False, True):
            for w in weights.values():
                UPDATES[update](w)
            with torch.inference_mode(mode):
                got = program(blocks)
            assert all(torch.equal(got[f"{name}.out"], w) for name, w in weights.items())


def test_a_write_to_a_block_is_kept(library):
    weights = {name: torch.zeros(4, 8) for name in "ab"}
    with library.load("weights") as program:
        blocks = program.cut(weights)
        for name in "ab":
            blocks[name][1].add_(1)
        got = program(blocks)
        assert got["a.out"][2:].all() and got["b.out"][:, 4:].all() and torch.equal(got["b.out"], weights["b"])
        blocks["b"][0] = torch.full((4, 4), 5.0)
        assert program(blocks)["b.out"][:, :4].eq(5).all() and not weights["b"][:, :4].any()


def test_what_is_written_shares_no_memory(library):
    both = torch.ones(2, 2, 4)
    with library.load("accumulate") as program:
        for call in (
            lambda: program(total=both[0], x=both[0]),
            lambda: program(total=both[:, 0], x=both[0]),
            lambda: program.run({"total": [both[0]], "x": [both[1]]}, {"y": [both[1]]}),
        ):
            with pytest.raises(ValueError, match="is written, but shares memory with 'x'"):
                call()
        with pytest.raises(ValueError, match="'sum' is written in place, to 'total'"):
            program.run({"total": [both[0]], "x": [both[1]]}, {"sum": [torch.zeros(2, 4)]})
        with pytest.raises(ValueError, match="'total' is written in place but is torch.float64"):
            program(total=both[0].double(), x=both[1])
        program(total=both[:, 0], x=both[:, 1])
        assert both[:, 0].eq(2).all() and both[:, 1].eq(1).all()
    with library.load("replicated") as program, pytest.raises(ValueError, match="shares memory with 'c'"):
        program.run({"c": [torch.zeros(4, 8)] * 2})


def test_autograd_learns_of_a_write(library):
    w, c = torch.ones((), requires_grad=True), torch.zeros(4, 8)
    loss = (w * c).sum()
    with library.load("alone") as program:
        program(c=c)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("i32", torch.tensor([-(2**31)]), -(2**31)),
        ("i32", torch.tensor([3.0]), 3),
        ("f16", torch.tensor([0.1], dtype=torch.float64), torch.tensor(0.1).half().item()),
        ("f16", torch.tensor([-torch.inf]), -torch.inf),
        ("bool", torch.tensor([1]), True),
        ("i32", torch.tensor([2**32 + 1]), None),
        ("i32", torch.tensor([2**31], dtype=torch.uint32), None),
        ("i32", torch.tensor([0.9]), None),
        ("i32", torch.tensor([torch.nan]), None),
        ("bool", torch.tensor([-torch.inf]), None),
        ("bool", torch.tensor([2]), None),
        ("f32", torch.tensor([2**24 + 1]), None),
        ("f32", torch.tensor([1j]), None),
        ("f32", torch.ones(1).to(torch.float8_e4m3fn), None),
        ("f16", torch.tensor([70000.0]), None),
        ("f16", torch.tensor([65536.0]).bfloat16(), None),
        ("f8e4m3", torch.tensor([500.0]), None),
    ],
)
def test_an_input_is_converted_only_if_it_keeps_its_value(library, name, given, expected):
    with library.load("dtypes") as program:
        inputs = {x.name: torch.zeros(1, dtype=x.dtype) for x in program.inputs} | {name: given}
        if expected is None:
            with pytest.raises(ValueError, match=f"'{name}' (is|holds) "):
                program(**inputs)
        else:
            assert program(**inputs)[f"{name}.out"].item() == expected


def test_elements_that_the_strides_put_in_one_place_must_be_equal(library):
    x = torch.tensor([[0.0, 1], [1, 2], [2, 3]])
    with library.load("windows") as program:
        assert torch.equal(program(x=x)["x.out"], x)
        with pytest.raises(ValueError, match="several elements in one place"):
            program(x=x.flip(0))


def test_blocks_follow_the_order_of_each_call(library):
    x, first, second = torch.tensor([5.0, 6, 7, 8]), torch.tensor([3, 1, 0, 2]), torch.tensor([2, 0, 3, 1])
    with library.load("ordered") as program:
        blocks, own = (program.cut({"x": x, "order": first}, copy=copy) for copy in (False, True))
        assert blocks["x"][0].tolist() == [8, 6]
        for got in (program(blocks), program(blocks, order=second), program(own)):
            assert got["y"].tolist() == [0, 6, 14, 24]
        with pytest.raises(ValueError, match="'x' was cut with another 'order'"):
            program(own, order=second)
        with pytest.raises(ValueError, match="not a permutation"):
            program(x=x, order=torch.tensor([0, 1, 1, 2]))


def test_a_call_uses_the_tensors_own_memory():
    with tcc_torch.build(ROOT / "testdata/cases/copy_then_update.yaml").load("copy_then_update") as program:
        previous, current = torch.zeros(33, 70), torch.ones(33, 70)
        program(previous=previous, current=current)
        assert previous.eq(1).all() and current.eq(2).all()
        with pytest.raises(ValueError, match="a block of 'current' must be"):
            program.run({"previous": [previous], "current": [current.double()]})


def test_balanced_blocks_are_cut_and_joined():
    library = tcc_torch.build(ROOT / "testdata/workloads/context_parallel.yaml", options=["--small", "-DS=64"])
    q, k = torch.randn(1, 4, 64, 16).bfloat16(), torch.randn(1, 2, 64, 16).bfloat16()
    with library.load("context_parallel") as program:
        out = program(q=q, k=k, v=k, document=torch.zeros(1, 64, dtype=torch.int32))["out"]
    expected = F.scaled_dot_product_attention(q.float(), k.float(), k.float(), is_causal=True, enable_gqa=True)
    torch.testing.assert_close(out.float(), expected, atol=0.03, rtol=0.03)
