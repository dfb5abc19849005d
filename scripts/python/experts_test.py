"""Mixtures of experts, unmodified, at tiny sizes with random weights, and PyTorch's grouped product."""

import copy
import functools
import os
import subprocess

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import tcc_torch
from families_test import configured

SOAK = bool(os.environ.get("TCC_SOAK"))
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
BATCH, TOKENS, PROMPT = 4, 7, 4
GROUPS = {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
NARROW = {"moe_intermediate_size": 24}
FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 6, "norm_topk_prob": True, **NARROW},
    "deepseek_v3": {**GROUPS, **LATENT, **NARROW, "num_key_value_heads": 4},
    "gpt_oss": {"num_local_experts": 6, "sliding_window": 4},
}
# Only with TCC_SOAK.
MORE_FAMILIES = {
    "olmoe": {"num_experts": 6},
    "qwen2_moe": {"num_experts": 6, "shared_expert_intermediate_size": 16, **NARROW},
    "glm4_moe": {**GROUPS, **NARROW},
    "granitemoe": {"num_local_experts": 6},
    "phimoe": {"num_local_experts": 6},
    "ernie4_5_moe": {"moe_num_experts": 6, "moe_k": 2, **NARROW},
    "minimax_m2": {"num_local_experts": 6},
}
MESHES = [{"tp": 2}, {"ep": 2}, {"ep": 3}, {"ep": 4}, {"ep": 2, "tp": 2}]


def cases(core, all_cases):
    return core + [case for case in all_cases if SOAK and case not in core]


def small(kind, **keys):
    """Biases begin as zeros, which would hide a wrong one."""
    torch.manual_seed(0)
    own = (FAMILIES | MORE_FAMILIES)[kind]
    layers = 2 if SOAK or "first_k_dense_replace" in own else 1
    config = configured(kind, **{"num_experts_per_tok": 2, "num_hidden_layers": layers, **own, **keys})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, x in model.state_dict().items():
        if name.endswith("bias"):
            x.normal_(std=0.2)
    return model, torch.randint(3, 99, (BATCH, TOKENS))


def results_of(graph, **inputs):
    with tcc_torch.build(graph).load() as program:
        return program(**graph.tensors, **inputs)


@pytest.mark.parametrize(
    ("kind", "mesh"),
    cases(
        [("qwen3_moe", {"ep": 3}), ("deepseek_v3", {"tp": 2}), ("gpt_oss", {"ep": 4})],
        [(kind, mesh) for kind in FAMILIES for mesh in MESHES] + [(k, m) for k in MORE_FAMILIES for m in MESHES[:2]],
    ),
    ids=str,
)
def test_logits_match_with_the_experts_sharded(kind, mesh):
    model, ids = small(kind)
    graph = tcc_torch.export(model, (ids,), {"use_cache": False}, mesh=mesh)
    torch.testing.assert_close(results_of(graph, input_ids=ids)["logits"], model(ids).logits, **CLOSE)
    owners = [
        x.attrs["sharding"][0] for x in graph.inputs if x.name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]
    assert owners and all(axes == (list(mesh) if len(mesh) > 1 else next(iter(mesh))) for axes in owners)


@pytest.mark.skipif(not SOAK, reason="slow")
@pytest.mark.parametrize(
    "keys",
    [
        {"mesh": {"ep": 2, "tp": 2}},
        {"mesh": {"tp": 4}},
        {"mesh": {"tp": 2}, "plan": "auto"},
        {"mesh": {"ep": 2}, "plan": {"*.q_proj": "colwise"}},
        {"mesh": {"dp": 2, "ep": 2}},
        {"mesh": {"x": 2}, "shardings": {"*.experts.*_proj": [None, "x", None]}},
    ],
    ids=str,
)
def test_few_experts_match_under_other_shardings(keys):
    model, ids = small("gpt_oss", num_local_experts=3)
    graph = tcc_torch.export(model, (ids,), {"use_cache": False}, **keys)
    torch.testing.assert_close(results_of(graph, input_ids=ids)["logits"], model(ids).logits, **CLOSE)


@pytest.mark.parametrize("implementation", cases(["eager"], ["batched_mm", "grouped_mm"]))
def test_every_implementation_gives_one_graph(implementation):
    model, ids = small("mixtral")
    usual = tcc_torch.export(model, (ids,), {"use_cache": False})
    model.set_experts_implementation(implementation)
    assert tcc_torch.export(model, (ids,), {"use_cache": False}).computes_like(usual)


def test_a_users_implementation_is_traced_as_it_is(monkeypatch):
    model, ids = small("mixtral")
    functions = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(functions._global_mapping, "own", lambda layer, x, chosen, shares: x * shares[:, :1])
    model.set_experts_implementation("own")
    assert not any(".experts." in name for name in tcc_torch.export(model, (ids,), {"use_cache": False}).tensors)


@pytest.mark.parametrize(
    ("kind", "mesh"),
    cases(
        [("mixtral", {"ep": 2})],
        [("mixtral", mesh) for mesh in [*MESHES, {"fsdp": 2}]] + [(kind, {"ep": 2}) for kind in FAMILIES],
    ),
    ids=str,
)
def test_gradients_match_autograds(kind, mesh):
    model, ids = small(kind)
    keys = {"labels": ids, "use_cache": False, "output_router_logits": kind == "mixtral"}
    graph = tcc_torch.export(model.train(), (ids,), keys, mesh=mesh, gradients=True, outputs=["loss"])
    loss = model(ids, **keys).loss
    loss.backward()
    expected = {f"{name}.grad": x.grad for name, x in model.named_parameters()}
    torch.testing.assert_close(dict(results_of(graph, input_ids=ids, labels=ids)), {"loss": loss, **expected}, **CLOSE)


@pytest.mark.parametrize(
    ("kind", "mesh"),
    cases([("deepseek_v3", {"ep": 2})], [(kind, mesh) for kind in FAMILIES for mesh in MESHES[:4]]),
    ids=str,
)
def test_the_decoder_matches(kind, mesh):
    model, ids = small(kind)
    decoder, at = tcc_torch.Decoder(model, BATCH, TOKENS), torch.arange(TOKENS).repeat(BATCH, 1)
    graphs = [tcc_torch.export(decoder, (ids[:, :n], at[:, :n]), name=f"tokens_{n}", mesh=mesh) for n in (PROMPT, 1)]
    library = tcc_torch.build(*graphs)
    with library.load(graphs[0].name) as prefill, library.load(graphs[1].name) as decode:
        state = decode.cut(graphs[1].tensors)
        steps = [(prefill, slice(PROMPT))] + [(decode, slice(i, i + 1)) for i in range(PROMPT, TOKENS)]
        logits = [run(state, input_ids=ids[:, part], position_ids=at[:, part])["logits"] for run, part in steps]
    torch.testing.assert_close(torch.cat(logits, 1), model(ids, use_cache=False).logits, **CLOSE)


@pytest.mark.parametrize("kind", cases(["mixtral"], [*FAMILIES, "granitemoe", "phimoe"]))
def test_a_saved_checkpoint_runs_as_it_is(kind, tmp_path):
    """With more than ten experts, the order of their names is not that of their numbers."""
    made, ids = small(kind, **{"num_local_experts": 12} if kind == "mixtral" else {})
    made.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    export = functools.partial(tcc_torch.export, args=(ids,), kwargs={"use_cache": False}, mesh={"tp": 2})
    graph = export(model)
    assert export(made, checkpoint=tmp_path / "model").tensors.keys() == graph.tensors.keys()
    assert kind != "mixtral" or "model.layers.0.block_sparse_moe.experts.*.{w1,w3}.weight" in graph.tensors
    graph.save(tmp_path / "graph.json")
    safetensors.torch.save_file({"input_ids": ids}, tmp_path / "ids.safetensors")
    files = ["-i", "model", "-i", "ids.safetensors", "-o", "out.safetensors"]
    subprocess.run([os.environ["TCC"], "run", "graph.json", "--device", "host", *files], cwd=tmp_path, check=True)
    logits = safetensors.torch.load_file(tmp_path / "out.safetensors")["logits"]
    torch.testing.assert_close(logits, made(ids).logits, **CLOSE)


@pytest.mark.skipif(not SOAK, reason="slow")
@pytest.mark.parametrize("kind", FAMILIES)
def test_one_build_serves_every_length(kind):
    model, ids = small(kind)
    shapes = {"input_ids": {1: torch.export.Dim("T", max=40)}, "use_cache": None}
    keys = {"dynamic_shapes": shapes, "buckets": {"T": [40]}, "mesh": {"ep": 2}}
    graph = tcc_torch.export(model, (ids,), {"use_cache": False}, **keys)
    with tcc_torch.build(graph).load() as program:
        for tokens in (1, 7, 40):
            ids = torch.randint(3, 99, (BATCH, tokens))
            torch.testing.assert_close(program(**graph.tensors, input_ids=ids)["logits"], model(ids).logits, **CLOSE)


@pytest.mark.skipif(not SOAK, reason="slow")
def test_the_backend_of_torch_compile_gives_autograds_gradients():
    model, ids = small("mixtral", num_hidden_layers=1)
    eager = copy.deepcopy(model)
    for form in (torch.compile(model, backend=tcc_torch.backend), eager):
        form(ids, labels=ids, use_cache=False).loss.backward()
    torch.testing.assert_close(*([x.grad for x in form.parameters()] for form in (model, eager)), **CLOSE)


class Products(nn.Module):
    """Each of the four forms."""

    def __init__(self):
        super().__init__()
        shapes = {"rows": (16, 8), "columns": (8, 16), "right": (3, 8, 12), "left": (3, 4, 8)}
        self.p = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})

    def forward(self, ends):
        p, product = self.p, torch.nn.functional.grouped_mm
        results = {
            "by_rows": torch._grouped_mm(p.rows, p.right, ends),
            "by_columns": product(p.left, p.columns, offs=ends),
            "by_k": product(p.columns, p.rows, offs=ends),
            "batched": product(p.left, p.right),
        }
        return {"loss": sum(x.sin().sum() for x in results.values()), **results}


def test_pytorchs_grouped_product_matches_with_its_gradients():
    torch.manual_seed(0)
    module = Products()
    graph = tcc_torch.export(module, (torch.zeros(3, dtype=torch.int32),), gradients=True, mesh={"ep": 2})
    with tcc_torch.build(graph).load() as program:
        for ends in torch.tensor([[4, 12, 16], [0, 16, 16]], dtype=torch.int32):
            expected = module(ends)
            gradients = torch.autograd.grad(expected["loss"], list(module.parameters()))
            expected |= {f"{name}.grad": g for (name, _), g in zip(module.named_parameters(), gradients)}
            torch.testing.assert_close(dict(program(**graph.tensors, ends=ends)), expected, **CLOSE)
        assert not program(**graph.tensors, ends=torch.tensor([1, 2, 3]))["by_rows"][3:].any()
        for ends in ([8, 4, 16], [4, 8, 17], [-1, 4, 16]):
            with pytest.raises(RuntimeError, match=r"the offsets must not fall, and lie in \[0, 16\]"):
                program(**graph.tensors, ends=torch.tensor(ends))
