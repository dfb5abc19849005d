"""What a module's tensors are called in its checkpoint."""

import json
import pathlib
import re
import sys

from torch import nn

FILES = ("model.safetensors.index.json", "model.safetensors")
STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]  # what the loader can do of transformers' conversions


def unwrapped(module: nn.Module) -> nn.Module:
    """The Hugging Face model in a wrapper that adds no parameters. Its names and its plan are those that count."""
    count = len(list(module.parameters()))
    models = (m for m in module.modules() if hasattr(m, "base_model_prefix") and len(list(m.parameters())) == count)
    return next(models, module)


def find_checkpoint(model: nn.Module) -> pathlib.Path | None:
    """The local file that a Hugging Face model was loaded from."""
    source = getattr(model, "name_or_path", None)
    if not source:
        return None
    from transformers.utils import cached_file

    for file in FILES:
        try:
            return pathlib.Path(cached_file(source, file, local_files_only=True))
        except (OSError, TypeError):
            continue
    return None


def checkpoint_keys(path: pathlib.Path) -> set[str]:
    if path.is_dir():
        return {key for file in path.glob("*.safetensors") for key in checkpoint_keys(file)}
    if path.suffix == ".json":
        return set(json.loads(path.read_text())["weight_map"])
    with path.open("rb") as file:
        return set(json.loads(file.read(int.from_bytes(file.read(8), "little"))))


def name_of_pieces(lists: list[list[str]]) -> str | None:
    """The name by which tcc's loader stacks each list of keys, and puts the stacks side by side."""
    templates = []
    for keys in lists:
        if not (found := keys and re.fullmatch(r"([^*]*\.)\d+(\.[^{,}]*)", keys[0])):
            return None
        if set(keys) != {f"{found[1]}{i}{found[2]}" for i in range(len(keys))}:
            return None
        templates.append((found[1], found[2][1:].split(".")))
    if len({start for start, _ in templates}) > 1:
        return None
    start, ends = templates[0][0], [end for _, end in templates]
    if len(ends) == 1:
        return ".".join([f"{start}*", *ends[0]])
    shared = ends[0][-1:] if all(end[1:] and end[-1] == ends[0][-1] for end in ends) else []
    choices = ",".join(".".join(end[: len(end) - len(shared)]) for end in ends)
    return ".".join([f"{start}*", f"{{{choices}}}", *shared])


def renamed_keys(model: nn.Module, keys: set[str]) -> dict[str, str]:
    """The keys that transformers renames as it loads the model, or stacks as it does experts, by their new names."""
    if not keys or not hasattr(model, "base_model_prefix") or "transformers" not in sys.modules:
        return {}
    from transformers import PreTrainedModel
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    changes = getattr(model, "_weight_conversions", None)  # those that from_pretrained used
    if changes is None:
        changes = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []
    renamings = [change for change in changes if isinstance(change, WeightRenaming)]
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    sources: dict[str, dict[str | None, list[str]]] = {}  # by new name, and by a converter's pattern
    for key in sorted(keys):
        name, pattern = rename_source_key(key, renamings, converters)
        sources.setdefault(name, {}).setdefault(pattern, []).append(key)
    renamed = {name: found[None][-1] for name, found in sources.items() if None in found}
    for converter in converters:
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps and steps == STACKING[: len(steps)] and len(converter.target_patterns) == 1:
            for name, found in sources.items():
                fits = set(found) == set(converter.source_patterns)
                if fits and (joined := name_of_pieces([found[pattern] for pattern in converter.source_patterns])):
                    renamed[name] = joined
    return renamed


def tensor_names(model: nn.Module, checkpoint: pathlib.Path | None) -> dict[int, str]:
    """One name for each tensor in the state dict, by its id. A tied one has several, and the checkpoint decides."""
    keys = checkpoint_keys(checkpoint) if checkpoint else set()
    prefix = getattr(model, "base_model_prefix", "") + "."
    choices: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        choices.setdefault(id(tensor), []).extend([name, name.removeprefix(prefix), prefix + name])
    known = {key: key for key in keys} | renamed_keys(model, keys)
    return {identity: next((known[n] for n in names if n in known), names[0]) for identity, names in choices.items()}
