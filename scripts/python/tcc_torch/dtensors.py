"""DTensors: their placements become shardings, and the module is traced as if they were whole."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .graph import ExportError


def is_dtensor(x: Any) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "placements")


def mesh_of(tensors: Iterable[Any], mesh: dict[str, int]) -> dict[str, int]:
    """`mesh`, or else that of the DTensors, whose axes go by how far apart their ranks are."""
    found: dict[str, tuple[int, int]] = {}
    for device_mesh in {x.device_mesh for x in tensors if is_dtensor(x)}:
        for dim, axis in enumerate(axis_names(device_mesh)):
            ranks = device_mesh.mesh.movedim(dim, 0).reshape(device_mesh.size(dim), -1)[:2, 0]
            found[axis] = (int(ranks[-1] - ranks[0]), device_mesh.size(dim))
    own = {axis: found[axis][1] for axis in sorted(found, key=lambda axis: (-found[axis][0], axis))}
    if mesh and not own.items() <= mesh.items():
        raise ExportError(f"the DTensors have the mesh {own}, which is no part of {mesh}")
    if own and not mesh and math.prod(own.values()) != torch.distributed.get_world_size():
        raise ExportError(f"the DTensors' mesh {own} does not cover all processes, so export needs a mesh")
    return mesh or own


def axis_names(device_mesh: Any) -> tuple[str, ...]:
    if not device_mesh.mesh_dim_names and device_mesh.ndim > 1:
        raise ExportError("a device mesh of several dims needs mesh_dim_names")
    return tuple(device_mesh.mesh_dim_names or ("tp",))


def placement_keys(x: Any) -> dict[str, Any]:
    """A strided shard, which fully_shard makes of a tensor-parallel block, is the minor one of its dim."""
    dims: list[list[str]] = [[] for _ in x.shape]
    placed = zip(axis_names(x.device_mesh), x.placements)
    for axis, placement in sorted(placed, key=lambda pair: hasattr(pair[1], "split_factor")):
        if hasattr(placement, "dim"):
            dims[placement.dim].append(axis)
        elif not placement.is_replicate():
            raise ExportError(f"tcc cannot take a DTensor that is placed as {placement}")
    return {"sharding": [axes[0] if len(axes) == 1 else axes or None for axes in dims]}


def stand_in(x: Any) -> Tensor:
    """A plain tensor of the whole's shape, which takes no memory."""
    return torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)


@contextlib.contextmanager
def as_if_whole(module: nn.Module) -> Iterator[dict[int, Tensor]]:
    """Puts stand-ins in the place of DTensor parameters, and takes out the hooks by which torch.distributed moves
    them and the activations. Gives each parameter by the id of its stand-in."""
    stand_ins = {id(x): nn.Parameter(stand_in(x), x.requires_grad) for x in module.parameters() if is_dtensor(x)}
    originals = {id(stand_ins[id(x)]): x for x in module.parameters() if id(x) in stand_ins}
    saved: list[tuple[Any, dict[Any, Any]]] = []
    for part in module.modules() if stand_ins else ():
        saved += [(table, dict(table)) for table in (part._parameters, part._forward_pre_hooks, part._forward_hooks)]
        part._parameters.update({name: stand_ins.get(id(x), x) for name, x in part._parameters.items()})
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("torch.distributed."):
                    del hooks[key]
    try:
        yield dict(originals)
    finally:
        for table, items in saved:
            table.clear()
            table.update(items)


def held_by_this_rank(x: Any) -> tuple[slice, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, starts = compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))
