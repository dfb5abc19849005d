"""PyTorch cannot export a branch on a tensor's value. This settles those whose way is known without it."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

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


class KnownBranches(TorchFunctionMode):
    """In training, many models skip a layer `if torch.rand([]) < layerdrop`, which is usually 0."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn, self.false = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # with each one's version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and is_still_in(self.false, args[0]):
            return False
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
