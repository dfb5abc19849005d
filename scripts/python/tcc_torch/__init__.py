"""Export PyTorch modules to tcc graphs, and call compiled graphs on torch tensors."""

from .compiled import backend
from .decoder import Decoder
from .exporter import export
from .graph import ExportError, Graph
from .program import Library, Program, build

__all__ = ["Decoder", "ExportError", "Graph", "Library", "Program", "backend", "build", "export"]
