"""flex_attention traces its two functions with Dynamo, which cannot follow the modes that watch a forward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch._higher_order_ops.utils import setup_compilation_env
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode


@contextlib.contextmanager
def with_modes(modes: Sequence[TorchFunctionMode]) -> Iterator[None]:
    def replace(new: Sequence[TorchFunctionMode]) -> list[TorchFunctionMode]:
        old = [_pop_mode() for _ in _get_current_function_mode_stack()][::-1]
        for mode in new:
            _push_mode(mode)
        return old

    before = replace(modes)
    try:
        yield
    finally:
        replace(before)


@contextlib.contextmanager
def unwatched_dynamo() -> Iterator[None]:
    """The modes stand aside while Dynamo traces, and then see the op with every tensor that the functions read. tcc
    makes the gradient itself, so it does not matter whether PyTorch has one on this device."""

    @contextlib.contextmanager
    def environment() -> Iterator[Callable[..., Any]]:
        modes = _get_current_function_mode_stack()
        ours = [mode for mode in modes if type(mode).__module__.startswith(f"{__package__}.")]

        def backend(*args: Any, **kwargs: Any) -> Callable[..., Any]:
            traced = usual_backend(*args, **kwargs)

            def watched(*tensors: Any) -> Any:
                with with_modes([*_get_current_function_mode_stack(), *ours]):
                    return traced(*tensors)

            return watched

        with with_modes([mode for mode in modes if mode not in ours]), setup_compilation_env() as usual_backend:
            yield backend

    with mock.patch.multiple(flex_attention, setup_compilation_env=environment, _validate_device=lambda *_: None):
        yield
