"""PyTorch cannot export a branch on a tensor's value. This settles those whose way is known without it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from .gradients import tensors_in
from .lowering import UNSET, on_cpu, op_name

# PyTorch's functions that branch on a value only to raise, and what they then say.
VALIDATING = {torch.nn.functional.gaussian_nll_loss: "a variance is negative"}
BELOW = (Tensor.lt, Tensor.__lt__, torch.lt)


class NeverTaken(TorchFunctionMode):
    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__:
            torch._assert_async(~args[0], self.message)
            return False
        if func in VALIDATING:
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs or {})
        return func(*args, **kwargs or {})


def is_repeatable(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_atens = getattr(node.target, "namespace", "") == "aten" and op_name(node.target) not in UNSET
    return node.target is operator.getitem or (is_atens and not is_random)


def storages(nodes: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for node in nodes for x in tensors_in(node.meta.get("val"))}


def constant_value(x: Tensor) -> Tensor | None:
    """If the trace has made x from Python's numbers alone, as it does positions and a causal mask."""
    mode: Any = get_proxy_mode()
    if not mode or not (slot := get_proxy_slot(x, mode.tracer, None)):
        return None
    needed, writes = {slot.proxy.node}, []
    for node in reversed(mode.tracer.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
        elif getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            writes += node.all_input_nodes
    if not all(map(is_repeatable, needed)) or storages(writes) & storages(needed):
        return None
    values: dict[fx.Node, Any] = {}
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        for node in sorted(needed):
            args, kwargs = on_cpu(fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
            op: Any = node.target
            values[node] = op(*args, **kwargs)
            if getattr(values[node], "dtype", None) != getattr(node.meta.get("val"), "dtype", None):
                return None  # autocast was on
    result: Tensor = values[slot.proxy.node]
    return result


class KnownBranches(TorchFunctionMode):
    """Those on a constant. And in training, many models skip a layer `if torch.rand([]) < layerdrop`, usually 0."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn, self.false = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # with each one's version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and is_still_in(self.false, args[0]):
            return False
        if func is Tensor.__bool__ and (known := constant_value(args[0])) is not None:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return bool(known)
        if func in VALIDATING:
            with NeverTaken(VALIDATING[func]):
                return func(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if func is torch.rand and not result.dim() and not result.is_inference():
            self.drawn[result] = result._version
        if (
            func in BELOW
            and len(args) == 2
            and is_still_in(self.drawn, args[0])
            and type(args[1]) in (int, float)
            and args[1] <= 0
        ):
            self.false[result] = result._version
        return result


def is_still_in(versions: WeakIdKeyDictionary, x: Tensor) -> bool:
    return x in versions and versions[x] == x._version
