"""From a module to a graph of ATen ops that write nothing in place, and that says all that a call does."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from .attributes import Change, Snapshot, is_same
from .branches import KnownBranches
from .experts import experts_by_token
from .gradients import Watch, check_hooks, tensors_in
from .graph import ExportError
from .lines import model_line
from .lowering import core_decompositions
from .recompute import numbered_checkpoints
from .unwatched import unwatched_dynamo

ADVICE = "keep state in a tensor of fixed shape and dtype"
# The ops of a nested graph would lose their lines, their modules and their checkpoints in the next trace.
NESTS_AUTOCAST = "torch._export.passes.replace_autocast_with_hop_pass.replace_autocast_with_hop_pass"
TESTS_OF_DENSITY = ("check_contiguous_sizes_strides", "is_channels_last_contiguous_2d")
UNLIKELY_SEED = 0x7CC5EED5EED
TO_PYTHON = {"item", "tolist", "numpy", "equal", "__bool__", "__int__", "__index__", "__float__", "__array__"}


@contextlib.contextmanager
def pytorchs_errors() -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        reason = f"PyTorch cannot export this: {type(error).__name__}: {error}".partition("\n")[0]
        if violated := re.findall(r"(?m)^ +- (.*)", str(error)) if "Constraints violated" in reason else None:
            reason = f"PyTorch cannot export this for all sizes: {' '.join(violated)}"
        raise ExportError(model_line(traceback.format_tb(error.__traceback__)).says(reason)) from error


@contextlib.contextmanager
def unlikely_seed() -> Iterator[None]:
    """So that it shows if forward seeds the generator. Nothing draws from it meanwhile."""
    state = torch.default_generator.clone_state()
    torch.default_generator.manual_seed(UNLIKELY_SEED)
    try:
        yield
    finally:
        with _disable_current_modes():
            torch.default_generator.set_state(state.get_state())


@contextlib.contextmanager
def gaps_at_all_sizes() -> Iterator[None]:
    """table[:, :T] is contiguous where T is its greatest, and PyTorch would rule that size out. What serves a tensor
    with gaps serves one without."""

    def unguarded(is_dense: Callable[..., bool], *args: Any, **keys: Any) -> bool:
        sizes = args[0].shape if isinstance(args[0], Tensor) else args[0]
        if shapes := next((n.node.shape_env for n in sizes if isinstance(n, torch.SymInt)), None):
            with shapes.suppress_guards():
                if not is_dense(*args, **keys):
                    return False
        return is_dense(*args, **keys)

    tests: dict[str, Any] = {
        name: functools.partial(unguarded, getattr(torch._prims_common, name)) for name in TESTS_OF_DENSITY
    }
    with mock.patch.multiple(torch._prims_common, **tests):
        yield


class RealTensors(TorchFunctionMode):
    """torch.export makes fakes of parameters, buffers and arguments only. A write to another tensor really happens,
    so this saves them. Python can read their numbers too, so this notes which of them are `frozen` into the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[UntypedStorage, UntypedStorage] = {}
        self.sources: dict[UntypedStorage, set[UntypedStorage]] = {}
        self.frozen: set[UntypedStorage] = set()
        self.saw_seeding = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_seeding |= torch.initial_seed() != UNLIKELY_SEED
        sources: set[UntypedStorage] = set()
        for x in tensors_in((args, kwargs)):
            storage = x.untyped_storage()
            if type(x) is Tensor and not x.is_meta and storage not in self.saved:
                with _disable_current_modes():
                    self.saved[storage] = storage.clone()
                self.sources.setdefault(storage, set()).add(storage)
            sources.update(self.sources.get(storage, ()))
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in TO_PYTHON:
            self.frozen |= sources
        for x in tensors_in(result) if sources else ():
            self.sources.setdefault(x.untyped_storage(), set()).update(sources)
        return result

    def restore(self) -> None:
        while self.saved:
            storage, copy = self.saved.popitem()
            if not torch.equal(*(torch.empty(0, dtype=torch.uint8, device=x.device).set_(x) for x in (storage, copy))):
                storage.copy_(copy)


class Trace:
    """Exports a call of the module, or with `second` the call that follows one on other inputs. A tensor that forward
    reads and then replaces is written in place instead. What else it assigns is undone, and listed in `changes`."""

    def __init__(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        gradients: bool,
        dynamic_shapes: Any = None,
        second: bool = False,
    ) -> None:
        self.module, self.gradients, self.second = module, gradients, second
        self.changes: list[Change] = []
        if gradients:
            check_hooks(module)
        # torch.export takes one tensor that is given twice, as ids and as labels, for one input.
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), (args, kwargs))
        self.arguments, self.real = (args, kwargs), RealTensors()
        inference = torch.is_inference_mode_enabled() and not gradients
        with pytorchs_errors(), torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            # Around the module's own hooks too, and within all that torch.export sets up.
            vars(module)["_call_impl"] = self.forward
            try:
                with mock.patch(NESTS_AUTOCAST, lambda *same: same), gaps_at_all_sizes():
                    self.program = torch.export.export(
                        module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
                    )
            finally:
                vars(module).pop("_call_impl", None)
                self.real.restore()
        self.tensors: dict[str, Any] = {**self.program.constants, **self.program.state_dict}
        self.tensors.update(module.named_parameters(remove_duplicate=False))
        self.tensors.update(module.named_buffers(remove_duplicate=False))
        self.allow_writes()

    def allow_writes(self) -> None:
        """PyTorch follows a write only to a buffer that shares no memory. The exporter looks for overlaps itself."""
        program, storages = self.program, set()
        first: dict[int, fx.Node] = {}
        for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
            if spec.kind == InputKind.CONSTANT_TENSOR:
                spec.kind, spec.persistent = InputKind.BUFFER, False
            if spec.kind == InputKind.BUFFER and spec.target:
                x = self.tensors[spec.target]
                if first.setdefault(id(x), node) is not node:
                    node.replace_all_uses_with(first[id(x)])
                if x.untyped_storage() in storages:
                    table = program.state_dict if spec.persistent else program.constants
                    table[spec.target] = x.new_empty_strided(x.shape, x.stride())
                storages.add(x.untyped_storage())

    def is_only_result(self, old: Any, new: Any) -> bool:
        """Whether the two differ only in tensors that forward did not read."""
        (olds, old_form), (news, new_form) = pytree.tree_flatten(old), pytree.tree_flatten(new)
        return old_form == new_form and all(
            is_same(a, b) or (isinstance(a, Tensor) and isinstance(b, Tensor) and a not in self.watch.read)
            for a, b in zip(olds, news)
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        vars(self.module).pop("_call_impl")
        before = Snapshot(self.module, "self")
        try:
            with (
                unlikely_seed(),
                self.real,
                KnownBranches(),
                numbered_checkpoints(),
                unwatched_dynamo(),
                experts_by_token(),
            ):
                if self.second:
                    self.first_call(args, kwargs)
                return self.watched_call(args, kwargs)
        finally:
            before.undo()

    def first_call(self, args: Any, kwargs: Any) -> None:
        """Leaves the attributes as the call does, but state in tensors as it was."""
        before = Snapshot(self.module, "self", variables=True)
        with torch.no_grad():
            saved = [(x, x._version, x.clone()) for x in before.tensors()]
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: torch.where(x == x, x, x), (args, kwargs))
        watch = Watch(self.gradients, self.module.parameters())
        with watch:
            self.module(*args, **kwargs)
        before.undo(lambda change: is_state(change, watch))
        with torch.no_grad():
            for x, version, copy in saved:
                if x._version != version:
                    x.copy_(copy)

    def watched_call(self, args: Any, kwargs: Any) -> Any:
        attributes, arguments = Snapshot(self.module, "self"), Snapshot((*args, *kwargs.values()), "arguments")
        reachable = Snapshot(self.module, "self", variables=True)
        watch = self.watch = Watch(self.gradients, self.module.parameters())
        with torch.autograd.set_detect_anomaly(self.gradients, check_nan=False), watch:
            results = self.module(*args, **kwargs)
        if self.gradients:
            watch.check_backward(results)
        watch_state = functools.partial(is_state, watch=watch)
        returned = set(map(id, tensors_in(results)))
        for change in arguments.undo(lambda _: False):
            if not returned.issuperset(map(id, tensors_in(change.new))):
                raise ExportError(f"forward assigns to {change.path}; write to the tensor in place, or return it")
        state = [change for change in reachable.undo(watch_state) if watch_state(change)]
        self.changes = attributes.undo()
        return self.write_state(state, attributes, results)

    def write_state(self, state: list[Change], attributes: Snapshot, results: Any) -> Any:
        if not state:
            return results
        for path, old, new, _ in state:
            holders = sum(x.untyped_storage() is old.untyped_storage() for x in attributes.tensors())
            if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise ExportError(f"forward replaces {path} with something of another shape or dtype; {ADVICE}")
            if holders > 1:
                raise ExportError(f"forward replaces {path}, which shares its memory with another attribute")
        # Any of these may be a view of what is about to be overwritten.
        results, values = pytree.tree_map_only(Tensor, Tensor.clone, (results, [change.new for change in state]))
        for change, value in zip(state, values):
            change.old.copy_(value.detach())
        for name, buffer in self.module.named_buffers(recurse=False, remove_duplicate=False):
            if any(buffer is change.old for change in state):
                setattr(self.module, name, buffer)  # torch.export has noted the last assignment, and would repeat it
        return results


def is_state(change: Change, watch: Watch) -> bool:
    is_plain = isinstance(change.old, Tensor) and not change.old.requires_grad
    return is_plain and (change.is_buffer or change.old in watch.read)


def may_write(node: fx.Node) -> bool:
    """Some norms update their statistics, though their schemas do not say so."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not re.search("(batch|instance)_norm", schema.name):
        return bool(schema and schema.is_mutable)
    given = dict(zip((argument.name for argument in schema.arguments), node.args))
    return bool(given.get("training", given.get("use_input_stats", True)))


def sets_mode(node: fx.Node) -> bool:
    return getattr(node.target, "__module__", "") in ("torch.amp.autocast_mode", "torch._functorch.predispatch")


def functional(program: ExportedProgram, decomposed: Callable[[Any], bool]) -> ExportedProgram:
    """PyTorch turns writes, views of what is written, vmap and autocast into plain ops. That is another trace of
    the whole program, so one that has none of them goes without."""
    has_regions = program.graph.find_nodes(op="get_attr") or torch._C._is_any_autocast_enabled()
    if not has_regions and not any(may_write(node) or sets_mode(node) for node in program.graph.nodes):
        return program
    with pytorchs_errors(), gaps_at_all_sizes():
        program = program.run_decompositions({op: how for op, how in core_decompositions().items() if decomposed(op)})
    return program
