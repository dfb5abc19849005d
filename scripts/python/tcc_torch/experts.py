"""transformers' expert layers declare their form, and leave the arithmetic to one of several implementations. While a
model is traced, the one here stands in for them. It keeps the tokens in their order, so tcc sees where each must go."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def projected(layer: Any, weight: Tensor, x: Tensor, chosen: Tensor, parts: int = 1) -> Tensor:
    weight = weight if layer.is_transposed else weight.mT
    return torch.cat(
        [torch.ops.tcc.grouped_matmul(x.to(weight.dtype), part, chosen) for part in weight.chunk(parts, 2)], -1
    )


def forward(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    chosen, first = top_k_index, "gate_up_proj" if layer.has_gate else "up_proj"
    parts = 2 if layer.has_gate and layer.is_concatenated else 1  # so that the gate can be their epilogue
    hidden = projected(layer, getattr(layer, first), hidden_states[:, None], chosen, parts)
    if layer.has_bias:  # as a product, it is added on the rank that has its expert
        bias = getattr(layer, f"{first}_bias")
        hidden = hidden + torch.ops.tcc.grouped_matmul(bias.new_ones(1), bias[:, None], chosen)
    hidden = (layer._apply_gate if layer.has_gate else layer.act_fn)(hidden.flatten(0, 1))
    y = projected(layer, layer.down_proj, hidden.unflatten(0, chosen.shape), chosen)
    if layer.has_bias:  # on the token's rank, so that the product's own kernel can send its results there
        y = y + torch.embedding(layer.down_proj_bias, chosen)
    if getattr(layer, "has_post_expert_norm", False):
        y = layer._apply_post_expert_norm(y.flatten(0, 1), chosen.flatten()).view(y.shape)
    return (y * top_k_weights.view(*chosen.shape, 1)).sum(1).to(hidden_states.dtype)


@contextlib.contextmanager
def experts_by_token() -> Iterator[None]:
    """An implementation that the user has registered may compute something else, and is traced as it is."""
    if not (moe := sys.modules.get("transformers.integrations.moe")):
        yield
        return
    usual = moe.ALL_EXPERTS_FUNCTIONS.get_interface

    def get_interface(name: str | None, eager: Callable[..., Tensor]) -> Any:
        found = usual(name, eager)
        return forward if found.__module__.startswith("transformers") else found

    with mock.patch.object(moe.ALL_EXPERTS_FUNCTIONS, "get_interface", get_interface):
        yield
