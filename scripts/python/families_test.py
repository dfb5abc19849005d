"""Families of models, unmodified, at tiny sizes with random weights. Needs no download."""

import os
import pathlib
import re
import subprocess

import diffusers
import pytest
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

import tcc_torch

# Each configuration takes those that it has.
SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "image_size"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_decoder_layers", "decoder_layers", "num_key_value_heads"), 2),
    **dict.fromkeys(("num_attention_heads", "decoder_attention_heads", "state_size"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "patch_size", "num_mel_bins"), 8),
    **{"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    **{"max_source_positions": 12, "initializer_range": 0.2},
}


def configured(kind, **keys):
    usual = transformers.AutoConfig.for_model(kind)
    names = {key: usual.attribute_map.get(key, key) for key in SIZES if hasattr(usual, key)}
    return transformers.AutoConfig.for_model(kind, **{name: SIZES[key] for key, name in names.items()} | keys)


def text(length=10):
    mask = torch.arange(length) < torch.tensor([[length], [length - 3]])
    return {"input_ids": torch.randint(3, 99, (2, length)), "attention_mask": mask.long()}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def decoder(kind, **keys):
    return transformers.AutoModelForCausalLM.from_config(configured(kind, **keys)), {**text(), "use_cache": False}


def plain(config, inputs):
    return transformers.AutoModel.from_config(config), inputs


def with_decoder(kind, inputs):
    return plain(configured(kind), {**inputs, "decoder_input_ids": text(6)["input_ids"], "use_cache": False})


def clip():
    parts = {f"{part}_config": configured(f"clip_{part}_model").to_dict() for part in ("text", "vision")}
    return plain(transformers.CLIPConfig(**parts), text() | image())


def llava():
    parts = {"text_config": configured("llama"), "vision_config": configured("clip_vision_model", patch_size=16)}
    ids = torch.cat([torch.ones(2, 4, dtype=torch.int64), text()["input_ids"]], 1)
    return plain(transformers.LlavaConfig(**parts, image_token_id=1), {"input_ids": ids, **image(), "use_cache": False})


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 900])}
    return diffusers.DiTTransformer2DModel(**sizes), {**inputs, "class_labels": torch.tensor([1, 2])}


FAMILIES = {
    "Qwen3": lambda: decoder("qwen3"),
    "Mistral": lambda: decoder("mistral", sliding_window=4),
    "Gemma 2": lambda: decoder("gemma2", sliding_window=4),
    "Gemma 3": lambda: decoder("gemma3_text", sliding_window=4),
    "Phi-3": lambda: decoder("phi3"),
    "BERT": lambda: plain(configured("bert"), text()),
    "T5": lambda: with_decoder("t5", text()),
    "ViT": lambda: plain(configured("vit"), image()),
    "Whisper": lambda: with_decoder("whisper", {"input_features": torch.randn(2, 8, 24)}),
    "CLIP": clip,
    "DiT": dit,
}
# Only with TCC_SOAK.
MORE_FAMILIES = {
    "Llama 4": lambda: decoder("llama4_text", num_local_experts=4, intermediate_size_mlp=48),
    "GPT-NeoX": lambda: decoder("gpt_neox"),
    "BLOOM": lambda: decoder("bloom"),
    "MPT": lambda: decoder("mpt"),
    "Mamba": lambda: decoder("mamba"),
    "Mamba 2": lambda: decoder("mamba2", num_heads=8, n_groups=1, chunk_size=4),
    "ModernBERT": lambda: plain(configured("modernbert"), text()),
    "DeBERTa": lambda: plain(configured("deberta-v2", relative_attention=True, pos_att_type=["c2p", "p2c"]), text()),
    "BART": lambda: with_decoder("bart", text()),
    "DINOv2": lambda: plain(configured("dinov2", image_size=48), image()),
    "Swin": lambda: plain(
        transformers.SwinConfig(
            image_size=32, patch_size=2, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4
        ),
        image(),
    ),
    "ResNet": lambda: plain(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]), image()),
    "ConvNeXt": lambda: plain(transformers.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]), image()),
    "wav2vec 2.0": lambda: plain(
        configured("wav2vec2", conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3)),
        {"input_values": torch.randn(2, 400)},
    ),
    "WavLM": lambda: plain(
        configured("wavlm", conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3)),
        {"input_values": torch.randn(2, 400)},
    ),
    "LLaVA": llava,
    "LSTM": lambda: (nn.LSTM(4, 8, 2, bidirectional=True), {"input": torch.randn(5, 2, 4)}),
}


def tensors_of(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize("family", FAMILIES | (MORE_FAMILIES if os.environ.get("TCC_SOAK") else {}))
def test_a_family_matches_on_two_ranks(family):
    """With its own tp_plan if it has one, and else with the planner's."""
    torch.manual_seed(0)
    model, inputs = (FAMILIES | MORE_FAMILIES)[family]()
    graph = tcc_torch.export(model.eval(), (), inputs, mesh={"tp": 2})
    with tcc_torch.build(graph, options=["-Werror"]).load() as program:
        assert any(port.local_shape != port.shape for port in program.inputs)
        results = program(**graph.tensors, **{name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)})
    torch.testing.assert_close(list(results.values()), tensors_of(model(**inputs)), atol=1e-4, rtol=1e-4)


def test_the_manual_lists_the_families():
    manual = (pathlib.Path(__file__).parents[2] / "docs/pytorch-ops.md").read_text()
    assert set(FAMILIES | MORE_FAMILIES) <= set(re.split(r", | ?\| ?", manual))


def test_layers_in_training_share_their_names_and_kernels(tmp_path):
    """Each dropout has a stream of its own, which must not show in a kernel's text."""
    sources = []
    for layers in (2, 3):
        model, inputs = FAMILIES["Whisper"]()
        model.config.update({"num_hidden_layers": layers, "dropout": 0.1, "attention_dropout": 0.1})
        graph = tcc_torch.export(type(model)(model.config).train(), (), inputs)
        graph.save(tmp_path / "graph.json")
        subprocess.run([os.environ["TCC"], "graph.json", "-o", "graph.cu", "-Werror"], cwd=tmp_path, check=True)
        sources.append((tmp_path / "graph.cu").read_text())
    names = [node["name"] for node in graph.to_dict()["nodes"]]
    second, third = (
        [re.sub(r"\.\d\b", "", name) for name in names if re.match(rf"encoder\.\w+\.{i}\b", name)] for i in (1, 2)
    )
    assert second == third and any("random" in name for name in second)
    assert sources[0].count("__global__") == sources[1].count("__global__")
