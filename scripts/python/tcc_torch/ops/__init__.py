"""The rules for ATen's ops, by their jobs. Importing a file registers its own."""

from . import (
    arithmetic,
    attention,
    backward,
    flex,
    fused,
    grouped,
    indexing,
    layers,
    own,
    pairs,
    random,
    reductions,
    scaled,
    shapes,
    windows,
)

__all__ = [
    "arithmetic",
    "attention",
    "backward",
    "flex",
    "fused",
    "grouped",
    "indexing",
    "layers",
    "own",
    "pairs",
    "random",
    "reductions",
    "scaled",
    "shapes",
    "windows",
]
