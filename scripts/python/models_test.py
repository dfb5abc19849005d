"""Published models, unmodified, against PyTorch. Downloads them."""

import copy
import functools
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tcc_torch
from decoder_test import exported, generate
from plan_test import reported, share_of_a_rank

GPT2, LLAMA, BERT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"
PROMPTS = ["The quick brown fox jumps over the lazy dog, and then", "Paris is"]


@functools.lru_cache(maxsize=1)
def pretrained(name):
    kind = transformers.AutoModelForMaskedLM if name == BERT else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32).eval(), transformers.AutoTokenizer.from_pretrained(name)


def example(name):
    tokenizer = pretrained(name)[1]
    if name == BERT:
        batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
        return {key: batch[key] for key in ("input_ids", "attention_mask")}, {}
    return {"input_ids": torch.tensor([tokenizer.encode(PROMPTS[0])])}, {"use_cache": False}


def tcc_run(graph, tensors, directory, ranks, launcher=()):
    """With the published checkpoint as it is."""
    graph.save(directory / "graph.json")
    save_file({name: x.clone() for name, x in tensors.items()}, directory / "in.safetensors")
    files = ["-i", graph.checkpoint, "-i", "in.safetensors", "-o", "out.safetensors"]
    command = [*launcher, os.environ["TCC"], "run", "graph.json", "--mesh", f"tp={ranks}", *files]
    (directory / "out.safetensors").unlink(missing_ok=True)
    subprocess.run(command, cwd=directory, check=True, timeout=600)
    return load_file(directory / "out.safetensors")


@pytest.fixture(scope="module", params=[GPT2, BERT, LLAMA])
def name(request):
    return request.param


def test_logits(name, tmp_path):
    model, (tensors, flags) = pretrained(name)[0], example(name)
    graph = tcc_torch.export(model, (), {**tensors, **flags}, mesh={"tp": 1})
    expected = model(**tensors, **flags).logits
    runs = [(1, ()), (2, ()), (4, ())]
    if name == GPT2:
        runs += [(2, ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"))]
        runs += [
            (
                2,
                (
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                    "--standalone",
                    "--local-addr=127.0.0.1",
                    "--nproc-per-node=2",
                    "--no-python",
                ),
            )
        ]
    for ranks, launcher in runs:
        logits = tcc_run(graph, tensors, tmp_path, ranks, launcher)["logits"]
        print(f"{name} on {ranks} ranks: logits within {(logits - expected).abs().max():.1e}")
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def exact_gradients(name, tensors, flags):
    """The loss and each parameter's gradient, in f64. In f32, PyTorch's own stray by 1e-3 on some CPUs."""
    model = copy.deepcopy(pretrained(name)[0]).double()
    logits, labels = model(**tensors, **flags).logits, tensors["labels"]
    if name != BERT:
        logits, labels = logits[:, :-1], labels[:, 1:]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_gradients(name, tmp_path):
    model, (tensors, flags) = pretrained(name)[0], example(name)
    tensors["labels"] = tensors["input_ids"]
    graph = tcc_torch.export(model, (), {**tensors, **flags}, mesh={"tp": 2}, gradients=True)
    results = tcc_run(graph, tensors, tmp_path, 2)
    loss, gradients = exact_gradients(name, tensors, flags)
    torch.testing.assert_close(results["loss"], loss.float(), atol=1e-4, rtol=1e-4)
    keys = {id(tensor): key for key, tensor in graph.tensors.items()}
    for parameter, expected in zip(model.parameters(), gradients, strict=True):
        key = keys[id(parameter)]
        error = (results[f"{key}.grad"] - expected).abs().max()
        assert error <= 3e-4 * expected.abs().max() + 1e-6, key
    assert len(keys) == len(gradients)


@pytest.mark.skipif(not os.environ.get("TCC_SOAK"), reason="slow")
@pytest.mark.parametrize("published", ["google/vit-base-patch16-224", "openai/whisper-tiny"])
def test_images_and_speech_with_no_plan(published, tmp_path):
    torch.manual_seed(0)
    if "vit" in published:
        kind, flags = transformers.AutoModelForImageClassification, {}
        tensors = {"pixel_values": torch.rand(1, 3, 224, 224) * 2 - 1}
    else:
        kind, flags = transformers.AutoModelForSpeechSeq2Seq, {"use_cache": False}
        sound = torch.sin(torch.arange(48000) ** 1.5 / 2000).numpy()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(published)
        tensors = dict(extractor(sound, sampling_rate=16000, return_tensors="pt"))
        tensors["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 50363]])
    model = kind.from_pretrained(published, dtype=torch.float32).eval()
    graph = tcc_torch.export(model, (), {**tensors, **flags}, mesh={"tp": 2}, outputs=["logits"])
    share, expected = share_of_a_rank(graph, reported(graph, tmp_path)), model(**tensors, **flags).logits
    logits = tcc_run(graph, tensors, tmp_path, 2)["logits"]
    print(f"{published}: a rank holds {share:.3f} of the weights; logits within {(logits - expected).abs().max():.1e}")
    assert share < 0.6
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_greedy_tokens_for_prompts_of_unequal_length():
    model, tokenizer = pretrained(LLAMA)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    count = 20 if os.environ.get("TCC_SOAK") else 3
    steps = list(generate(model, prompts, count, ranks=2))
    for i, prompt in enumerate(prompts):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None)
        assert [tokens[i] for tokens in steps] == expected[0, len(prompt) :].tolist()


def test_a_decode_step_does_not_copy_the_cache(tmp_path):
    """Attention must read each element once; a copy would read and write it again."""
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(LLAMA, num_hidden_layers=2)).eval()
    reports = []
    for length in (1024, 2048):
        graph = exported(tcc_torch.Decoder(model, 1, length), 1, batch=1, ranks=3)
        graph.save(tmp_path / "graph.json")
        reports.append(
            json.loads(subprocess.check_output([os.environ["TCC"], tmp_path / "graph.json", "--report", "-"]))
        )
    cache = sum(x.nbytes for key, x in graph.tensors.items() if key.startswith("cache.")) // 3
    short, long = (report["totals"]["kernel_bytes"] for report in reports)
    assert long - short < 1.25 * cache / 2
