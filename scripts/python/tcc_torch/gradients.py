"""A traced graph says what forward computes, but not all that autograd would do with it. This watches forward, makes
each stop of a gradient an explicit `detach`, and refuses the rest."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch._higher_order_ops.flex_attention import FlexAttentionAutogradOp
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from .graph import ExportError
from .lines import Line, model_line

HOOKS = (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)


def unbatched(x: Tensor) -> Tensor:
    """What a tensor stands for within vmap."""
    return unbatched(get_unwrapped(x)) if is_batchedtensor(x) else x


def tensors_in(tree: Any) -> list[Tensor]:
    return [unbatched(leaf) for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def refuse(what: str, line: Line | None = None) -> ExportError:
    return ExportError((line or model_line(traceback.format_stack())).says(f"tcc cannot express {what}"))


def property_of(func: Any, access: str) -> str:
    """The name of the tensor's attribute, if `func` is its __get__ or __set__."""
    return str(getattr(func.__self__, "__name__", "")) if getattr(func, "__name__", "") == access else ""


class Watch(TorchFunctionMode):
    """Keeps the tensors that forward reads. With `gradients`, it also follows autograd."""

    def __init__(self, gradients: bool, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.gradients = gradients
        self.read = WeakIdKeyDictionary()
        self.detached = WeakIdKeyDictionary()  # tensors that share memory with one whose gradient they do not share
        self.differentiated = WeakIdKeyDictionary({x.untyped_storage(): None for x in parameters if x.requires_grad})
        self.unseen_writes = WeakIdKeyDictionary()  # by storage: the line that wrote it behind autograd's back

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, got = kwargs or {}, property_of(func, "__get__")
        if property_of(func, "__set__") == "data":
            raise refuse("an assignment to .data; use copy_")
        if got == "data":
            func = Tensor.detach
        elif got not in ("", "T", "mT", "H", "mH", "real"):
            return func(*args, **kwargs)
        given = tensors_in((args, kwargs))
        self.read.update(dict.fromkeys(given))
        if not self.gradients:
            return func(*args, **kwargs)
        if func in HOOKS:
            raise refuse("a hook on a gradient")
        if func is Tensor.requires_grad_ or property_of(func, "__set__") == "requires_grad":
            had, result = args[0].requires_grad, func(*args, **kwargs)
            if had != args[0].requires_grad and (had or isinstance(args[0], nn.Parameter)):
                raise refuse("a change of requires_grad within forward")
            return result
        if func is Tensor.detach_ and args[0].requires_grad:
            raise refuse("detach_; use detach")
        return self.followed(func, args, kwargs, given)

    def followed(self, func: Callable[..., Any], args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        recording = torch.is_grad_enabled() and func not in (Tensor.detach, torch.detach)
        if recording:
            self.check_written(given)
        versions = [(x, x._version) for x in given if not x.is_inference()]
        stand_ins = {} if torch.is_grad_enabled() else {id(x): x.detach() for x in given if x.requires_grad}
        if stand_ins:
            if not stand_ins.keys() <= set(map(id, pytree.tree_leaves((args, kwargs)))):
                raise refuse("no_grad within vmap; use detach")
            args, kwargs = pytree.tree_map(lambda x: stand_ins.get(id(x), x), (args, kwargs))
        result = func(*args, **kwargs)
        for x in given:  # such as float(), which may return the tensor itself, gradient and all
            result = x if id(x) in stand_ins and result is stand_ins[id(x)] else result
        made = tensors_in(result)
        self.differentiated.update({x.untyped_storage(): None for x in made if x.requires_grad})
        for x in made:
            shared = (y for y in given if y is not x and y.untyped_storage() is x.untyped_storage())
            if any(not recording or y in self.detached for y in shared):
                self.detached[x] = None
        for x, version in versions:
            unseen = x._version != version and (not recording or x in self.detached)
            if unseen and x.untyped_storage() in self.differentiated and any(x is y for y in made or given[:1]):
                self.unseen_writes[x.untyped_storage()] = model_line(traceback.format_stack())
        return result

    def check_written(self, used: Iterable[Tensor]) -> None:
        for x in used:
            line = self.unseen_writes.get(x.untyped_storage())
            if line and (x.requires_grad or x not in self.detached):
                raise refuse("the gradient of a tensor that is written under no_grad, or through detach or .data", line)

    def check_backward(self, results: Any) -> None:
        """Needs autograd's anomaly mode to have been on, in which each node keeps the stack that made it."""
        self.check_written(tensors_in(results))
        waiting = [x.grad_fn for x in tensors_in(results) if x.grad_fn]
        seen = set(waiting)
        while waiting:
            node: Any = waiting.pop()
            if isinstance(node, BackwardCFunction) and type(node) is not FlexAttentionAutogradOp._backward_cls:
                name = type(node).__name__.removesuffix("Backward")
                custom = f"the backward of {name}, a custom autograd.Function, except through torch.compile"
                what = "a module's backward hook" if name == "BackwardHookFunction" else custom
                raise refuse(what, model_line(node.metadata.get("traceback_", [])))
            for register in (node.register_hook, node.register_prehook):  # a handle leads to all hooks of its kind
                if len(register(lambda *_: None).hooks_dict_ref()) > 1:
                    raise refuse("a hook on a grad_fn", model_line(node.metadata.get("traceback_", [])))
            earlier = {before for before, _ in node.next_functions if before and not hasattr(before, "variable")} - seen
            seen |= earlier
            waiting += earlier


def check_hooks(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):
            raise ExportError(f"tcc cannot express the hook on the gradient of '{name}'")
    for name, part in module.named_modules():
        if part._get_backward_hooks() != ([], []) or part._get_backward_pre_hooks():
            raise ExportError(f"tcc cannot express the backward hook of '{name or type(part).__name__}'")
