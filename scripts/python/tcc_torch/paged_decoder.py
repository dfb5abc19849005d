"""A Hugging Face causal language model with a paged cache, whose step takes tokens of any sequences."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .decoder import KeysAndValues, cached_sizes, layer_configs
from .exporter import export
from .graph import ExportError, Graph
from .pages import MaskFunction, Masks, Step
from .sampling import Sampler

IMPLEMENTATION = "tcc_pages"  # of attention, as transformers knows it
FLAT_INPUTS = ("input_ids", "position_ids", "sequence_ids")
FILTERS = ("top_k", "top_p")
SETTINGS = {"temperature": torch.float32, "seed": torch.int64, "top_k": torch.int64, "top_p": torch.float32}


def refusal(model: str) -> ExportError:
    return ExportError(f"PagedDecoder cannot serve a model {model}")


class PagedMask(NamedTuple):
    """What the model takes for a mask, and hands to its attention."""

    cache: "PagedCache"
    function: MaskFunction


class PagedCache(KeysAndValues):
    """What the model takes for its cache. Keys and values pass through it, and each attention stores those it gets."""

    def __init__(self, layers: nn.ModuleList, step: Step) -> None:
        self.unused, self.step = list(layers), step
        self.masks: dict[MaskFunction, Masks] = {}
        self.latest: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        self.latest = keys, values
        return self.latest

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.step.length, 0

    def get_query_offset(self, *_: Any, **__: Any) -> "PagedCache":
        return self  # the one thing that transformers passes from a cache to the maker of masks

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        raise refusal("that takes its positions from the length of the cache")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, function: MaskFunction, *options: Any) -> Tensor:
        """q, k and v are [1, heads, tokens, size], and the result is [tokens, heads, size]."""
        if not self.unused:
            raise refusal("unless each of its layers attends once")
        if function not in self.masks:
            self.masks[function] = self.step.masks(function)
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        pools = list(self.unused.pop(0).buffers())
        if any(pool.shape[2:] != rows.shape[1:] for pool, rows in zip(pools, (k, v))):
            raise refusal("whose keys or values are not as its config says")
        pools = [self.step.write(pool, rows) for pool, rows in zip(pools, (k, v))]
        return self.step.attend(q, pools[0], pools[-1][..., : v.shape[-1]], self.masks[function], *options)

    def attend_to_latents(self, module: Any, q: Tensor, function: MaskFunction, *options: Any) -> Tensor:
        """The projection of a latent to keys moves to the queries, and that to values moves to the results."""
        projection, latent = module.kv_b_proj, module.kv_lora_rank
        if type(projection) is not nn.Linear or projection.bias is not None or not hasattr(module, "expand_kv"):
            raise refusal("whose latent attention is not DeepSeek's")
        plain = module.qk_nope_head_dim
        weights = projection.weight.view(q.shape[1], -1, latent)
        q = torch.cat([q[..., :plain] @ weights[:, :plain], q[..., plain:]], 3)
        keys = torch.cat(self.latest, 3)
        attended = self.attend(q, keys, keys[..., :latent], function, *options)
        return (attended.transpose(0, 1) @ weights[:, plain:].mT).transpose(0, 1)


def make_mask(*, mask_function: MaskFunction, q_offset: Any, **keys: Any) -> PagedMask:
    if keys.get("use_vmap") or "allow_is_bidirectional_skip" in keys or not isinstance(q_offset, PagedCache):
        raise refusal("whose tokens see later ones, or whose masks depend on more than positions")
    return PagedMask(q_offset, mask_function)


def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **keys: Any) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, PagedMask):
        raise refusal("that does not make its masks with transformers.masking_utils")
    if keys.get("dropout"):
        raise refusal("with dropout; call eval()")
    if others := [key for key, x in keys.items() if isinstance(x, Tensor) and key not in ("position_ids", "s_aux")]:
        raise refusal(f"whose attention takes {others[0]}")
    cache, function = attention_mask
    options = keys.get("s_aux"), keys.get("scaling") or q.shape[3] ** -0.5, keys.get("softcap") or 0.0
    if hasattr(module, "kv_b_proj"):
        return cache.attend_to_latents(module, q, function, *options).contiguous()[None], None
    return cache.attend(q, k, v, function, *options).contiguous()[None], None


@contextlib.contextmanager
def paged_attention(config: Any) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, attention)
    AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
    own, config._attn_implementation = config._attn_implementation, {"": IMPLEMENTATION}
    try:
        yield
    finally:
        config._attn_implementation = {"": own}


class PagedDecoder(nn.Module):
    """Serves up to `sequences` at once, each of up to `length` tokens, from `pages` of `page_size` tokens. In one step,
    at most `prompts` of them have more than one token. With a `sampler` it returns tokens, and otherwise logits."""

    def __init__(
        self,
        model: Any,
        *,
        sequences: int,
        length: int,
        pages: int,
        page_size: int = 16,
        prompts: int = 1,
        sampler: Sampler | None = None,
    ) -> None:
        super().__init__()
        if min(sequences, length, pages, page_size) < 1 or not 0 <= prompts <= sequences:
            raise ValueError("PagedDecoder's sizes must be positive, but for prompts, which is from 0 to sequences")
        if not model.is_backend_compatible() or "logits_to_keep" not in inspect.signature(model.forward).parameters:
            raise refusal("that does not take transformers' attention interface and logits_to_keep")
        self.model, self.sampler = model, sampler
        self.pages, self.page_size, self.prompts = pages, page_size, prompts
        self.table_shape = sequences, -(-length // page_size)
        self.cache = nn.ModuleList()
        for config in layer_configs(model, self.table_shape[1] * page_size):
            heads, sizes = cached_sizes(config)
            pools = {"latent": sum(sizes)} if getattr(config, "kv_lora_rank", None) else dict(zip("kv", sizes))
            self.cache.append(layer := nn.Module())
            for name, size in pools.items():
                pool = torch.zeros(pages, page_size, heads, size, dtype=model.dtype, device=model.device)
                layer.register_buffer(name, pool)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        sequence_ids: Tensor,
        page_table: Tensor,
        logits_to_keep: Tensor,
        temperature: Tensor | None = None,
        seed: Tensor | None = None,
        top_k: Tensor | None = None,
        top_p: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The first three are [tokens]. `logits_to_keep` has the index of a token for each row of the result."""
        step = Step(position_ids, sequence_ids, page_table, self.pages, self.page_size, self.prompts)
        cache = PagedCache(self.cache, step)
        position_ids = position_ids.masked_fill(sequence_ids < 0, 0)  # a model may look at the greatest
        keys = {"cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values": cache}
        with paged_attention(self.model.config.get_text_config(decoder=True)):
            logits = self.model(
                input_ids[None], position_ids=position_ids[None], use_cache=True, logits_to_keep=logits_to_keep, **keys
            ).logits.squeeze(0)
        if cache.unused:
            raise refusal("unless each of its layers attends once")
        if self.sampler is None:
            return {"logits": logits}
        return dict(self.sampler(logits, position_ids[logits_to_keep], temperature, seed, top_k, top_p))

    def export(
        self,
        tokens: int | Sequence[int],
        rows: int | None = None,
        mesh: Mapping[str, int] | None = None,
        filters: Sequence[str] = FILTERS,
        **options: Any,
    ) -> Graph:
        """The graph of a step of so many `tokens`, or of any number up to the last of these buckets. Its result has
        `rows`, by default one for each sequence. The axis "tp" cuts the cache's heads and the logits.
        The sampler has only these `filters`."""
        if not set(filters) <= set(FILTERS):
            raise ValueError(f"filters must be among {FILTERS}, not {filters!r}")
        most, rows = tokens if isinstance(tokens, int) else max(tokens), rows or self.table_shape[0]
        inputs = {name: torch.zeros(most, dtype=torch.int64) for name in FLAT_INPUTS}
        inputs["page_table"] = torch.zeros(self.table_shape, dtype=torch.int32)
        inputs["logits_to_keep"] = torch.zeros(rows, dtype=torch.int64)
        if self.sampler:
            inputs |= {name: torch.zeros(rows, dtype=SETTINGS[name]) for name in ("temperature", "seed", *filters)}
        inputs = {name: x.to(self.model.device) for name, x in inputs.items()}
        if not isinstance(tokens, int):
            varying = {0: torch.export.Dim("T", max=most)}
            options["dynamic_shapes"] = {name: varying if name in FLAT_INPUTS else None for name in inputs}
            options["buckets"] = {"T": list(tokens)}
        shardings: dict[str, Any] = {}
        if mesh and "tp" in mesh:
            for name, pool in self.cache.named_buffers("cache"):
                shardings[name] = [None, None, "tp" if pool.shape[2] > 1 else None, None]
            shardings |= {} if self.sampler else {"logits": [None, "tp"]}
        shardings |= options.pop("shardings", None) or {}
        return export(self, (), inputs, mesh=mesh, shardings=shardings, **options)
