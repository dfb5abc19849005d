"""What runs under torch.utils.checkpoint becomes `recompute`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .gradients import refuse, tensors_in
from .graph import Graph, Value

REGION = "tcc_checkpoint"


@contextlib.contextmanager
def numbered_checkpoints() -> Iterator[None]:
    """Each checkpoint just calls its function, and the traced ops carry its number."""
    numbers = itertools.count(1)

    def checkpoint(function: Callable[..., Any], args: Any, kwargs: Any, use_reentrant: Any = None, **_: Any) -> Any:
        mode: Any = get_proxy_mode()
        last, number = next(reversed(mode.tracer.graph.nodes)), next(numbers)
        results = function(*args, **kwargs)
        for node in itertools.takewhile(lambda node: node is not last, reversed(mode.tracer.graph.nodes)):
            node.meta["custom"] = {**node.meta.get("custom", {}), REGION: number}  # later traces keep this key
        if use_reentrant is not False:  # its backward knows only the tensors that it takes and returns directly
            returned = results if isinstance(results, tuple) else (results,)
            hidden = any(y.requires_grad for x in returned if not isinstance(x, torch.Tensor) for y in tensors_in(x))
            is_cut = not any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
            if hidden or (is_cut and any(x.requires_grad for x in tensors_in(results))):
                raise refuse("a reentrant checkpoint that drops gradients; pass use_reentrant=False")
        return results

    with mock.patch.object(torch.utils.checkpoint, "_checkpoint_impl", checkpoint):
        yield


def region_of(node: fx.Node) -> int | None:
    region: int | None = node.meta.get("custom", {}).get(REGION)
    return region


def mark_recomputed(graph: Graph, regions: dict[Value, int]) -> None:
    """What leaves a region is kept, for the next one to start from."""
    live = graph.live_values()
    kept = {x for x, _ in graph.outputs.values()}
    for node in (node for node in graph.nodes if node in live):
        kept.update(x for x in node.args if isinstance(x, Value) and regions.get(x) != regions.get(node))
    for x in regions:
        if x.args and x not in kept:
            x.attrs["recompute"] = True
