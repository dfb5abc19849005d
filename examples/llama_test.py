"""llama.yaml against transformers. Downloads SmolLM2."""

import json
import os
import pathlib
import subprocess

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.utils import cached_file

import tcc_torch

GRAPH = pathlib.Path(__file__).with_name("llama.yaml")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = "V=49152,L=30,D=576,F=1536,H=9,G=3,TIED=1,theta=1e5,C=16,tp=3"


def tcc(*words, cwd=None):
    return subprocess.run([os.environ["TCC"], *words], cwd=cwd, check=True, stdout=subprocess.PIPE).stdout


def prefill_and_decode(graph, dtype, ids, folder):
    caches = {
        f"model.layers.{i}.self_attn.{x}.cache": torch.zeros(1, 3, 16, 64, dtype=dtype) for i in range(30) for x in "kv"
    }
    logits = []
    for span in (slice(0, -1), slice(-1, None)):
        tokens = {"input_ids": ids[:, span].clone(), "position_ids": torch.arange(ids.shape[1])[None, span].clone()}
        save_file(caches | tokens, folder / "in")
        files = ["-i", cached_file(SMOL, "model.safetensors"), "-i", "in", "-o", "out"]
        tcc("run", graph, "-Werror", "-D", SIZES, "-D", f"T={tokens['input_ids'].shape[1]}", *files, cwd=folder)
        results = load_file(folder / "out")
        logits.append(results["logits"].float())
        caches = {name: results[f"{name}.next"] for name in caches}
    return torch.cat(logits, 1)


def test_logits_of_the_published_checkpoint(tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)("The capital of France is", return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    exact = model(ids).logits
    (tmp_path / "f32.yaml").write_text(GRAPH.read_text().replace("bf16", "f32"))
    torch.testing.assert_close(prefill_and_decode("f32.yaml", torch.float32, ids, tmp_path), exact, atol=1e-3, rtol=0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)(ids).logits
    assert (prefill_and_decode(GRAPH, torch.bfloat16, ids, tmp_path) - exact).norm() < 1.5 * (theirs - exact).norm()


def test_it_plans_as_the_exported_model_does(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).bfloat16()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    shardings = {"cache.*": [None, "tp", None, None], "logits": [None, None, "tp"], "*embed_tokens*": ["tp", None]}
    for tokens in (1, 8192):
        ids = torch.zeros(1, tokens, dtype=torch.int64, device="meta")
        decoder = tcc_torch.Decoder(model, 1, 8192)
        tcc_torch.export(decoder, (ids, ids), mesh={"tp": 8}, shardings=shardings).save(tmp_path / "g.json")
        exported = json.loads(tcc(tmp_path / "g.json", "-Werror", "--report", "-"))["totals"]
        written = json.loads(tcc(GRAPH, "-Werror", "-D", f"L=2,T={tokens}", "--report", "-"))["totals"]
        assert [written[key] for key in ("collectives", "bytes_sent")] == [
            exported[key] for key in ("collectives", "bytes_sent")
        ]
        assert written["estimated_us"] <= 1.02 * exported["estimated_us"]
