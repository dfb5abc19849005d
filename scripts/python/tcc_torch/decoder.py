"""A Hugging Face causal language model with a key-value cache of fixed size."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .graph import ExportError


class OtherCache(ExportError, AttributeError):
    """A model may only be asking whether its cache has something."""


class KeysAndValues:
    def __getattr__(self, name: str) -> Any:
        raise OtherCache(f"the decoder's cache holds keys and values alone, but the model wants its '{name}'")


class PositionedCache(KeysAndValues):
    """What the model's attention layers see. Each sequence writes at its own positions."""

    def __init__(self, layers: nn.ModuleList, positions: Tensor, length: int) -> None:
        self.layers_, self.positions, self.length = layers, positions, length
        self.updated: list[int] = []

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        self.updated.append(layer)
        where = self.positions[:, None, :, None]
        buffers = [self.layers_[layer].get_buffer(name) for name in ("k", "v")]
        if any(old.shape[1::2] != new.shape[1::2] for old, new in zip(buffers, (keys, values))):
            raise ExportError(f"Decoder cannot serve layer {layer}, whose keys or values are not as its config says")
        return tuple(old.scatter_(2, where.expand_as(new), new) for old, new in zip(buffers, (keys, values)))

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.length, 0

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return 0  # masks_at puts each query in its place

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        raise ExportError("Decoder cannot serve a model that takes its positions from the length of the cache")


@contextlib.contextmanager
def masks_at(positions: Tensor, implementation: str) -> Iterator[None]:
    """The model makes its own masks, with its windows and in the form that its attention takes, for these queries."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as makers

    if implementation not in ("eager", "sdpa"):
        raise ExportError(f"Decoder needs the attn_implementation 'sdpa' or 'eager', not '{implementation}'")
    make, made = makers[implementation], []

    def positioned(*, mask_function: Any, **keys: Any) -> Any:
        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
            position = positions[batch, query] if keys.get("use_vmap") else positions[:, None, :, None]
            return mask_function(batch, head, position, key)

        if "allow_is_bidirectional_skip" in keys:
            raise ExportError("Decoder cannot serve a model whose tokens see later ones")
        made.append(True)
        return make(mask_function=sees, **{**keys, "allow_is_causal_skip": False})

    makers[implementation] = positioned
    try:
        yield
    finally:
        makers[implementation] = make
    if not made:
        raise ExportError("Decoder cannot serve a model that does not make its masks with transformers.masking_utils")


def is_own_window(x: Tensor) -> bool:
    """Attention takes such a mask's last rows, as if its queries were the last keys."""
    is_mask = x.dtype == torch.bool and x.dim() == 4 and x.shape[2] == x.shape[3]
    return is_mask and not x.is_meta and not torch.equal(x, torch.ones_like(x).tril())


def layer_configs(model: Any, length: int) -> list[Any]:
    config = model.config.get_text_config(decoder=True)
    configs = (
        list(config.per_layer_config)
        if getattr(config, "is_heterogeneous", False)
        else [config] * config.num_hidden_layers
    )
    for own in configs:
        if not hasattr(own, "num_attention_heads"):
            raise ExportError("the decoder's cache holds keys and values, but the model has no attention")
        ropes = getattr(own, "rope_parameters", None) or {}
        for rope in (rope for rope in (ropes, *ropes.values()) if isinstance(rope, dict)):
            if rope.get("rope_type") == "longrope" and length > (most := rope["original_max_position_embeddings"]):
                raise ExportError(
                    f"past {most} tokens the model rotates all keys in another way, also those that are cached and"
                    f" those of other sequences; the length must be at most {most}, and is {length}"
                )
    return configs


def cached_sizes(config: Any) -> tuple[int, tuple[int, int]]:
    """The heads, and the sizes of a key and a value. Latent attention keeps a latent and a rotated key instead."""
    if getattr(config, "kv_lora_rank", None):
        return 1, (config.kv_lora_rank, config.qk_rope_head_dim)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads, (size, size)


class Decoder(nn.Module):
    """Maps input_ids and position_ids, both [batch, tokens], to logits, and keeps the cache in buffers cache.N.k and
    cache.N.v. A token sees no position after its own, so padding after a prompt is overwritten before it is seen."""

    def __init__(self, model: Any, batch: int, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length
        if any(map(is_own_window, model.buffers())):
            raise ExportError("Decoder cannot serve a model that keeps a window's mask in a buffer")
        self.cache = nn.ModuleList()
        for heads, sizes in map(cached_sizes, layer_configs(model, length)):
            self.cache.append(layer := nn.Module())
            for name, size in zip(("k", "v"), sizes):
                layer.register_buffer(
                    name, torch.zeros(batch, heads, length, size, dtype=model.dtype, device=model.device)
                )

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> dict[str, Tensor]:
        inside = (position_ids >= 0) & (position_ids < self.length)
        torch._assert_async(inside.all(), f"a position is outside the cache, which holds {self.length}")
        keyword = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        cache = PositionedCache(self.cache, position_ids, self.length)
        config = self.model.config.get_text_config(decoder=True)
        with masks_at(position_ids, config._attn_implementation):
            logits = self.model(input_ids, position_ids=position_ids, use_cache=True, **{keyword: cache}).logits
        if cache.updated != list(range(len(self.cache) - (getattr(config, "num_kv_shared_layers", None) or 0))):
            raise ExportError("Decoder cannot serve a model unless each of its layers uses the cache once")
        return {"logits": logits}
