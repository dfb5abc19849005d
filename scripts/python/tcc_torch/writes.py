"""Writes in place. The export's signature lists none to a constant, so they are found in the graph itself."""

from typing import Any

from torch import Tensor, fx

from .constants import FoldingBuilder
from .graph import ExportError
from .ops import select_scatter, slice_scatter


def op_name(node: fx.Node) -> str:
    schema = getattr(node.target, "_schema", None)
    return str(schema.name.removeprefix("aten::")) if schema else ""


def is_write(node: fx.Node) -> bool:
    return bool(op_name(node)) and node.target._schema.is_mutable  # type: ignore[union-attr]


def base_of(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one shares."""
    base = node.args[0] if node.args else None
    if not isinstance(base, fx.Node):
        return None
    mine: Any = node.meta.get("val")
    theirs: Any = base.meta.get("val")
    if isinstance(mine, list | tuple) and mine and op_name(node):  # split
        mine = mine[0]
    if isinstance(theirs, list | tuple) and theirs and op_name(base):
        theirs = theirs[0]
    tensors = isinstance(mine, Tensor) and isinstance(theirs, Tensor)
    shared = tensors and mine.untyped_storage() is theirs.untyped_storage()
    return base if shared or is_write(node) else None


def root_of(node: fx.Node) -> fx.Node:
    while base := base_of(node):
        node = base
    return node


def written_roots(graph: fx.Graph) -> set[fx.Node]:
    return {root_of(node) for node in graph.nodes if is_write(node)}


def written_back(b: FoldingBuilder, view: Any, base: Any, new: Any) -> Any:
    """The value of a view's base, once the view holds `new`."""
    name, out = op_name(view), view.args[0].meta["val"]
    if is_write(view):
        return new
    if name == "select":
        return select_scatter(b, out, base, new, *view.args[1:])
    if name == "slice":
        return slice_scatter(b, out, base, new, *view.args[1:])
    if name in ("view", "reshape", "alias", "detach", "to", "contiguous", "squeeze", "unsqueeze", "flatten"):
        return b.reshape(b.value(new), out.shape)
    raise ExportError(f"tcc cannot express a write through {view.target}")
