"""Builds graphs into a shared library, and calls them on torch tensors."""

from __future__ import annotations

import ctypes
import os
import pathlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from .graph import Graph
from .signature import CSignature, Port

Blocks = list[Tensor | None]
"""A block for each rank of this process; None where a pipeline stage has no use for one."""
RankMain = ctypes.CFUNCTYPE(None, c_int, c_void_p)


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


class TwinConfig(ctypes.Structure):
    _fields_ = (("seed", ctypes.c_uint64), ("mode", c_int), ("devices", c_int), ("defaults", ctypes.c_uint8 * 256))


def output_of(*command: str | os.PathLike[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def build(
    *graphs: Graph | str | os.PathLike[str],
    options: Sequence[str] = (),
    device: str | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Library:
    """Compiles graphs or graph files with tcc's `options`, and links them into one library, kept at `path` if given.

    `device` is "cuda" or "host", by default the first that works. TCC, NVCC and CXX in the environment name the tools.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "host")
    tcc = os.environ.get("TCC", "tcc")
    with tempfile.TemporaryDirectory() as directory:
        sources = []
        for i, graph in enumerate(graphs):
            file = pathlib.Path(directory, f"{i}.json")
            if isinstance(graph, Graph):
                graph.save(file)
            sources.append(file.with_suffix(".cu"))
            output_of(tcc, file if isinstance(graph, Graph) else graph, "-o", sources[-1], *options)
        cflags, libs = (output_of(tcc, flag, "--device", device).split() for flag in ("--cflags", "--libs"))
        if device == "host":
            command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-fPIC", "-Wl,-Bsymbolic", "-x", "c++"]
            libs = ["-Wl,--whole-archive", *libs[:2], "-Wl,--no-whole-archive", *libs[2:]]
        else:
            command = [os.environ.get("NVCC", "nvcc"), "-arch=native", "-cudart", "shared", "-Xcompiler", "-fPIC"]
        library = pathlib.Path(path or pathlib.Path(directory, "graphs.so")).absolute()
        output_of(*command, "-O2", "-shared", *cflags, *sources, *libs, "-o", library)
        return Library(library)


class Library:
    """A shared library of compiled graphs and the runtime."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.c = ctypes.CDLL(os.path.abspath(path))
        self.c.tcc_last_error.restype = ctypes.c_char_p
        self.on_twin = hasattr(self.c, "tcc_twin_configure")
        if self.on_twin:  # in its fast mode the twin takes any host pointer for device memory
            self.c.tcc_twin_configure(byref(TwinConfig(mode=1, devices=64)))

    def load(self, name: str = "model") -> Program:
        """With torch.distributed running, every process calls this, and is one rank."""
        return Program(self, name)

    def check(self, function: str, *args: Any) -> None:
        if status := getattr(self.c, function)(*args):
            ours = not function.startswith(("cuda", "nccl"))
            raise RuntimeError(f"{function}: {self.c.tcc_last_error().decode() if ours else f'error {status}'}")


class Program:
    """A compiled graph, ready to run. Close it when done, or use it in a `with`."""

    def __init__(self, library: Library, name: str) -> None:
        self.library, self.name = library, name
        signature = CSignature.in_dll(library.c, f"{name}_signature")
        ports = [Port(signature, i) for i in range(signature.input_count + signature.output_count)]
        self.inputs, self.outputs = ports[: signature.input_count], ports[signature.input_count :]
        self.size: int = signature.ranks
        self.distributed = self.size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized()
        self.ranks = [torch.distributed.get_rank()] if self.distributed else list(range(self.size))
        self.device = torch.device("cpu") if library.on_twin else torch.device("cuda", torch.cuda.current_device())
        self.worlds = (c_void_p * len(self.ranks))()
        self.plans = [c_void_p() for _ in self.ranks]
        self.connect()
        self.on_each_rank(
            lambda i: library.check(f"{name}_create", byref(self.plans[i]), c_void_p(self.worlds[i]), None)
        )

    def connect(self) -> None:
        check = self.library.check
        if not self.library.on_twin:
            check("cudaSetDevice", self.device.index)
        if self.distributed:
            if torch.distributed.get_world_size() != self.size:
                raise RuntimeError(f"{self.name} has {self.size} ranks, and needs as many processes")
            if self.library.on_twin:
                check("cudaSetDevice", self.ranks[0])
            identity = UniqueId()
            if self.ranks == [0]:
                check("ncclGetUniqueId", byref(identity))
            message = [bytes(identity)]
            torch.distributed.broadcast_object_list(message)
            check("ncclCommInitRank", self.worlds, self.size, UniqueId.from_buffer_copy(message[0]), self.ranks[0])
        elif self.size > 1 and not self.library.on_twin:
            raise RuntimeError(f"{self.name} has {self.size} ranks: start a process for each GPU, as torchrun does")
        elif self.size > 1:
            check("ncclCommInitAll", self.worlds, self.size, None)

    def on_each_rank(self, work: Callable[[int], None]) -> None:
        if len(self.ranks) == 1:
            return work(0)
        errors: list[Exception] = []

        def guarded(rank: int, _: Any) -> None:
            try:
                work(rank)
            except Exception as error:
                errors.append(error)

        self.library.c.tcc_twin_run_ranks(self.size, RankMain(guarded), None)
        if errors:
            raise errors[0]

    def cut(self, tensors: Mapping[str, Tensor]) -> dict[str, Blocks]:
        """This process's blocks of those whole tensors that are inputs. Do it once for weights and caches."""
        cut: dict[str, Blocks] = {}
        written = {port.alias for port in self.outputs} if len(self.ranks) > 1 else set()
        for i, port in enumerate(self.inputs):
            if port.name in tensors:
                whole = tensors[port.name]
                cut[port.name] = [
                    port.cut(whole.clone() if i in written else whole, rank, self.device, tensors)
                    if port.is_used(rank)
                    else None
                    for rank in self.ranks
                ]
        return cut

    def checked(self, port: Port, given: Mapping[str, Blocks]) -> Blocks:
        if port.name not in given:
            raise ValueError(f"the input '{port.name}' is missing")
        for rank, block in zip(self.ranks, given[port.name], strict=True):
            if port.is_used(rank) and (block is None or not port.is_block(block, self.device)):
                raise ValueError(
                    f"a block of '{port.name}' must be {port.dtype} {list(port.local_shape)} on {self.device}, "
                    f"with strides {list(port.strides)}, aligned to 16 bytes"
                )
        return given[port.name]

    def run(self, inputs: Mapping[str, Blocks], outputs: Mapping[str, Blocks] | None = None) -> dict[str, Blocks]:
        """Runs on the blocks' own memory: on PyTorch's current stream, or on the twin. Returns the outputs' blocks,
        which are new unless `outputs` has them."""
        slots = [self.checked(port, inputs) for port in self.inputs]
        for port in self.outputs:
            if port.alias is not None:
                slots.append(slots[port.alias])
            elif outputs and port.name in outputs:
                slots.append(self.checked(port, outputs))
            else:
                slots.append([port.new_block(self.device) if port.is_used(rank) else None for rank in self.ranks])
        stream = c_void_p(None if self.library.on_twin else torch.cuda.current_stream(self.device).cuda_stream)

        def run_rank(i: int) -> None:
            pointers = [None if (block := blocks[i]) is None else block.data_ptr() for blocks in slots]
            self.library.check(f"{self.name}_run", self.plans[i], (c_void_p * len(slots))(*pointers), stream)
            if self.library.on_twin:
                self.library.check(f"{self.name}_wait", self.plans[i], stream, 0)

        self.on_each_rank(run_rank)
        return {port.name: blocks for port, blocks in zip(self.outputs, slots[len(self.inputs) :])}

    def __call__(self, blocks: Mapping[str, Blocks] | None = None, /, **tensors: Tensor) -> dict[str, Tensor]:
        """Runs on `blocks`, from `cut`, and on whole `tensors`. Returns the outputs that are not written in place:
        whole, or under torch.distributed this rank's block."""
        inputs = {**(blocks or {}), **self.cut(tensors)}
        results = self.run(inputs)
        orders = {name: next((block for block in each if block is not None), None) for name, each in inputs.items()}
        returned = {port.name: port for port in self.outputs if port.alias is None}
        if self.distributed:
            return {name: block for name in returned if (block := results[name][0]) is not None}
        return {name: port.join(results[name], orders) for name, port in returned.items()}

    def close(self) -> None:
        def close_rank(i: int) -> None:
            getattr(self.library.c, f"{self.name}_destroy")(self.plans[i])
            if self.worlds[i]:
                self.library.check("ncclCommDestroy", c_void_p(self.worlds[i]))
            self.plans[i], self.worlds[i] = c_void_p(), None

        self.on_each_rank(close_rank)

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
