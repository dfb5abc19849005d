"""One step over a paged cache: where its tokens go, and which keys they see."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .ops.own import attend, put_rows, take_rows

PADDING = -1  # as a sequence
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Hugging Face's: whether, in a batch and a head, a query's position sees a key's."""


class Masks(NamedTuple):
    single: Tensor  # [sequences, 1, 1, length]
    prompts: Tensor  # [1, 1, tokens, prompts * length]


class Step:
    """A sequence with one token attends on its own, as decoding does. One with more is a prompt. Prompts attend as one
    flat sequence, to their pages laid end to end, so that a tile of keys serves many queries."""

    def __init__(
        self, positions: Tensor, sequences: Tensor, table: Tensor, pages: int, page_size: int, prompts: int
    ) -> None:
        self.positions, self.sequences, self.table = positions, sequences, table
        self.page_size, self.prompts = page_size, prompts
        count, width = table.shape
        self.length = width * page_size

        is_known, fits = (sequences >= 0) & (sequences < count), (positions >= 0) & (positions < self.length)
        torch._assert_async((is_known | (sequences == PADDING)).all(), f"a sequence is outside [0, {count})")
        torch._assert_async((fits | ~is_known).all(), f"a position is outside [0, {self.length})")
        page = take_rows(table.flatten(), sequences * width + positions // page_size).long()
        torch._assert_async(((page >= 0) & (page < pages) | ~is_known).all(), f"a token's page is outside [0, {pages})")
        # A step that fails must not write to the page of another sequence.
        self.slots = torch.where(is_known & fits, page * page_size + positions % page_size, -1)
        self.is_missing = (table < 0) | (table >= pages)

        belongs = self.range(count)[:, None] == sequences
        self.counts, own_positions = belongs.sum(1), torch.where(belongs, positions, self.length)
        self.first_token, self.first_position = own_positions.argmin(1), own_positions.amin(1)
        is_prompt = self.counts > 1
        torch._assert_async(is_prompt.sum() <= prompts, f"more than {prompts} sequences have several tokens in a step")
        numbers = torch.where(is_prompt, is_prompt.cumsum(0), 0)  # from 1
        self.prompt_of_token = take_rows(numbers, sequences)
        if prompts:
            self.prompt_table = take_rows(table, (self.range(prompts)[:, None] + 1 == numbers).int().argmax(1))

    def range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.table.device)

    def masks(self, function: MaskFunction) -> Masks:
        zero, keys = self.range(1), self.range(self.length)
        oldest = function(zero, zero, self.first_position[:, None], keys) & (self.counts > 0)[:, None]
        lost = oldest.view(*self.table.shape, self.page_size) & self.is_missing[..., None]
        torch._assert_async(~lost.any(), "a token sees a position that has no page")
        single = oldest & (self.counts == 1)[:, None]
        keys = self.range(self.prompts * self.length).int()
        is_own = self.prompt_of_token[:, None] == keys // self.length + 1
        flat = is_own & function(zero, zero, self.positions[:, None], keys % self.length)
        return Masks(single[:, None, None], flat[None, None])

    def write(self, pool: Tensor, rows: Tensor) -> Tensor:
        """A pool is [pages, page_size, heads, size], and the rows are [tokens, heads, size]."""
        return pool.copy_(put_rows(pool.flatten(0, 1), self.slots, rows).view(pool.shape))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, masks: Masks, sinks: Tensor | None, scale: float, softcap: float
    ) -> Tensor:
        """k and v are pools. q and the result are [tokens, heads, size]."""
        keys, values = (take_rows(pool, self.table).flatten(1, 2).transpose(1, 2) for pool in (k, v))
        each = attend(take_rows(q, self.first_token)[:, :, None], keys, values, masks.single, sinks, scale, softcap)
        single: Tensor = take_rows(each.squeeze(2), self.sequences)
        if not self.prompts:
            return single
        keys, values = (take_rows(pool, self.prompt_table).flatten(0, 2).transpose(0, 1)[None] for pool in (k, v))
        flat = attend(q.transpose(0, 1)[None], keys, values, masks.prompts, sinks, scale, softcap)
        return torch.where(self.prompt_of_token[:, None, None] > 0, flat.squeeze(0).transpose(0, 1), single)
