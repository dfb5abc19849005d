"""Ops of the graph format that PyTorch has no words for. Each has its meaning in PyTorch, and a rule."""

import math

import torch
from torch import Tensor

from ..graph import Value
from . import attention
from .rules import B, rule

WORD = 0xFFFFFFFF
PHILOX_FACTORS, PHILOX_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


@torch.library.custom_op("tcc::take_rows", mutates_args=())
def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    """x[indices], and zeros for an index outside."""
    inside = (indices >= 0) & (indices < len(x))
    return torch.cat([x, torch.zeros_like(x[:1])])[torch.where(inside, indices, len(x))]


take_rows.register_fake(lambda x, indices: x.new_empty(*indices.shape, *x.shape[1:]))
rule("tcc::take_rows")(lambda b, out, x, indices: b.take(b.value(x), b.value(indices), 0))


@torch.library.custom_op("tcc::put_rows", mutates_args=())
def put_rows(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """x after x[indices] = rows. An index outside is dropped."""
    inside = (indices >= 0) & (indices < len(x))
    return x.index_put([indices[inside]], rows[inside])


put_rows.register_fake(lambda x, indices, rows: x.new_empty(x.shape))


@rule("tcc::put_rows")
def lower_put_rows(b: B, out: Tensor, x: Value, indices: Value, rows: Value) -> Value:
    column = b.reshape(b.value(indices), (*indices.shape, *[1] * (out.dim() - 1)))
    return b.like("scatter", b.value(x), column, b.value(rows), dim=0)


@torch.library.custom_op("tcc::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, sinks: Tensor | None, scale: float, softcap: float) -> Tensor:
    """The format's attention. A `softcap` of 0 is none."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    scores = torch.where(seen, softcap * torch.tanh(scores / softcap) if softcap else scores, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(*q.shape[:3], 1)], 3)
    return (torch._safe_softmax(scores, 3)[..., : k.shape[2]] @ v).to(q.dtype)


attend.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]))


@rule("tcc::attend")
def lower_attend(
    b: B, out: Tensor, q: Value, k: Value, v: Value, seen: Value, sinks: Value | None, scale: float, softcap: float
) -> Value:
    attrs = {"scale": scale, "softcap": softcap} if softcap else {"scale": scale}
    q, k, v, seen = map(b.value, (q, k, v, seen))
    return attention.attention(b, q, k, v, seen, False, None if sinks is None else b.value(sinks), **attrs)


@torch.library.custom_op("tcc::exponentials", mutates_args=())
def exponentials(seeds: Tensor, streams: Tensor, count: int) -> Tensor:
    """For each seed and stream, a row of the format's exponential random numbers."""
    key, stream = ([x[:, None] & WORD, x[:, None] >> 32 & WORD] for x in (seeds.long(), streams.long()))
    blocks = torch.arange((count + 3) // 4, device=seeds.device)
    words = [blocks, torch.zeros_like(blocks), *stream]
    for _ in range(10):
        low, high = words[0] * PHILOX_FACTORS[0], words[2] * PHILOX_FACTORS[1]
        words = [x & WORD for x in (high >> 32 ^ words[1] ^ key[0], high, low >> 32 ^ words[3] ^ key[1], low)]
        key = [half + step for half, step in zip(key, PHILOX_STEPS)]
    uniform = (torch.stack(words, 2).flatten(1)[:, :count].float() + 0.5) / 2**32
    return -torch.log1p(-uniform.clamp(max=1 - 2**-24))


exponentials.register_fake(lambda seeds, streams, count: seeds.new_empty(seeds.shape[0], count, dtype=torch.float32))


@rule("tcc::exponentials")
def lower_exponentials(b: B, out: Tensor, seeds: Value, streams: Value, _: int) -> Value:
    columns = [b.reshape(b.value(x, torch.int64), (*x.shape, 1)) for x in (seeds, streams)]
    return b.node("random", columns, out.dtype, out.shape, shape=list(out.shape), distribution="exponential")
