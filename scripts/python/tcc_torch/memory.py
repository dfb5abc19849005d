"""Which tensors share memory."""

from collections.abc import Iterable

import torch
from torch import Tensor


def identity(x: Tensor) -> object:
    """Equal for tensors that are the same elements of the same memory."""
    x = getattr(x, "_local_tensor", x)  # of a DTensor
    return x.data_ptr(), x.dtype, x.shape, x.stride()


def span(x: Tensor) -> tuple[int, int]:
    """The addresses of the first byte, and of the one after the last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def may_overlap(x: Tensor) -> bool:
    """False if each stride steps over all that the smaller ones reach."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def share_a_byte(a: Tensor, b: Tensor) -> bool:
    """Exact also for views that interleave, such as the keys and the values of one cache."""
    starts, ends = zip(span(a), span(b))
    marks = torch.zeros(max(ends) - min(starts), dtype=torch.bool)
    of_a, of_b = (
        marks.as_strided((*x.shape, x.itemsize), (*(s * x.itemsize for s in x.stride()), 1), start - min(starts))
        for x, start in zip((a, b), starts)
    )
    of_a.fill_(True)
    return bool(of_b.any())


def find_overlap(tensors: Iterable[tuple[str, Tensor, bool]]) -> tuple[str, str] | None:
    """Takes names, tensors and whether each is written. Names a written one, and another that shares its memory."""
    placed = [(*span(x), name, x, written) for name, x, written in tensors if x.numel() and not x.is_meta]
    reaching: list[tuple[int, str, Tensor, bool]] = []
    for start, end, name, x, written in sorted(placed, key=lambda item: item[0]):
        reaching = [item for item in reaching if item[0] > start]
        for _, other_name, other, other_written in reaching:
            if (written or other_written) and share_a_byte(x, other):
                return (name, other_name) if written else (other_name, name)
        reaching.append((end, name, x, written))
    return None
