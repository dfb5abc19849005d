"""From one ATen op to nodes. An op whose arguments are all known is computed on the spot. Any other takes its rule from
`ops`, or else PyTorch's decomposition, whose ops are lowered in turn."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from .constants import FoldingBuilder
from .graph import ExportError, Graph, Value
from .scalars import FROM_DATA, ITEM, Scalar, on_scalars

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By an op's name. A rule takes the Lowering, a tensor of the result's type, and the op's own arguments, in which a
tensor is a Value or a known Tensor. It may return NotImplemented, to leave some forms to PyTorch."""
COMPLEX_RULES: dict[str, Rule] = {}
"""The same, for ops with a complex argument or result."""
# What PyTorch leaves in these would differ from one export to the next.
UNSET = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


def op_name(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return str(target.name())
    schema = getattr(target, "_schema", None)
    return str(schema.name.removeprefix("aten::")) if schema else ""


@functools.cache
def core_decompositions() -> dict[Any, Callable[..., Any]]:
    """Down to core ATen."""
    table = torch.export.default_decompositions().materialize()
    # Its decomposition returns the weights where the op returns their logsumexp.
    wrong = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return {op: how for op, how in table.items() if op != wrong}


def decomposition(op: Any) -> Callable[..., Any] | None:
    """Many core ops have one too, often into `prims`, each of which stands for an ATen op."""
    if op_name(op) == "_scaled_dot_product_flash_attention_for_cpu":
        return None
    found = core_decompositions().get(op) or torch._decomp.decomposition_table.get(op) or getattr(op, "impl_aten", None)
    return found or (op.decompose if op_name(op) and op._can_decompose() else None)


def is_tensor(x: Any) -> bool:
    return isinstance(x, Value | Tensor)


def type_of(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [type_of(part) for part in x]
    return None if x is None else (x.dtype, list(x.shape))


def fits(result: Any, expected: Any) -> bool:
    """A rule may give None for a result that nothing uses."""
    if isinstance(result, list | tuple):
        return len(result) == len(expected) and all(x is None or fits(x, y) for x, y in zip(result, expected))
    return bool(type_of(result) == type_of(expected))


def on_cpu(tree: Any) -> Any:
    return pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), tree)


def trace_function(function: Callable[..., Any], leaves: list[Any], form: pytree.TreeSpec) -> tuple[Any, Any]:
    """A graph from the tensors among the leaves to the leaves of the result, and the result's form."""
    result_forms = []

    def of_tensors(*tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if is_tensor(x) else x for x in leaves], form)
        result = function(*(list(x) if isinstance(x, list) else x for x in args), **kwargs)  # fx's lists are frozen
        results, result_form = pytree.tree_flatten(list(result) if isinstance(result, tuple) else result)
        result_forms.append(result_form)
        return results

    fake_mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    with torch.inference_mode(False), _ignore_backend_decomps(), fake_mode:
        fakes = [torch.empty(x.shape, dtype=x.dtype) for x in leaves if is_tensor(x)]
        functional = dispatch_functionalize(of_tensors, FunctionalTensorMode())
        # Without a table of decompositions, make_fx drops `detach`.
        return make_fx(functional, {}, tracing_mode="fake")(*fakes), result_forms[0]


class Lowering(FoldingBuilder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.traces: dict[Any, tuple[Any, Any]] = {}  # so that a model's layers share them
        self.active: set[Any] = set()
        self.seed: Value | None = None
        self.draws = 0
        self.varies = False  # the op in hand depends on a size at run time, so what it makes cannot be folded
        self.varying_dims: Sequence[int] = ()  # of its result, counted from the end

    def random(self, distribution: str, shape: Sequence[int]) -> Value:
        """The stream is a list, and so lies in memory: as a number it would give each layer a kernel of its own."""
        self.seed = self.seed or self.input("seed", torch.tensor(0))
        stream = self.reshape(self.filled([self.draws], torch.int64, [1]), [])
        self.draws += 1
        dtype = torch.int64 if distribution == "bits" else torch.float32
        return self.node("random", [self.seed, stream], dtype, shape, shape=list(shape), distribution=distribution)

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if target is operator.getitem:
            return args[0][args[1]]
        if op_name(target) == "_assert_tensor_metadata":
            return None
        if isinstance(target, torch._ops.HigherOrderOperator):
            if op_name(target) not in RULES:
                raise ExportError("tcc cannot express control flow or a nested graph")
            return self.lower(node, args, kwargs)
        if self.varies and isinstance(node.meta.get("val"), int | float):
            return node.meta["val"]
        given = pytree.tree_leaves((args, kwargs))
        if any(isinstance(x, Scalar) for x in given) or (target in ITEM and isinstance(args[0], Value)):
            return on_scalars(self, target, args)
        is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        cannot_fold = is_random or (self.varies and isinstance(node.meta.get("val"), Tensor))
        if cannot_fold or op_name(target) in UNSET or any(isinstance(x, Value) for x in given):
            return self.lower(node, args, kwargs)
        if "as_strided" in op_name(target) and args[0].stride() != node.all_input_nodes[0].meta["val"].stride():
            return self.lower(node, args, kwargs)  # what a rule has folded need not lie as it would in PyTorch
        known_args, known_kwargs = on_cpu((args, kwargs))
        result = target(*known_args, **known_kwargs)
        if isinstance(result, Tensor) and not any(result is arg for arg in args):
            self.recipes[id(result)] = (result, lambda: self.lower(node, args, kwargs))
        return result

    def lower(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, expected = node.target, node.meta.get("val")
        results = pytree.tree_leaves(expected) if expected is not None else []
        if not all(
            isinstance(x, Tensor) and all(isinstance(n, int) for n in x.shape) for x in results if x is not None
        ):
            raise ExportError(FROM_DATA)
        if results and not any(x is None or x.numel() for x in results):
            return pytree.tree_map(lambda x: torch.empty(x.shape, dtype=x.dtype), expected)
        given = pytree.tree_leaves((args, kwargs, results), is_leaf=lambda x: hasattr(x, "dtype"))
        is_complex = any(hasattr(x, "dtype") and x.dtype.is_complex for x in given)
        rule = (COMPLEX_RULES if is_complex else RULES).get(op_name(target))
        self.node_in_hand = node
        result = rule(self, expected, *args, **kwargs) if rule else NotImplemented
        if result is NotImplemented:
            if is_complex or not (decomposed := decomposition(target)):
                raise ExportError(f"tcc cannot express {'a complex ' * is_complex}{op_name(target) or 'it'}")
            result = self.traced(decomposed, *args, **kwargs)
        if expected is not None and not fits(result, expected):
            raise ExportError(f"tcc cannot express it: it would give {type_of(result)}, not {type_of(expected)}")
        return result

    def traced(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What a function of PyTorch tensors gives for these arguments."""
        leaves, form = pytree.tree_flatten(on_cpu((args, kwargs)))
        key = (function, str(form), repr([type_of(x) if is_tensor(x) else x for x in leaves]))
        if key in self.active:  # an op and its `prims` may each stand for the other
            raise ExportError("tcc cannot express it")
        if key not in self.traces:
            self.traces[key] = trace_function(function, leaves, form)
        module, result_form = self.traces[key]
        values = dict(zip(module.graph.find_nodes(op="placeholder"), filter(is_tensor, leaves)))
        self.active.add(key)
        try:
            for node in module.graph.nodes:
                operands, keys = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "get_attr":
                    values[node] = getattr(module, node.target)
                elif node.op == "call_function":
                    values[node] = self.call(node, operands, keys)
        finally:
            self.active.remove(key)
        return pytree.tree_unflatten(operands[0], result_form)
