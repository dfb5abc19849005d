"""From a plan, in the terms of PyTorch's tensor parallelism, to shardings."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .graph import ExportError, Graph, Value

# For the Hugging Face models that have no tp_plan of their own.
PLANS = {
    "gpt2": {"*wte": "rowwise", "*.c_attn": "colwise", "*.c_fc": "colwise", "*.c_proj": "rowwise"},
    "distilbert": {
        "*word_embeddings": "rowwise",
        "*.[qkv]_lin": "colwise",
        "*.out_lin": "rowwise",
        "*.lin1": "colwise",
        "*.lin2": "rowwise",
    },
}


def own_plan(model: nn.Module) -> Mapping[str, Any]:
    kind = getattr(getattr(model, "config", None), "model_type", "")
    plan = getattr(model, "tp_plan", None) or PLANS.get(kind)
    if not plan:
        raise ExportError(f"{type(model).__name__} has no tp_plan, so export needs a plan; {{}} replicates everything")
    return plan


def style_of(entry: Any) -> str:
    """Takes Hugging Face's names and PyTorch's ParallelStyle objects."""
    name = (entry if isinstance(entry, str) else type(entry).__name__).lower()
    for style in ("colwise", "rowwise", "sequence", "replicate"):
        if style in name:
            return style
    raise ExportError(f"unknown style {entry!r}; expected colwise, rowwise, sequence_parallel or replicate")


def along(dim: int, rank: int, axis: str) -> list[str | None]:
    return [axis if d == dim else None for d in range(rank)]


def weight_shardings(module: nn.Module, style: str, axis: str) -> dict[int, list[str | None]]:
    """By each parameter's id. Embeddings and GPT-2's Conv1D keep their weight as [in, out], and Linear as [out, in]."""
    outputs = 1 if isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D" else 0
    shardings = {}
    for parameter in module.parameters(recurse=False):
        if parameter.dim() == 2:
            shardings[id(parameter)] = along(outputs if style == "colwise" else 1 - outputs, 2, axis)
        elif parameter.dim() == 1 and style == "colwise":
            shardings[id(parameter)] = [axis]
    return shardings


def apply_plan(
    plan: Mapping[str, Any], axis: str, model: nn.Module, weights: dict[int, Value], results: dict[int, Value]
) -> list[str]:
    """`weights` and `results` go by the ids of tensors and of modules. Returns the patterns that matched nothing."""
    unmatched = []
    for pattern, entry in plan.items():
        style = style_of(entry)
        modules = [module for name, module in model.named_modules() if fnmatchcase(name, pattern)]
        unmatched += [pattern] * (not modules)
        for module in modules:
            if style == "sequence" and (result := results.get(id(module))):
                result.attrs["sharding"] = along(getattr(entry, "sequence_dim", 1), len(result.shape), axis)
            elif style in ("colwise", "rowwise"):
                for identity, sharding in weight_shardings(module, style, axis).items():
                    if identity in weights:
                        weights[identity].attrs.setdefault("sharding", sharding)
    return unmatched


def apply_shardings(shardings: Mapping[str, Any], graph: Graph) -> list[str]:
    """Returns the patterns that matched nothing."""
    ports = [(x.name, x.attrs) for x in graph.inputs] + [(name, keys) for name, (_, keys) in graph.outputs.items()]
    for pattern, sharding in shardings.items():
        for name, keys in ports:
            if fnmatchcase(name, pattern):
                keys["sharding"] = sharding
    return [pattern for pattern in shardings if not any(fnmatchcase(name, pattern) for name, _ in ports)]
