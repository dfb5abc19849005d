"""Complex numbers within a graph, as pairs of real tensors. Rotary embeddings are often written so."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..lowering import COMPLEX_RULES
from .rules import B


@dataclasses.dataclass
class Pair:
    real: Any
    imag: Any

    @property
    def dtype(self) -> Any:
        return self.real.dtype.to_complex()

    @property
    def shape(self) -> Any:
        return self.real.shape


pytree.register_pytree_node(Pair, lambda z: ([z.real, z.imag], None), lambda parts, _: Pair(*parts))


def known_pair(x: Any) -> Any:
    if isinstance(x, Tensor) and x.is_complex():
        return Pair(x.real, x.resolve_conj().imag)
    return Pair(x.real, x.imag) if isinstance(x, complex) else x


def on_pairs(names: str, function: Callable[..., Any]) -> None:
    def lowered(b: B, out: Tensor, *args: Any, **keys: Any) -> Any:
        return b.traced(function, *pytree.tree_map(known_pair, args), **keys)

    COMPLEX_RULES.update(dict.fromkeys(names.split(), lowered))


def paired(x: Any) -> Pair:
    return x if isinstance(x, Pair) else Pair(x, torch.zeros_like(x) if isinstance(x, Tensor) else 0)


def on_each_part(op: Any, *args: Any, **keys: Any) -> Any:
    def part(name: str) -> Any:
        own = pytree.tree_map_only(Pair, lambda z: getattr(z, name), args, is_leaf=lambda z: isinstance(z, Pair))
        return op(*own, **keys)

    return pytree.tree_map(Pair, part("real"), part("imag"))


def converted(z: Any, *args: Any, **keys: Any) -> Any:
    dtypes = [getattr(x, "dtype", x) for x in (*args, keys.get("dtype"))]
    dtype = next((dtype for dtype in dtypes if isinstance(dtype, torch.dtype)), z.dtype)
    if dtype.is_complex:
        return on_each_part(Tensor.to, paired(z), dtype.to_real())
    return (z.real != 0) | (z.imag != 0) if dtype == torch.bool else z.real.to(dtype)


def product(x: Any, y: Any, multiply: Any = torch.mul) -> Any:
    if not isinstance(x, Pair) or not isinstance(y, Pair):
        return on_each_part(multiply, x, y)
    real = multiply(x.real, y.real) - multiply(x.imag, y.imag)
    return Pair(real, multiply(x.real, y.imag) + multiply(x.imag, y.real))


def magnitude(z: Pair) -> Tensor:
    return torch.hypot(z.real, z.imag)


def quotient(x: Any, y: Any) -> Any:
    if not isinstance(y, Pair):
        return on_each_part(torch.div, x, y)
    size = magnitude(on_each_part(torch.as_tensor, y))
    return on_each_part(torch.div, product(x, Pair(y.real / size, -y.imag / size)), size)


def polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


MOVES = "view _unsafe_view reshape flatten squeeze unsqueeze expand permute transpose t slice select split flip repeat"
for name in f"{MOVES} split_with_sizes clone contiguous alias detach index index_select gather neg sum mean".split():
    on_pairs(name, functools.partial(on_each_part, getattr(torch.ops.aten, name)))
on_pairs("cat", lambda zs, dim=0: on_each_part(torch.cat, list(map(paired, zs)), dim))
on_pairs("add", lambda x, y, alpha=1: on_each_part(torch.add, paired(x), paired(y), alpha=alpha))
on_pairs("sub", lambda x, y, alpha=1: on_each_part(torch.sub, paired(x), paired(y), alpha=alpha))
on_pairs("where", lambda condition, x, y: on_each_part(torch.where, condition, paired(x), paired(y)))
on_pairs("mul", product)
on_pairs("matmul mm bmm", functools.partial(product, multiply=torch.matmul))
on_pairs("div", quotient)
on_pairs("_to_copy to type_as", converted)
on_pairs("complex", lambda real, imag: Pair(*torch.broadcast_tensors(real, imag)))
on_pairs("polar", polar)
on_pairs("exp", lambda z: polar(z.real.exp(), z.imag))
on_pairs("view_as_complex", lambda x: Pair(x[..., 0], x[..., 1]))
on_pairs("view_as_real", lambda z: torch.stack([z.real, z.imag], -1))
on_pairs("real", lambda z: z.real)
on_pairs("imag", lambda z: z.imag)
on_pairs("conj _conj conj_physical", lambda z: Pair(z.real, -z.imag))
on_pairs("resolve_conj resolve_neg", lambda z: z)
on_pairs("abs", magnitude)
on_pairs("angle", lambda z: torch.atan2(z.imag, z.real))
