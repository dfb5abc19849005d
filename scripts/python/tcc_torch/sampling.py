"""Draws tokens from logits. Only maxima and integer sums span the vocabulary, so no mesh changes a token."""

import math

import torch
from torch import Tensor, nn

from .ops.own import exponentials

# Top-p works in fixed point. A weight is at most 1, and a depth, which is minus its logarithm, is under DEEPEST.
WEIGHT_BITS, DEPTH_BITS, DIGIT_BITS, DEEPEST = 40, 24, 4, 32
LARGEST_VOCABULARY = 2 ** (62 - WEIGHT_BITS)


def among_top_k(logits: Tensor, top_k: Tensor, most: int) -> Tensor:
    torch._assert_async(((top_k >= 0) & (top_k <= most)).all(), f"a top_k is outside [0, {most}]")
    best = logits.topk(min(most, logits.shape[1])).values
    places = torch.arange(best.shape[1], device=logits.device)
    return (logits >= torch.where(places < top_k, best, math.inf).amin(1, keepdim=True)) | (top_k == 0)


def among_top_p(scores: Tensor, top_p: Tensor) -> Tensor:
    """Finds, a digit at a time, the greatest depth above which less than top_p of the weight lies. Scores are <= 0."""
    torch._assert_async(((top_p >= 0) & (top_p <= 1)).all(), "a top_p is outside [0, 1]")
    weights = (scores.exp() * 2.0**WEIGHT_BITS).long()
    depths = (scores * -(2**DEPTH_BITS / DEEPEST)).clamp(max=2**DEPTH_BITS - 1).int()
    needed = (weights.sum(1, keepdim=True).float() * top_p).long()
    digits = torch.arange(1, 2**DIGIT_BITS, dtype=torch.int32, device=scores.device)
    found = torch.zeros_like(top_p, dtype=torch.int32)
    for shift in reversed(range(0, DEPTH_BITS, DIGIT_BITS)):
        bounds = found + digits * 2**shift
        above = torch.where(depths[:, None] < bounds[..., None], weights[:, None], 0).sum(2)
        found = torch.where(above < needed, bounds, found).amax(1, keepdim=True)
    return torch.logical_or(depths <= found, top_p == 1)


class Sampler(nn.Module):
    """Maps logits [rows, vocabulary] to tokens [rows]. The other arguments have an element for each row.

    A temperature of 0 is greedy, and a top_k of 0 or a top_p of 1 keeps all. A row's token depends on nothing but its
    own logits, settings, seed and position. Either filter costs nothing if it is left out when exporting.
    """

    def __init__(self, max_top_k: int = 64) -> None:
        super().__init__()
        if max_top_k < 1:
            raise ValueError(f"max_top_k must be positive, not {max_top_k}")
        self.max_top_k = max_top_k

    def forward(
        self,
        logits: Tensor,
        position_ids: Tensor,
        temperature: Tensor,
        seed: Tensor,
        top_k: Tensor | None = None,
        top_p: Tensor | None = None,
    ) -> dict[str, Tensor]:
        given = [x for x in (position_ids, temperature, seed, top_k, top_p) if x is not None]
        if logits.dim() != 2 or logits.shape[1] > LARGEST_VOCABULARY or any(x.shape != logits.shape[:1] for x in given):
            raise ValueError(f"Sampler takes logits [rows, at most {LARGEST_VOCABULARY}], and the rest as [rows]")
        logits, temperature = logits.float(), temperature.float()[:, None]
        torch._assert_async(((temperature >= 0) & temperature.isfinite()).all(), "a temperature is outside [0, inf)")
        greatest = logits.amax(1, keepdim=True)
        torch._assert_async(greatest.isfinite().all(), "a row's greatest logit is infinite or NaN")
        scores = (logits - greatest) / torch.where(temperature == 0, 1, temperature)
        if top_k is not None:
            scores = torch.where(among_top_k(logits, top_k[:, None], self.max_top_k), scores, -math.inf)
        if top_p is not None:
            scores = torch.where(among_top_p(scores, top_p.float()[:, None]), scores, -math.inf)
        # A race, in which each token arrives at the rate of its weight.
        speeds = scores - exponentials(seed, position_ids, logits.shape[1]).log()
        return {"tokens": torch.where(temperature == 0, logits, speeds).argmax(1)}
