"""Walks torch.export's program. What is known already is computed on the spot; the rest goes through the ops' rules."""

import operator
import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .constants import FoldingBuilder
from .graph import ExportError, Graph, Value
from .names import find_checkpoint, tensor_names, unwrapped
from .ops import RULES
from .plan import apply_plan, apply_shardings, own_plan
from .writes import base_of, is_write, op_name, root_of, written_back, written_roots


class UnsupportedOp(ExportError):
    def __init__(self, node: fx.Node, reason: str) -> None:
        frames = re.findall(r'File "(.*)", line (\d+).*\n\s*(.*)', node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)] or frames
        super().__init__("{}:{}: {reason}\n    {}".format(*own[-1], reason=reason) if own else reason)
        self.target = node.target


class Walk:
    def __init__(self, module: nn.Module, graph: Graph, names: dict[int, str]) -> None:
        self.module, self.graph, self.names = module, graph, names
        self.builder = FoldingBuilder(graph)
        self.builder.recipes = {}
        self.module_names = {id(m): name for name, m in unwrapped(module).named_modules()}
        self.modules = dict(module.named_modules(remove_duplicate=False))
        self.weights: dict[int, Value] = {}  # by the id of the module's tensor
        self.results: dict[int, Value] = {}  # by the id of a submodule: the last value that it made

    def lower(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        name = op_name(node).removesuffix("_") if is_write(node) else op_name(node)
        if name not in RULES:
            raise UnsupportedOp(node, f"tcc cannot express {node.target}")
        try:
            return RULES[name](self.builder, node.meta["val"], *args, **kwargs)
        except (ExportError, TypeError) as error:
            raise UnsupportedOp(node, f"{node.target}: {error}") from error

    def call(self, node: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(node.target, "__name__", "")
        if name.startswith(("_assert", "sym_constrain")):
            return None
        if name == "wrap_with_set_grad_enabled":
            results = self.run_inner(args[1], args[2:])
            frozen = [not args[0] and isinstance(x, Value) and x.dtype.is_floating_point for x in results]
            return [self.builder.like("stop_gradient", x) if stop else x for x, stop in zip(results, frozen)]
        if name == "wrap_with_autocast" and not args[2]:
            return self.run_inner(args[4], args[5:])
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        known = not random and not any(isinstance(leaf, Value) for leaf in pytree.tree_leaves((args, kwargs)))
        if node.target is operator.getitem:
            return args[0][args[1]]
        if not known:
            return self.lower(node, args, kwargs)
        on_cpu = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        if is_write(node):
            return node.target(args[0].clone(), *on_cpu[0][1:], **on_cpu[1])
        result = node.target(*on_cpu[0], **on_cpu[1])
        if isinstance(result, Tensor) and not any(result is arg for arg in args):
            self.builder.recipes[id(result)] = (result, lambda: self.lower(node, args, kwargs))
        return result

    def write(self, node: fx.Node, values: dict[fx.Node, Any]) -> None:
        """Carries a write down to the memory's owner, and up again to every view of it."""
        view = node
        while base := base_of(view):
            try:
                values[base], view = written_back(self.builder, view, values[base], values[view]), base
            except ExportError as error:
                raise UnsupportedOp(node, str(error)) from error
        changed = [view]
        for base in changed:
            for user in (user for user in base.users if user in values and base_of(user) is base):
                args, kwargs = fx.node.map_arg((user.args, user.kwargs), values.__getitem__)
                values[user] = values[base] if is_write(user) else self.call(user, args, kwargs)
                changed.append(user)

    def run(self, program: fx.GraphModule, values: dict[fx.Node, Any]) -> list[Any]:
        """`values` begins with the placeholders', and ends with what they hold after any writes."""
        for node in program.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = getattr(program, node.target)
            elif node.op == "call_function":
                stack = [id(self.modules.get(path)) for path, _ in node.meta.get("nn_module_stack", {}).values()]
                self.builder.scope = self.module_names.get(stack[-1], "") if stack else ""
                values[node] = self.call(node, args, kwargs)
                if is_write(node):
                    self.write(node, values)
                if isinstance(values[node], Value):
                    self.results.update(dict.fromkeys(stack, values[node]))
        return list(pytree.tree_leaves(args))

    def run_inner(self, program: fx.GraphModule, arguments: Any) -> list[Any]:
        for node in program.graph.nodes:
            if is_write(node) and root_of(node).op == "placeholder":
                raise UnsupportedOp(node, "tcc cannot express a write to an outer tensor under no_grad or autocast")
        return self.run(program, dict(zip(program.graph.find_nodes(op="placeholder"), arguments)))

    def own_tensor(self, target: str, tensor: Tensor, is_state: bool) -> Value | Tensor:
        """What the checkpoint lacks and nothing writes, such as inv_freq, is folded."""
        if id(tensor) not in self.names and not is_state and not tensor.is_meta:
            return tensor.detach().cpu()
        if id(tensor) not in self.weights:
            value = self.weights[id(tensor)] = self.builder.input(self.names.get(id(tensor), target), tensor)
            self.graph.tensors[value.name] = tensor
        return self.weights[id(tensor)]

    def convert(self, program: ExportedProgram) -> None:
        written = written_roots(program.graph)
        own = {**program.constants, **self.module.state_dict(keep_vars=True)}
        sources: dict[fx.Node, Any] = {}
        for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
            example = node.meta["val"]
            if spec.target is not None:
                sources[node] = self.own_tensor(spec.target, own[spec.target], node in written)
            else:
                sources[node] = self.builder.input(node.name, example) if isinstance(example, Tensor) else example
        values = dict(sources)
        returned = self.run(program.graph_module, values)
        for path, index in pytree.tree_flatten_with_path(
            pytree.tree_unflatten(range(len(returned)), program.call_spec.out_spec)
        )[0]:
            name = ".".join(re.findall(r"\w+", pytree.keystr(path)))
            if isinstance(returned[index], Value | Tensor):
                name = name if name[:1].isalpha() else f"output.{name}".rstrip(".")
                self.graph.outputs[name] = (self.builder.value(returned[index]), {})
        for node, old in sources.items():
            if node in written:
                self.graph.outputs[f"{old.name}.next"] = (self.builder.value(values[node]), {"alias": old.name})
        live = self.graph.live_values()
        for name in [
            x.name for x in self.weights.values() if x not in live and f"{x.name}.next" not in self.graph.outputs
        ]:
            del self.graph.tensors[name]
            self.graph.inputs = [x for x in self.graph.inputs if x.name != name]

    def add_gradients(self) -> None:
        outputs = self.graph.outputs
        loss, _ = outputs.get("loss") or next(iter(outputs.values()))
        if loss.shape:
            raise ExportError("gradients need a scalar output: the one called 'loss', or else the first")
        self.builder.scope = ""
        for x in self.graph.inputs:
            if x.name in self.graph.tensors and self.graph.tensors[x.name].requires_grad:
                outputs[f"{x.name}.grad"] = (self.builder.node("grad", [loss, x], x.dtype, x.shape), dict(x.attrs))


def export(
    module: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str = "model",
    mesh: Mapping[str, int] | None = None,
    plan: Mapping[str, Any] | None = None,
    shardings: Mapping[str, Any] | None = None,
    gradients: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Graph:
    """The graph of `module(*args, **kwargs)`, at the shapes of those arguments.

    `plan` maps patterns of module names to colwise, rowwise or sequence_parallel, over the mesh's axis "tp" or else
    its last. It defaults to the model's own. `shardings` maps patterns of input and output names to shardings in the
    graph format. `gradients` adds an output NAME.grad for each parameter. Inputs take the names that they have in
    `checkpoint`, which defaults to the file that a Hugging Face model came from.
    """
    model = unwrapped(module)
    path = pathlib.Path(checkpoint) if checkpoint else find_checkpoint(model)
    names = {**tensor_names(module, path), **tensor_names(model, path)}
    # torch.export takes one tensor that is given twice, as ids and as labels, for one input.
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, dict(kwargs or {})))
    with torch.set_grad_enabled(gradients):
        program = torch.export.export(module, args, kwargs)
    decompositions = torch.export.default_decompositions().materialize()
    while True:
        walk = Walk(module, Graph(name, dict(mesh or {}), checkpoint=path), names)
        try:
            walk.convert(program)
            break
        except UnsupportedOp as error:  # PyTorch may know how to say it in simpler ops
            if error.target not in decompositions or any(
                root.op == "placeholder" for root in written_roots(program.graph)
            ):
                raise
            program = program.run_decompositions({error.target: decompositions.pop(error.target)})

    graph = walk.graph
    unmatched = []
    if mesh:
        axis = "tp" if "tp" in mesh else list(mesh)[-1]
        unmatched = apply_plan(own_plan(model) if plan is None else plan, axis, model, walk.weights, walk.results)
    unmatched = (unmatched if plan else []) + apply_shardings(shardings or {}, graph)
    if unmatched:
        raise ExportError(f"nothing matches {', '.join(map(repr, unmatched))}")
    if gradients:
        walk.add_gradients()
    return graph
