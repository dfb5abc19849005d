"""Export PyTorch modules to tcc graphs, and call compiled graphs on torch tensors."""

from .compiled import backend
from .decoder import Decoder
from .exporter import export
from .graph import ExportError, Graph
from .paged_decoder import PagedDecoder
from .program import Library, Program, build
from .sampling import Sampler

__all__ = [
    "Decoder",
    "ExportError",
    "Graph",
    "Library",
    "PagedDecoder",
    "Program",
    "Sampler",
    "backend",
    "build",
    "export",
]
