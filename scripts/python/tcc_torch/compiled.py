"""A backend for torch.compile. AOTAutograd makes a forward and a backward graph of ATen ops, and each is built when it
is first called with some shapes."""

import collections
import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from .cache import cached_build
from .exporter import refusal
from .graph import DTYPES, NOTHING, Graph, Value
from .lowering import Lowering
from .ops.backward import plain_bags, whole_attention
from .program import Program
from .scalars import FROM_DATA, ITEM, Scalar

MOST_SHAPES = 8  # that stay loaded for one graph, each with its workspace
NUMBER = int | float | bool


def is_known(x: Any) -> bool:
    """A Python float that has changed between calls arrives as a tensor."""
    return not isinstance(x, Tensor) or not x.numel() or (x.dtype == torch.float64 and not x.dim())


def description(x: Any) -> object:
    if not isinstance(x, Tensor):
        return x
    return x.dtype, x.shape, x.stride(), x.device, repr(x.tolist()) if is_known(x) else None


def layout_keys(x: Tensor) -> dict[str, list[int]]:
    """The format's key for a tensor that is dense in another order than its dims'."""
    order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
    return {"layout": order} if not x.is_contiguous() and x.permute(order).is_contiguous() else {}


class Result(NamedTuple):
    """A view of an argument or of an output, by its name. So no weight is copied to be saved for the backward pass,
    and results share memory and have strides as they would in PyTorch."""

    base: str
    like: Tensor


class Specialised:
    """A graph at the shapes and the Python numbers of one call."""

    def __init__(self, module: fx.GraphModule, args: Sequence[Any], flags: Sequence[str]) -> None:
        self.builder, self.fake_mode = (
            Lowering(Graph("model", {})),
            FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True),
        )
        self.fake_mode.allow_non_fake_inputs = True
        self.fakes: dict[fx.Node, Any] = {}
        self.values: dict[fx.Node, Any] = {}
        self.made: dict[str, Tensor] = {}  # the outputs, by name
        self.constants: dict[str, Tensor] = {}
        self.arguments: dict[fx.Node, str] = {}
        nodes = copy.deepcopy(module.graph)
        for i, (node, x) in enumerate(zip(nodes.find_nodes(op="placeholder"), args, strict=True)):
            self.add_argument(node, f"argument_{i}", x)
        owners: dict[torch.UntypedStorage, fx.Node] = {}
        for node in nodes.nodes:
            if node.op == "get_attr":
                self.values[node] = self.fakes[node] = getattr(module, node.target)
            elif node.op == "call_function":
                self.add_call(node)
            if isinstance(fake := self.fakes.get(node), Tensor):
                owners.setdefault(fake.untyped_storage(), node)
        self.results = [self.add_result(x, owners) if isinstance(x, fx.Node) else x for x in node.args[0]]
        self.program = self.load(flags, any(isinstance(x, Tensor) and x.is_cuda for x in self.fakes.values()))

    def add_argument(self, node: fx.Node, name: str, x: Any) -> None:
        self.values[node] = self.fakes[node] = x
        if not isinstance(x, Tensor):
            return
        self.arguments[node] = name
        with self.fake_mode:
            self.fakes[node] = node.meta["val"] = torch.empty_strided(
                x.shape, x.stride(), dtype=x.dtype, device=x.device
            )
        self.values[node] = x.detach().to("cpu", copy=True) if is_known(x) else self.builder.input(name, x)
        if not is_known(x):
            self.values[node].attrs.update(layout_keys(x))

    def add_call(self, node: fx.Node) -> None:
        target: Any = node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        fake_args, fake_kwargs = fx.node.map_arg((node.args, node.kwargs), self.fakes.__getitem__)
        if target in ITEM and isinstance(args[0], Tensor):
            self.values[node] = self.fakes[node] = args[0].item()
            return
        try:
            with self.fake_mode:
                fake = self.fakes[node] = node.meta["val"] = target(*fake_args, **fake_kwargs)
            self.builder.stack = node.meta.get("stack_trace") or ""
            self.values[node] = fake if isinstance(fake, NUMBER) else self.builder.call(node, args, kwargs)
        except Exception as error:
            raise refusal(node, f"{target}: {error}".partition("\n")[0]) from error

    def add_result(self, node: fx.Node, owners: Mapping[torch.UntypedStorage, fx.Node]) -> Any:
        fake = self.fakes[node]
        if isinstance(self.values[node], Scalar):
            raise refusal(node, FROM_DATA)
        if not isinstance(fake, Tensor):
            return fake
        owner = owners[fake.untyped_storage()]
        if owner in self.arguments and self.fakes[owner].dtype == fake.dtype:
            return Result(self.arguments[owner], fake)
        if self.fakes[owner].dtype != fake.dtype or self.fakes[owner].storage_offset() or owner.op == "get_attr":
            with self.fake_mode:
                owner, fake = node, self.fakes[node].clone()
            self.fakes[owner] = fake
        name, value = owner.name, self.values[owner]
        if value is None:
            raise refusal(owner, "tcc cannot express this result")
        if name not in self.made and not isinstance(value, Value) and (value.dtype not in DTYPES or not value.numel()):
            self.constants[name] = value
        elif name not in self.made:
            if value.dtype not in DTYPES:
                raise refusal(owner, f"a result cannot be {value.dtype}")
            self.builder.output(name, self.builder.value(value), **layout_keys(self.fakes[owner]))
        self.made[name] = self.fakes[owner]
        return Result(name, fake)

    def load(self, flags: Sequence[str], on_gpu: bool) -> Program | None:
        graph = self.builder.graph
        if not graph.outputs and not graph.checks:
            return None
        if not graph.outputs:
            self.builder.output(NOTHING, self.builder.value(False))
        live = graph.live_values()
        graph.inputs = [x for x in graph.inputs if x in live]
        program = cached_build(graph, flags, "cuda" if on_gpu else "host").load()
        weakref.finalize(self, program.close).atexit = False
        return program

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        bases = {f"argument_{i}": x for i, x in enumerate(args)}
        made = {name: x.clone() for name, x in self.constants.items()}
        if self.program:
            seed = {"seed": torch.randint(2**63 - 1, (), device="cpu")} if self.builder.seed else {}
            given = bases | seed
            made |= self.program(**{port.name: given[port.name] for port in self.program.inputs})
        for name, like in self.made.items():
            x = bases[name] = made[name]
            steps = zip(x.shape, x.stride(), like.stride())
            if x.device != like.device or any(size > 1 and have != want for size, have, want in steps):
                bases[name] = torch.empty_strided(
                    like.shape, like.stride(), dtype=like.dtype, device=like.device
                ).copy_(x)
        return [view_of(bases[x.base], x.like) if isinstance(x, Result) else x for x in self.results]


def view_of(base: Tensor, like: Tensor) -> Tensor:
    """Autograd is not to know that it is one, or it would forbid writing to it."""
    return base.as_strided(like.shape, like.stride(), base.storage_offset() + like.storage_offset()).detach()


class Compiled:
    def __init__(self, module: fx.GraphModule, flags: Sequence[str]) -> None:
        self.module, self.flags = module, flags
        self._boxed_call = True  # AOTAutograd then passes a list
        self.by_shapes: collections.OrderedDict[object, Specialised] = collections.OrderedDict()

    def __call__(self, args: list[Any]) -> list[Any]:
        key = tuple(map(description, args))
        with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
            if key not in self.by_shapes:
                if len(self.by_shapes) == MOST_SHAPES:
                    self.by_shapes.popitem(last=False)
                with torch.device("cpu"):  # for what is folded
                    self.by_shapes[key] = Specialised(self.module, args, self.flags)
            self.by_shapes.move_to_end(key)
            results = self.by_shapes[key](args)
        args.clear()
        return results


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint keeps its random numbers, since the backward graph has another seed."""
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for part in (node, *(node.users if isinstance(node.meta.get("val"), tuple) else ())):
                part.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """For `torch.compile(model, backend=tcc_torch.backend)`. `options={"flags": [...]}` gives tcc's options.
    A `mode` only tunes PyTorch's own backend, and is ignored."""
    if unknown := set(options or ()) - {"flags"}:
        raise ValueError(f"tcc's backend has the option 'flags', and not {sorted(unknown)}")
    flags = list((options or {}).get("flags", ()))
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            node.target = whole_attention
        part.recompile()
    compiler = aot_autograd(fw_compiler=lambda graph, _: Compiled(graph, flags), partition_fn=partition)
    # For any other attention, whose kernels' ops differ from device to device.
    with sdpa_kernel(SDPBackend.MATH), mock.patch.object(torch, "embedding_bag", plain_bags):
        return compiler(module, examples)
