"""Walks torch.export's program. What is known already is computed on the spot; the rest goes through the ops' rules."""

import fnmatch
import os
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from . import ops  # noqa: F401
from .dtensors import as_if_whole, is_dtensor, mesh_of, placement_keys
from .graph import DTYPES, NOTHING, ExportError, Graph, Value
from .lines import model_line
from .lowering import RULES, Lowering, op_name
from .memory import find_overlap
from .names import find_checkpoint, tensor_names, unwrapped
from .plan import (
    BATCH_AXES,
    EXPERT_AXIS,
    Plan,
    apply_shardings,
    axes_in,
    expert_weights,
    plan_weights,
    refuse_unmatched,
    shard_batch,
    shard_experts,
    shard_parameters,
    tensor_axis,
)
from .recompute import mark_recomputed, region_of
from .scalars import FROM_DATA, Scalar
from .sizes import Buckets, Sizes, find_names
from .trace import ADVICE, Trace, functional
from .training import add_training, check_optimizer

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
        self.regions: dict[Value, int] = {}  # the checkpoint in which a value was made

    def run(self, graph: fx.Graph, values: dict[fx.Node, Any]) -> list[Any]:
        """`values` begins with the placeholders'."""
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(graph.owning_module, node.target)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "call_function":
                stack = [id(self.modules.get(path)) for path, _ in node.meta.get("nn_module_stack", {}).values()]
                self.builder.scope = self.module_names.get(stack[-1], "") if stack else ""
                self.builder.stack = node.meta.get("stack_trace") or ""
                count, self.builder.varies = len(self.graph.nodes), node.meta.get("varies", False)
                self.builder.varying_dims = node.meta.get("varying_dims", ())
                try:
                    values[node] = self.builder.call(node, args, kwargs)
                except Exception as error:  # also from a rule that does not take this form of its op
                    raise refusal(node, f"{node.target}: {error}".partition("\n")[0]) from error
                if region := region_of(node):
                    self.regions.update(dict.fromkeys(self.graph.nodes[count:], region))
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
        if not self.graph.outputs and not self.graph.empty_outputs:
            raise ExportError("forward returns no tensor, and writes none")

    def loss(self) -> Value:
        loss, _ = self.graph.outputs.get("loss") or next(iter(self.graph.outputs.values()), (None, None))
        if not loss or loss.shape or not loss.dtype.is_floating_point:
            raise ExportError("gradients need a scalar output: the one called 'loss', or else the first")
        return loss

    def keep_results(self, wanted: Callable[[str, Value | None], bool]) -> None:
        """State is written all the same."""
        graph, places = self.graph, list(self.graph.outputs)
        for name, (*_, place) in graph.empty_outputs.items():
            places.insert(place, name)
        graph.outputs = {name: out for name, out in graph.outputs.items() if "alias" in out[1] or wanted(name, out[0])}
        empty = {name: kind for name, kind in graph.empty_outputs.items() if wanted(name, None)}
        places = [name for name in places if name in graph.outputs or name in empty]
        graph.empty_outputs = {name: (shape, dtype, places.index(name)) for name, (shape, dtype, _) in empty.items()}

    def drop_unused(self, loss: Value | None) -> None:
        live, graph = self.graph.live_values(loss), self.graph
        unused = {x for x in self.weights.values() if x not in live and f"{x.name}.next" not in graph.outputs}
        graph.inputs = [x for x in graph.inputs if x not in unused]
        for x in unused:
            del graph.tensors[x.name]

    def shard(self, plan: Plan, shardings: Mapping[str, Any], dtensors: Mapping[int, Tensor]) -> None:
        """The axes `dp`, `fsdp` and `ep` have their usual meaning, unless the caller uses them for another."""
        graph, experts = self.graph, expert_weights(self.graph)
        expert_axes = [EXPERT_AXIS] if experts and EXPERT_AXIS in graph.mesh else []
        batch_axes = (*BATCH_AXES, *expert_axes)
        axis = tensor_axis(graph.mesh, bool(plan), batch_axes)
        if axis and (plan or not dtensors):
            weights = {identity: x for identity, x in self.weights.items() if x.shape and x.name in graph.tensors}
            plan_weights(plan, axis, unwrapped(self.trace.module), weights, self.results)
        if not dtensors:
            shard_experts(experts, graph.mesh, expert_axes, None if plan is not None or axis in expert_axes else axis)
        taken = axes_in(dict(shardings)) | {axis}
        usual = [axis for axis in graph.mesh if axis in batch_axes and axis not in taken]
        shard_batch(graph, usual)
        if "fsdp" in usual and not dtensors:
            shard_parameters(graph, "fsdp")
        for identity, x in self.weights.items():
            if identity in dtensors and x.name in graph.tensors:
                x.attrs, graph.tensors[x.name] = placement_keys(dtensors[identity]), dtensors[identity]
        apply_shardings(shardings, graph)


def functional_program(trace: Trace) -> ExportedProgram:
    return functional(trace.program, lambda op: op_name(op) not in RULES)


def walked(trace: Trace, names: dict[int, str], program: ExportedProgram | None = None) -> Walk:
    program, walk = program or functional_program(trace), Walk(trace, names)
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
    plan: Plan = None,
    shardings: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    gradients: bool = False,
    max_grad_norm: float | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    dynamic_shapes: Any = None,
    buckets: Buckets | None = None,
) -> Graph:
    """The graph of `module(*args, **kwargs)`, at the shapes of those arguments.

    `plan` maps patterns of module names to colwise, rowwise or sequence_parallel, over the mesh's axis "tp" or else
    its last. It defaults to the model's own, or else to "auto", which leaves the weights to tcc. `shardings` maps
    patterns of input and output names to shardings in the graph format. `outputs` has patterns of the results to keep.
    `gradients` adds an output NAME.grad for each parameter, `max_grad_norm` clips them, and `optimizer` adds its step.
    Inputs take the names that they have in `checkpoint`, by default the file that a Hugging Face model came from.
    `dynamic_shapes` is torch.export's, and `buckets` has sizes for its dims, by name.
    """
    trains, model = gradients or optimizer is not None, unwrapped(module)
    if max_grad_norm is not None and not (trains and max_grad_norm > 0):
        raise ExportError("max_grad_norm needs gradients or an optimizer, and must be positive")
    if optimizer:
        check_optimizer(optimizer, module)
    if any(map(is_dtensor, pytree.tree_leaves((args, kwargs, list(module.buffers()))))):
        raise ExportError("only parameters can be DTensors; give whole tensors, and their shardings")
    mesh = mesh_of(module.parameters(), dict(mesh or {}))
    path = pathlib.Path(checkpoint) if checkpoint else find_checkpoint(model)

    def finished(walk: Walk) -> Graph:
        graph, loss = walk.graph, walk.loss() if trains else None
        graph.name, graph.mesh, graph.checkpoint = name, mesh, path
        if outputs is not None:
            patterns, results = [outputs] if isinstance(outputs, str) else outputs, graph.outputs | graph.empty_outputs
            refuse_unmatched(pattern for pattern in patterns if not fnmatch.filter(results, pattern))
            walk.keep_results(lambda result, _: any(fnmatch.fnmatchcase(result, pattern) for pattern in patterns))
        elif optimizer:
            walk.keep_results(lambda _, value: value is loss)
        walk.drop_unused(loss)
        walk.shard(plan, shardings or {}, dtensors)
        if loss:
            add_training(walk.builder, loss, gradients, max_grad_norm, optimizer)
            mark_recomputed(graph, walk.regions)
        if not graph.outputs:
            if not graph.empty_outputs:
                raise ExportError("'outputs' leaves no result")
            walk.builder.output(NOTHING, walk.builder.value(False))
        return graph

    with as_if_whole(module) as dtensors:
        names = {**tensor_names(module, path), **tensor_names(model, path)}
        call = (module, args, dict(kwargs or {}), trains)
        trace = Trace(*call, dynamic_shapes)
        if trace.changes:
            fixed = Trace(*call) if dynamic_shapes else trace
            check_later_calls(walked(fixed, names), fixed, Trace(*call, second=True), names)
        program = functional_program(trace)
        symbols = find_names(program, module, *trace.arguments, dynamic_shapes) if dynamic_shapes else {}
        if not symbols and not buckets:
            return finished(walked(trace, names, program))
        return Sizes(program, symbols, buckets or {}).graph(lambda: finished(walked(trace, names, program)))
