"""From a plan, in the terms of PyTorch's tensor parallelism, and from the names of the mesh's axes, to shardings."""

import math
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree

from .graph import ExportError, Graph, Value

AUTO = "auto"
BATCH_AXES, EXPERT_AXIS = ("dp", "fsdp"), "ep"
Plan = Mapping[str, Any] | str | None


def tensor_axis(mesh: Mapping[str, int], has_plan: bool, batch_axes: tuple[str, ...] = BATCH_AXES) -> str | None:
    """A plan that is given needs an axis, even if the mesh has only those of the batch."""
    others = [axis for axis in mesh if axis not in batch_axes] or (list(mesh) if has_plan else [])
    return "tp" if "tp" in mesh else others[-1] if others else None


def style_of(entry: Any) -> str:
    """Takes Hugging Face's names and PyTorch's ParallelStyle objects."""
    name = (entry if isinstance(entry, str) else type(entry).__name__).lower()
    return next((style for style in ("colwise", "rowwise", "sequence", "replicate") if style in name), AUTO)


def along(dim: int, rank: int, axis: str) -> list[str | None]:
    return [axis if d == dim else None for d in range(rank)]


def weight_keys(module: nn.Module, style: str, axis: str) -> dict[int, dict[str, Any]]:
    """By each parameter's id. Embeddings and GPT-2's Conv1D keep their weight as [in, out], and Linear as [out, in]."""
    own = list(module.parameters(recurse=False))
    if style == AUTO or any(parameter.dim() > 2 for parameter in own):
        return {id(parameter): {"auto_axes": [axis]} for parameter in module.parameters()}
    outputs = 1 if isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D" else 0
    keys: dict[int, dict[str, Any]] = {}
    for parameter in own:
        if parameter.dim() == 2:
            keys[id(parameter)] = {"sharding": along(outputs if style == "colwise" else 1 - outputs, 2, axis)}
        elif parameter.dim() == 1 and style == "colwise":
            keys[id(parameter)] = {"sharding": [axis]}
    return keys


def apply_plan(
    plan: Mapping[str, Any], axis: str, model: nn.Module, weights: dict[int, Value], results: dict[int, Value]
) -> list[str]:
    """`weights` and `results` go by the ids of tensors and of modules. Returns the patterns that matched nothing."""
    unmatched = []
    for pattern, entry in plan.items():
        style = style_of(entry)
        modules = [module for name, module in model.named_modules() if fnmatchcase(name, pattern)]
        named = [] if modules else [x for name, x in model.named_parameters() if fnmatchcase(name, pattern)]
        unmatched += [pattern] * (not modules and not named)
        keys = {id(parameter): {"auto_axes": [axis]} for parameter in named if style != "replicate"}
        for module in modules:
            if style == "sequence" and (result := results.get(id(module))):
                result.attrs["sharding"] = along(getattr(entry, "sequence_dim", 1), len(result.shape), axis)
            elif style not in ("sequence", "replicate"):
                keys = weight_keys(module, style, axis) | keys
        for identity in keys.keys() & weights.keys():
            if "sharding" not in weights[identity].attrs:
                weights[identity].attrs = keys[identity]
    return unmatched


def plan_weights(
    plan: Plan,
    axis: str,
    model: nn.Module,
    weights: dict[int, Value],
    results: dict[int, Value],
) -> None:
    if isinstance(plan, str) and plan != AUTO:
        raise ExportError(f"a plan is a mapping or '{AUTO}', not '{plan}'")
    if isinstance(plan, Mapping):
        for entry in (entry for entry in plan.values() if entry != AUTO and style_of(entry) == AUTO):
            warnings.warn(f"tcc does not know the style {entry!r}, and chooses those shardings itself", stacklevel=4)
        refuse_unmatched(apply_plan(plan, axis, model, weights, results))
        return
    own = getattr(model, "tp_plan", None) if plan is None else None
    apply_plan(own or {}, axis, model, weights, results)
    if not any(x.attrs for x in weights.values()):
        for x in weights.values():
            x.attrs = {"auto_axes": [axis]}


def refuse_unmatched(patterns: Iterable[str]) -> None:
    if listed := ", ".join(map(repr, patterns)):
        raise ExportError(f"nothing matches {listed}")


def axes_in(shardings: Any) -> set[str]:
    return {axis for axis in pytree.tree_leaves(shardings) if isinstance(axis, str)}


def shard_first_dim(keys: dict[str, Any], rank: int, axes: list[str]) -> None:
    """The axes are the minor ones, so that a tensor-parallel block is cut further."""
    first, *rest = keys.get("sharding") or [None] * rank
    both = ([first] if isinstance(first, str) else first or []) + axes
    keys["sharding"] = [both[0] if len(both) == 1 else both, *rest]


def shard_batch(graph: Graph, axes: list[str]) -> None:
    """The batch is the first dim of the first argument, and of every argument and result that is as long."""
    arguments = [x for x in graph.inputs if x.name not in graph.tensors and x.shape]
    if not axes or not arguments or arguments[0].shape[0] == 1:
        return
    results = [(x, keys) for x, keys in graph.outputs.values() if "alias" not in keys]
    for x, keys in [(x, x.attrs) for x in arguments] + results:
        if x.shape[:1] == arguments[0].shape[:1] and "sharding" not in keys:
            shard_first_dim(keys, len(x.shape), axes)


def expert_weights(graph: Graph) -> set[Value]:
    """The module's tensors whose first dim counts the groups of a grouped product."""
    found = set()
    for x in (node.args[1] for node in graph.nodes if node.op == "grouped_matmul"):
        while isinstance(x, Value) and x.op in ("transpose", "reshape", "slice", "cast"):
            keeps_groups = x.operand.shape[:1] == x.shape[:1] and x.attrs.get("perm", [0])[0] == 0
            x = x.operand if keeps_groups else 0
        if isinstance(x, Value) and x.op == "input" and x.name in graph.tensors:
            found.add(x)
    return found


def shard_experts(weights: set[Value], mesh: Mapping[str, int], own_axes: list[str], tensor_axis: str | None) -> None:
    """Over the tensor axis too, if there are experts enough. Otherwise tcc cuts each one's matrices over it."""
    for x in weights:
        axes = list(own_axes)
        if tensor_axis or axes_in(x.attrs) & set(axes):
            x.attrs = {}
        if tensor_axis and x.shape[0] >= math.prod(mesh[axis] for axis in (*axes, tensor_axis)):
            axes.append(tensor_axis)
        elif tensor_axis:
            x.attrs["auto_axes"] = [tensor_axis]
        if axes:
            shard_first_dim(x.attrs, len(x.shape), axes)


def shard_parameters(graph: Graph, axis: str) -> None:
    for x in graph.inputs:
        if isinstance(graph.tensors.get(x.name), nn.Parameter) and x.shape and x.shape[0] >= graph.mesh[axis]:
            shard_first_dim(x.attrs, len(x.shape), [axis])


def apply_shardings(shardings: Mapping[str, Any], graph: Graph) -> None:
    ports = [(x.name, x.attrs) for x in graph.inputs] + [(name, keys) for name, (_, keys) in graph.outputs.items()]
    refuse_unmatched(pattern for pattern in shardings if not any(fnmatchcase(name, pattern) for name, _ in ports))
    for pattern, sharding in shardings.items():
        for name, keys in ports:
            if fnmatchcase(name, pattern):
                keys.pop("auto_axes", None)
                keys["sharding"] = sharding
