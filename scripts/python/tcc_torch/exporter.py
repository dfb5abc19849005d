"""Walks torch.export's program. What is known already is computed on the spot; the rest goes through the ops' rules."""

import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from . import ops  # noqa: F401
from .graph import DTYPES, NOTHING, ExportError, Graph, Value
from .lines import model_line
from .lowering import RULES, Lowering, op_name
from .memory import find_overlap
from .names import find_checkpoint, tensor_names, unwrapped
from .plan import apply_plan, apply_shardings, own_plan
from .scalars import FROM_DATA, Scalar
from .trace import ADVICE, Trace, functional

# Odd, so that the seed takes every value before it repeats, and far from the difference between two seeds of a user's.
SEED_STEP = 0x61C8864680B583EB


def refusal(node: fx.Node, reason: str) -> ExportError:
    return ExportError(model_line(node.meta.get("stack_trace") or "").says(reason))


def with_plain_dicts(tree: Any) -> Any:
    """Some libraries' classes of results do not tell pytree their keys."""

    def is_special(x: Any) -> bool:
        return isinstance(x, dict) and type(x) is not dict

    return pytree.tree_map(lambda x: with_plain_dicts(dict(x)) if is_special(x) else x, tree, is_leaf=is_special)


class Walk:
    def __init__(self, trace: Trace, names: dict[int, str]) -> None:
        module, self.trace, self.graph, self.names = trace.module, trace, Graph("", {}), names
        self.builder = Lowering(self.graph)
        self.module_names = {id(m): name for name, m in unwrapped(module).named_modules()}
        self.modules = dict(module.named_modules(remove_duplicate=False))
        self.weights: dict[int, Value] = {}  # by the id of the module's tensor
        self.results: dict[int, Value] = {}  # by the id of a submodule: the last value that it made

    def run(self, graph: fx.Graph, values: dict[fx.Node, Any]) -> list[Any]:
        """`values` begins with the placeholders'."""
        for node in graph.nodes:
            if node.op == "get_attr":
                raise refusal(next(iter(node.users), node), "tcc cannot express control flow or a nested graph")
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "call_function":
                stack = [id(self.modules.get(path)) for path, _ in node.meta.get("nn_module_stack", {}).values()]
                self.builder.scope = self.module_names.get(stack[-1], "") if stack else ""
                self.builder.stack = node.meta.get("stack_trace") or ""
                try:
                    values[node] = self.builder.call(node, args, kwargs)
                except Exception as error:  # also from a rule that does not take this form of its op
                    raise refusal(node, f"{node.target}: {error}".partition("\n")[0]) from error
                if isinstance(values[node], Value):
                    self.results.update(dict.fromkeys(stack, values[node]))
        for node in graph.output_node().all_input_nodes:
            if isinstance(result := values[node], Scalar):
                raise refusal(node, FROM_DATA)
            if getattr(result, "dtype", torch.bool) not in DTYPES and all(result.shape):
                raise refusal(node, f"an output cannot be {result.dtype}")
        return list(args[0])

    def own_tensor(self, target: str, tensor: Tensor, is_state: bool) -> Value | Tensor:
        """What the checkpoint lacks and nothing writes, such as inv_freq, is folded."""
        if not tensor.numel() or (id(tensor) not in self.names and not is_state and not tensor.is_meta):
            return torch.empty(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.detach().cpu()
        if id(tensor) not in self.weights:
            value = self.weights[id(tensor)] = self.builder.input(self.names.get(id(tensor), target), tensor)
            self.graph.tensors[value.name] = tensor
        return self.weights[id(tensor)]

    def argument(self, name: str, example: Tensor) -> Value | Tensor:
        if example.numel():
            return self.builder.input(name, example)
        self.graph.empty_inputs[name] = list(example.shape)
        return torch.empty(example.shape, dtype=example.dtype)

    def result(self, name: str, x: Value | Tensor) -> None:
        if all(x.shape):
            self.builder.output(name, self.builder.value(x))
        else:
            place = len(self.graph.outputs) + len(self.graph.empty_outputs)
            self.graph.empty_outputs[name] = (list(x.shape), str(x.dtype).removeprefix("torch."), place)

    def advance_seed(self, seed: Value) -> None:
        self.weights[id(seed)], self.builder.scope = seed, ""
        self.graph.tensors[seed.name] = torch.tensor(0)
        if seed in self.graph.live_values():
            if self.trace.real.saw_seeding:
                raise ExportError("forward seeds PyTorch's generator; the graph's input 'seed' takes its place")
            self.builder.output(f"{seed.name}.next", self.builder.elementwise("add", seed, SEED_STEP), alias=seed.name)

    def add_inputs(self, program: ExportedProgram) -> dict[fx.Node, Any]:
        written = {spec.target for spec in program.graph_signature.output_specs}
        own = {**program.constants, **self.trace.tensors}
        placeholders = list(zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")))
        used = [
            (s.target, own[s.target], s.target in written)
            for s, n in placeholders
            if isinstance(own.get(s.target), Tensor) and (n.users or s.target in written)
        ]
        if pair := find_overlap(used):
            raise ExportError("forward writes '{}', which shares its memory with '{}'".format(*pair))
        for target, tensor, is_written in used:
            if is_written and tensor.untyped_storage() in self.trace.real.frozen:
                raise ExportError(f"forward writes '{target}', and also takes a Python number from it")
        is_state = {id(tensor): is_written for _, tensor, is_written in used}
        sources: dict[fx.Node, Any] = {}
        for spec, node in placeholders:
            example = node.meta.get("val")
            if spec.target is None:
                sources[node] = self.argument(node.name, example) if isinstance(example, Tensor) else example
            elif id(own[spec.target]) in is_state:
                sources[node] = self.own_tensor(spec.target, own[spec.target], is_state[id(own[spec.target])])
            else:  # such as a generator, which the op that takes it refuses
                sources[node] = own[spec.target]
        return sources

    def convert(self, program: ExportedProgram) -> None:
        sources, signature = self.add_inputs(program), program.graph_signature
        results = list(zip(signature.output_specs, self.run(program.graph, dict(sources))))
        returned = [result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]
        for path, index in pytree.tree_flatten_with_path(
            with_plain_dicts(pytree.tree_unflatten(range(len(returned)), program.call_spec.out_spec))
        )[0]:
            name = ".".join(re.findall(r"\w+", pytree.keystr(path)))
            if isinstance(returned[index], Value | Tensor):
                name = name if name[:1].isalpha() else f"output.{name}".rstrip(".")
                self.result(name, returned[index])
        placeholders = zip(signature.input_specs, program.graph.find_nodes(op="placeholder"))
        by_target = {(spec.target is None, spec.target or node.name): node for spec, node in placeholders}
        for spec, result in results:
            if spec.target is not None:
                old = sources[by_target[spec.kind == OutputKind.USER_INPUT_MUTATION, spec.target]]
                if isinstance(old, Value):
                    self.builder.output(f"{old.name}.next", self.builder.value(result, old.dtype), alias=old.name)
        if self.builder.seed:
            self.advance_seed(self.builder.seed)
        if not self.graph.outputs:
            if not self.graph.empty_outputs:
                raise ExportError("forward returns no tensor, and writes none")
            self.builder.output(NOTHING, self.builder.value(False))
        live = self.graph.live_values()
        for name in [
            x.name for x in self.weights.values() if x not in live and f"{x.name}.next" not in self.graph.outputs
        ]:
            del self.graph.tensors[name]
            self.graph.inputs = [x for x in self.graph.inputs if x.name != name]

    def add_gradients(self) -> None:
        outputs = self.graph.outputs
        loss, _ = outputs.get("loss") or next(iter(outputs.values()))
        if loss.shape or not loss.dtype.is_floating_point:
            raise ExportError("gradients need a scalar output: the one called 'loss', or else the first")
        self.builder.scope = ""
        for x in self.graph.inputs:
            if x.name in self.graph.tensors and self.graph.tensors[x.name].requires_grad:
                self.builder.output(f"{x.name}.grad", self.builder.node("grad", [loss, x], x.dtype, x.shape), **x.attrs)


def walked(trace: Trace, names: dict[int, str]) -> Walk:
    program, walk = functional(trace.program, lambda op: op_name(op) not in RULES), Walk(trace, names)
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):  # for what is folded
        walk.convert(program)
    return walk


def check_later_calls(first: Walk, changed: Trace, second: Trace, names: dict[int, str]) -> None:
    """Forward may keep a table that it has made, or a result for its caller, if each call still does the same."""
    for path, old, new, _ in second.changes:
        if not second.is_only_result(old, new):
            raise ExportError(f"forward changes {path} in every call; {ADVICE}")
    if not first.graph.computes_like(walked(second, names).graph):
        paths = ", ".join(change.path for change in changed.changes[:5])
        raise ExportError(f"forward sets {paths}, and its next call would compute something else; {ADVICE}")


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
    call = (module, args, dict(kwargs or {}), gradients)
    trace = Trace(*call)
    walk = walked(trace, names)
    if trace.changes:
        check_later_calls(walk, trace, Trace(*call, second=True), names)
    graph = walk.graph
    graph.name, graph.mesh, graph.checkpoint = name, dict(mesh or {}), path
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
