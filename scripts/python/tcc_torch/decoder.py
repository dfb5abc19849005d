"""A Hugging Face causal language model with a key-value cache of fixed size."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


class PositionedCache:
    """What the model's attention layers see. Each sequence writes at its own positions."""

    def __init__(self, layers: nn.ModuleList, positions: Tensor) -> None:
        self.layers_, self.positions = layers, positions

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        where = self.positions[:, None, :, None]
        buffers = (self.layers_[layer].get_buffer(name) for name in ("k", "v"))
        return tuple(old.scatter_(2, where.expand_as(new), new) for old, new in zip(buffers, (keys, values)))


class Decoder(nn.Module):
    """Maps input_ids and position_ids, both [batch, tokens], to logits, and keeps the cache in buffers cache.N.k and
    cache.N.v. A token sees the positions up to its own, so padding after a prompt is overwritten before it is seen."""

    def __init__(self, model: Any, batch: int, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.cache = nn.ModuleList(nn.Module() for _ in range(config.num_hidden_layers))
        for layer in self.cache:
            for name in ("k", "v"):
                layer.register_buffer(
                    name, torch.zeros(batch, heads, length, size, dtype=model.dtype, device=model.device)
                )

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> dict[str, Tensor]:
        seen = torch.arange(self.length, device=input_ids.device) <= position_ids[:, None, :, None]
        keyword = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        cache = {keyword: PositionedCache(self.cache, position_ids)}
        return {
            "logits": self.model(
                input_ids, position_ids=position_ids, attention_mask=seen, use_cache=True, **cache
            ).logits
        }
