"""Finds what forward assigns to the objects that a module holds, which a traced graph does not show."""

import collections
import contextlib
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .lines import is_library

ABSENT = object()


class Change(NamedTuple):
    path: str
    old: Any
    new: Any
    is_buffer: bool


def contents(container: Any) -> dict[Any, Any]:
    """A function holds the globals that it names."""
    if isinstance(container, types.FunctionType):
        return {
            name: container.__globals__[name] for name in container.__code__.co_names if name in container.__globals__
        }
    if isinstance(container, types.CellType):
        with contextlib.suppress(ValueError):  # from a variable that is not set yet
            return {"value": container.cell_contents}
        return {}
    return dict(container if isinstance(container, dict) else enumerate(container))


def refill(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, types.FunctionType):
        container.__globals__.update(items)
    elif isinstance(container, types.CellType):
        container.cell_contents = items["value"]
    else:
        container.clear()
        if isinstance(container, dict | set):
            container.update(items if isinstance(container, dict) else items.values())
        else:
            container.extend(items.values())


def is_same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return old is new or (isinstance(old, int | float | str) and old == new)


def is_users_object(x: Any) -> bool:
    """Python's own objects, such as loggers and threads, are no part of a model."""
    is_pythons = type(x).__module__.partition(".")[0] in sys.stdlib_module_names
    return (
        hasattr(x, "__dict__")
        and not isinstance(x, Tensor | type)
        and (not is_pythons or type(x) is types.SimpleNamespace)
    )


class Snapshot:
    """What every container that can be reached from `root` holds now. With `variables`, that includes the globals and
    closures of each forward, and of the functions that those lead to."""

    def __init__(self, root: Any, name: str, variables: bool = False) -> None:
        self.containers: list[tuple[str, Any, dict[Any, Any]]] = []
        waiting, seen = collections.deque([(name, root)]), {}
        while waiting:
            path, x = waiting.popleft()
            if id(x) in seen:
                continue
            seen[id(x)] = x
            if is_users_object(x):
                waiting.append((path, vars(x)))
            if variables and isinstance(x, nn.Module):
                waiting.append((path, type(x).forward))
            is_function = variables and isinstance(x, types.FunctionType) and not is_library(x.__code__.co_filename)
            if is_function:
                path = x.__name__
                waiting += zip(x.__code__.co_freevars, x.__closure__ or ())
            if is_function or isinstance(x, dict | list | tuple | set | collections.deque | types.CellType):
                self.containers.append((path, x, contents(x)))
                items = self.containers[-1][2].items()
                waiting += ((f"{path}.{key}", item) for key, item in items if not isinstance(item, int | float | str))

    def tensors(self) -> Iterator[Tensor]:
        return (x for _, _, held in self.containers for x in held.values() if isinstance(x, Tensor))

    def undo(self, chosen: Callable[[Change], bool] = lambda _: True) -> list[Change]:
        """Says what has changed, and puts back what was there before the chosen changes."""
        changes = []
        for path, container, old in self.containers:
            new, undone = contents(container), set()
            for key in old | new:
                if not is_same(old.get(key, ABSENT), new.get(key, ABSENT)):
                    name = re.sub(r"\._(modules|buffers|parameters)\b", "", f"{path}.{key}")
                    changes.append(Change(name, old.get(key, ABSENT), new.get(key, ABSENT), path.endswith("._buffers")))
                    undone |= {key} if chosen(changes[-1]) else set()
            if undone:
                items = {key: (old if key in undone else new).get(key, ABSENT) for key in old | new}
                refill(container, {key: item for key, item in items.items() if item is not ABSENT})
        return changes
