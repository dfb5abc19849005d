"""The rules for ATen's ops, by their jobs. Importing a file registers its own."""

from . import arithmetic, attention, indexing, layers, pairs, random, reductions, shapes, windows

__all__ = ["arithmetic", "attention", "indexing", "layers", "pairs", "random", "reductions", "shapes", "windows"]
