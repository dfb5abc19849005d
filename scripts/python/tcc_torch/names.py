"""What a module's tensors are called in its checkpoint."""

import json
import pathlib

from torch import nn

FILES = ("model.safetensors.index.json", "model.safetensors")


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


def renamed_keys(model: nn.Module, keys: set[str]) -> dict[str, str]:
    """The keys that transformers only renamed as it loaded the model, by their new names."""
    if not (changes := getattr(model, "_weight_conversions", None)):
        return {}
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    renamings = [change for change in changes if isinstance(change, WeightRenaming)]
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    found = {key: rename_source_key(key, renamings, converters) for key in sorted(keys)}
    return {name: key for key, (name, converter) in found.items() if converter is None}


def tensor_names(model: nn.Module, checkpoint: pathlib.Path | None) -> dict[int, str]:
    """One name for each tensor in the state dict, by its id. A tied one has several, and the checkpoint decides."""
    keys = checkpoint_keys(checkpoint) if checkpoint else set()
    prefix = getattr(model, "base_model_prefix", "") + "."
    choices: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        choices.setdefault(id(tensor), []).extend([name, name.removeprefix(prefix), prefix + name])
    known = {key: key for key in keys} | renamed_keys(model, keys)
    return {identity: next((known[n] for n in names if n in known), names[0]) for identity, names in choices.items()}
