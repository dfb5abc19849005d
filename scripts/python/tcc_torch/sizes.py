"""Dims whose size is given at run time. The rules know only numbers, so one symbolic trace is lowered at a few sizes,
and whatever differs between the graphs becomes a formula."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import Max, Min

from .graph import ExportError, Graph, Value
from .lines import model_line

Buckets = Mapping[str, Sequence[int]]
Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
MOST_BUCKETS = 64
ATTEMPTS = 3  # a size that happens to equal another dim may give another graph
NO_FORMULA = "only sums of products of different sizes can vary at run time"


def expression(x: Any) -> Any:
    return x.node.expr if isinstance(x, Symbolic) else sympy.sympify(x)


def symbolic_parts(node: fx.Node) -> list[Any]:
    """Of its result: the dims, or the number."""
    values = pytree.tree_leaves(node.meta.get("val"))
    parts = [n for x in values for n in (x.shape if isinstance(x, Tensor) else [x])]
    return [expression(n) for n in parts if isinstance(n, Symbolic)]


def find_names(program: ExportedProgram, module: Any, args: Any, kwargs: Any, shapes: Any) -> dict[Any, str]:
    """For each symbol: its Dim's name, or else its argument's and the dim's number."""
    from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path

    dims_of: dict[int, Any] = {}
    combined = _combine_args(module, args, kwargs)
    given = combined if isinstance(shapes, dict) else type(shapes)(combined.values())
    _tree_map_with_path(lambda _, x, dims: dims_of.setdefault(id(x), dims), given, shapes)
    arguments = [
        node for node in program.graph.find_nodes(op="placeholder") if node.name in program.graph_signature.user_inputs
    ]
    tensors = [node for node in arguments if isinstance(node.meta["val"], Tensor)]
    names: dict[Any, str] = {}
    for node, example in zip(tensors, (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))):
        dims = dims_of.get(id(example)) or {}
        for d, size in enumerate(node.meta["val"].shape):
            dim = dims.get(d) if isinstance(dims, dict) else dims[d]
            for symbol in expression(size).free_symbols:
                names.setdefault(symbol, getattr(getattr(dim, "root", dim), "__name__", f"{node.name}_{d}"))
    return names


def usual_buckets(least: int, most: int, count: int) -> list[int]:
    """Each is a quarter of the next, or less if there may be only so many."""
    ratio = max(4, 2 ** math.ceil(math.log2(most) / max(count - 1, 1)))
    return sorted({max(least, -(-most // ratio**i)) for i in range(count)})


class Sizes:
    def __init__(self, program: ExportedProgram, names: dict[Any, str], buckets: Buckets) -> None:
        self.program, self.names = program, names
        if unknown := set(buckets).difference(names.values()):
            raise ExportError(f"'{min(unknown)}' has buckets, but the dynamic dims are {sorted(names.values())}")
        self.ranges, self.buckets = {}, {}
        for symbol, name in names.items():
            bounds = program.range_constraints[symbol]
            least = int(bounds.lower) if bounds.lower > 2 else 1  # PyTorch takes what holds for 2 to hold for 1
            if name not in buckets and not isinstance(bounds.upper, sympy.Integer):
                raise ExportError(f"'{name}' needs a max, or buckets")
            count = int(MOST_BUCKETS ** (1 / len(names)) + 0.01)
            own = list(buckets[name]) if name in buckets else usual_buckets(least, int(bounds.upper), min(count, 8))
            if not own or own != sorted(set(own)) or own[0] < least or own[-1] > bounds.upper:
                raise ExportError(f"the buckets of '{name}' must rise, and lie between {least} and {bounds.upper}")
            self.ranges[name], self.buckets[name] = (least, own[-1]), own
        self.check_program()

    def check_program(self) -> None:
        shapes = None
        for node in self.program.graph.nodes:
            for x in pytree.tree_leaves(node.meta.get("val")):
                shapes = getattr(getattr(x, "fake_mode", None), "shape_env", shapes)
            for part in symbolic_parts(node):
                if not self.is_own(part) or (isinstance(part, sympy.Expr) and self.is_formula(part)):
                    continue
                if shapes and isinstance(part, sympy.Expr) and self.is_formula(self.settled(part, shapes)):
                    continue
                if shapes is None or shapes._maybe_evaluate_static(part, axioms=()) is None:
                    raise ExportError(
                        model_line(node.meta.get("stack_trace") or "").says(f"{self.shown(part)}: {NO_FORMULA}")
                    )
        for guard in shapes.guards if shapes else ():
            if (
                shapes
                and self.is_own(guard.expr)
                and shapes._maybe_evaluate_static(guard.expr, axioms=()) != sympy.true
            ):
                raise ExportError(f"forward takes another way unless {self.shown(guard.expr)}")

    def is_own(self, part: Any) -> bool:
        """Other symbols stand for the data."""
        return bool(part.free_symbols) and part.free_symbols <= self.names.keys()

    def is_formula(self, part: Any) -> bool:
        return bool(part.is_polynomial()) and all(sympy.degree(part, symbol) <= 1 for symbol in part.free_symbols)

    def settled(self, part: Any, shapes: Any) -> Any:
        """Without each min or max that has one winner at all sizes, and so at 1, which PyTorch leaves out."""
        choices = ([(symbol, symbol), (symbol, self.ranges[self.names[symbol]][0])] for symbol in part.free_symbols)
        cases = list(itertools.product(*choices))

        def winner(x: Any) -> Any:
            beats = sympy.Ge if isinstance(x, Max) else sympy.Le
            for a in x.args:
                claims = (beats(a, b).subs(case) for b in x.args for case in cases)
                if all(shapes._maybe_evaluate_static(claim, axioms=()) == sympy.true for claim in claims):
                    return a
            return x

        return part.replace(lambda x: isinstance(x, Max | Min), winner)

    def shown(self, part: Any) -> str:
        return re.sub(r"\w+", lambda word: {str(s): n for s, n in self.names.items()}.get(word[0], word[0]), str(part))

    @contextlib.contextmanager
    def fixed(self, sizes: Sequence[int]) -> Iterator[None]:
        """Gives the program's nodes plain shapes and numbers, and marks those that depend on the sizes."""
        values = dict(zip(self.names, map(sympy.Integer, sizes)))

        def plain(x: Any) -> Any:
            if isinstance(x, Tensor) and any(isinstance(n, Symbolic) for n in x.shape):
                shape, strides = [plain(n) for n in x.shape], [plain(n) for n in x.stride()]
                known = all(isinstance(n, int) for n in shape + strides)
                return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta") if known else x
            if not isinstance(x, Symbolic) or (number := expression(x).xreplace(values)).free_symbols:
                return x
            return x.node.pytype(number)

        saved = {node: node.meta for node in self.program.graph.nodes}
        varying = {node for node in saved if any(map(self.is_own, symbolic_parts(node)))}
        try:
            for node, meta in saved.items():
                node.meta = {**meta, "val": pytree.tree_map(plain, meta.get("val"))}
                node.meta["varies"] = node in varying or not varying.isdisjoint(node.all_input_nodes)
                shape = getattr(meta.get("val"), "shape", ())
                node.meta["varying_dims"] = [d - len(shape) for d, n in enumerate(shape) if isinstance(n, Symbolic)]
            yield
        finally:
            for node, meta in saved.items():
                node.meta = meta

    def probes(self, attempt: int) -> list[tuple[int, ...]]:
        """The corners of a box, and a point far from them that tests the fit."""
        chosen: list[list[int]] = []
        for least, most in self.ranges.values():
            taken, own = {n for other in chosen for n in other}, []
            for share in (0.93, 0.71, 0.37):
                near = int(least + (most - least) * (share - 0.07 * attempt))
                free = [n for n in range(max(near - 20, least, 2), near + 20) if n not in taken and n not in own]
                own.append(min(free, key=lambda n: (n >= most, not sympy.isprime(n), abs(n - near))))
            chosen.append(own)
        return [*itertools.product(*(own[:2] for own in chosen)), tuple(own[2] for own in chosen)]

    def graph(self, lowered: Callable[[], Graph]) -> Graph:
        for attempt in range(ATTEMPTS):
            probes, graphs = self.probes(attempt), []
            for sizes in probes:
                with self.fixed(sizes):
                    graphs.append(lowered())
            try:
                return Fit(list(self.names.values()), probes).merged(graphs, self)
            except ExportError:
                if attempt == ATTEMPTS - 1:
                    raise
        raise AssertionError


class Fit:
    def __init__(self, names: list[str], probes: list[tuple[int, ...]]) -> None:
        self.names, self.probes = names, probes
        self.formulas: dict[tuple[Any, ...], str] = {}

    def formula(self, numbers: tuple[Any, ...]) -> str:
        if numbers not in self.formulas:
            if not all(isinstance(n, int | float) for n in numbers):
                raise ValueError
            symbols, total = [sympy.Symbol(name) for name in self.names], sympy.Integer(0)
            for corner, number in zip(self.probes[:-1], numbers):
                others = (a + b - own for a, b, own in zip(self.probes[0], self.probes[-2], corner))
                total += Fraction(number) * sympy.prod(
                    (s - other) / (own - other) for s, own, other in zip(symbols, corner, others)
                )
            total = sympy.Poly(total, *symbols)
            if total(*self.probes[-1]) != Fraction(numbers[-1]) or not all(term.is_integer for term in total.coeffs()):
                raise ValueError
            self.formulas[numbers] = str(total.as_expr())
        return self.formulas[numbers]

    def joined(self, items: Sequence[Any]) -> Any:
        """What is one item in each graph. Raises ValueError if they have no formula."""
        first = items[0]
        if all(repr(item) == repr(first) for item in items):
            return first
        if isinstance(first, dict) and all(item.keys() == first.keys() for item in items):
            return {key: self.joined([item[key] for item in items]) for key in first}
        if all(isinstance(item, list | tuple) for item in items):
            return [self.joined(parts) for parts in zip(*items, strict=True)]
        return self.formula(tuple(items))

    def message(self, texts: Sequence[str]) -> str:
        words = (
            [int(word) if word.isdecimal() else word for word in re.split(r"(\b[1-9]\d*)", text)] for text in texts
        )
        return "".join(map(str, self.joined(list(words))))

    def merged(self, graphs: list[Graph], sizes: Sizes) -> Graph:
        graph = graphs[0]
        lists = [each.inputs + list(filter(each.live_values().__contains__, each.nodes)) for each in graphs]
        places: dict[Any, list[int]] = {x: [place] for values in lists for place, x in enumerate(values)}
        taken = {x.name for x in lists[0]} | {*self.names, *graph.mesh}
        free_names = (f"size_{i}" for i in itertools.count(1) if f"size_{i}" not in taken)
        named: dict[str, str] = {}  # an operand can be a dim, but no formula
        changes = []
        for alike in itertools.zip_longest(*lists):
            x = next(filter(None, alike))
            try:
                if len({each and (each.op, repr([places.get(arg) for arg in each.args])) for each in alike}) > 1:
                    raise ValueError
                attrs = self.joined([each.attrs | ({"shape": each.shape} if x.op == "input" else {}) for each in alike])
                args = [
                    own[0] if isinstance(own[0], Value) else self.joined(own)
                    for own in zip(*(each.args for each in alike))
                ]
                changes.append(
                    (
                        x,
                        attrs,
                        [
                            named.setdefault(a, named.get(a) or next(free_names)) if isinstance(a, str) else a
                            for a in args
                        ],
                    )
                )
                if x in graph.checks:
                    graph.checks[x] = self.message([each.checks[own] for each, own in zip(graphs, alike)])
            except ValueError:
                raise ExportError(
                    f"'{x.name}' depends on {' or '.join(self.names)} in a way that has no formula; {NO_FORMULA}"
                ) from None
        for x, attrs, args in changes:
            x.attrs, x.args = attrs, tuple(args)
        graph.dims = {name: {"buckets": own} for name, own in sizes.buckets.items()} | {
            name: text for text, name in named.items()
        }
        for name, (least, _) in sizes.ranges.items():
            if least > 1:
                size = Value(next(free_names), "constant", (), {"value": name, "dtype": "i64"}, torch.int64, ())
                graph.nodes += [size, Value(next(free_names), "ge", (size, least), {}, torch.bool, ())]
                graph.checks[graph.nodes[-1]] = f"'{name}' must be at least {least}"
        return graph
