"""flex_attention. It stays whole if its score_mod is a scale, a soft cap and addends."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .attention import LARGEST_HEAD, attention, repeated
from .rules import B, rule
from .spelt_attention import Term, mask_of, products_in

NO_BLOCKS = 1 << 30  # the block size of the mask that stands for none


def at_each_score(function: Callable[..., Tensor], shape: list[int], scores: list[Tensor], rest: Any) -> Tensor:
    """function(*scores, batch, head, query, key, *rest), which takes scalars."""
    for dim in reversed(range(4)):
        dims = (*[0] * len(scores), *(0 if d == dim else None for d in range(4)), *[None] * len(rest))
        function = torch.vmap(function, dims)
    return function(*scores, *(torch.arange(n, dtype=torch.int32) for n in shape), *rest)


def in_blocks(counts: Tensor, columns: Tensor, sizes: list[int], queries: int, keys: int) -> Tensor:
    """Whether each score lies in a block that its row lists."""
    listed = torch.arange(columns.shape[3]) < counts[..., None]
    dense = ((columns[..., None] == torch.arange(math.ceil(keys / sizes[1]))) & listed[..., None]).any(3)
    return dense[:, :, torch.arange(queries) // sizes[0]][..., torch.arange(keys) // sizes[1]]


def seen_by(b: B, shape: list[int], blocks: Any, rest: Any) -> Any:
    """mask_mod decides, within the listed blocks. Where those hide nothing more, it alone shows the mask's form."""
    seen = alone = b.traced(partial(at_each_score, blocks[-1]), shape, [], rest)
    if blocks[-2] == NO_BLOCKS:
        return seen
    for counts, columns, combine in ((*blocks[2:4], torch.logical_and), (*blocks[4:6], torch.logical_or)):
        if counts is not None:
            seen = b.traced(combine, seen, b.traced(in_blocks, counts, columns, list(blocks[-3:-1]), *shape[2:]))
    return alone if isinstance(seen, Tensor) and isinstance(alone, Tensor) and bool((seen == alone).all()) else seen


def spelled_out(scores: Tensor, seen: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and in base 2 each row's logsumexp and maximum."""
    scores = torch.where(seen, scores, -math.inf)
    result = torch._safe_softmax(scores, -1).to(v.dtype) @ v
    return result, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


@rule("flex_attention")
def flex(b: B, out: Any, q: Any, k: Any, v: Any, change: Any, blocks: Any, scale: float, _: Any, *rest: Any) -> Any:
    q, k, v = (b.value(x) for x in (q, k, v))
    shape, (of_scores, of_mask) = [*q.shape[:3], k.shape[2]], (*rest, (), ())[:2]
    keys, values = (b.expand(repeated(b, x, shape[1]), (*shape[:2], *x.shape[2:])) for x in (k, v))
    products = b.node("matmul", [q, b.transpose(keys, [0, 1, 3, 2])], torch.float32, shape, dtype="f32")
    scores = b.value(
        b.traced(partial(at_each_score, change), shape, [b.elementwise("mul", products, scale)], of_scores)
    )
    seen = b.value(seen_by(b, shape, blocks, of_mask))
    result, *statistics = b.traced(spelled_out, b.cast(scores, torch.float32), seen, values)
    found = products_in(b, scores)
    if found and found.products is products and max(q.shape[3], v.shape[3]) <= LARGEST_HEAD:
        mask = mask_of(b, found._replace(seen=(*found.seen, Term(seen, q.shape[:2]))), q.shape[:2])
        result = attention(b, q, k, v, mask, False, None, **found.attrs)
    return [result, *(x if like.numel() else None for x, like in zip(statistics, out[1:]))]
