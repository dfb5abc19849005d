"""Builds graphs into a shared library, and calls them on torch tensors."""

from __future__ import annotations

import ctypes
import difflib
import json
import operator
import os
import pathlib
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy as shallow_copy
from ctypes import byref, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .blocks import Blocks, Cut, memory_of, note_write
from .graph import NOTHING, Graph
from .memory import find_overlap, identity
from .signature import FUNCTIONS, CSignature, CTensor, Orders, Port, declare_functions

NEEDED = (*FUNCTIONS, "tcc_plan_find_specials")  # a library without the last has another signature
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
    kept = pathlib.Path(path).resolve() if path else None
    files = [pathlib.Path(file).resolve() for file in (*graphs, *options) if not isinstance(file, Graph)]
    if kept and kept.exists() and (kept in files or not kept.is_file()):
        raise ValueError(f"cannot keep the library at {path}, which is an input or not a plain file")
    with tempfile.TemporaryDirectory(dir=kept and kept.parent) as directory:
        sources = []
        for i, graph in enumerate(graphs):
            file = pathlib.Path(directory, f"{i}.json")
            if isinstance(graph, Graph):
                graph.save(file)
            sources.append(file.with_suffix(".cu"))
            output_of(tcc, file if isinstance(graph, Graph) else graph, "-o", sources[-1], *options)
            if isinstance(graph, Graph) and (graph.empty_inputs or graph.empty_outputs):
                text = json.dumps(json.dumps([graph.empty_inputs, graph.empty_outputs]))
                with sources[-1].open("a") as source:
                    source.write(f'extern "C" const char *const {graph.name}_empty_tensors = {text};\n')
        cflags, libs = (output_of(tcc, flag, "--device", device).split() for flag in ("--cflags", "--libs"))
        if device == "host":
            command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-fPIC", "-Wl,-Bsymbolic", "-x", "c++"]
            libs = ["-Wl,--whole-archive", *libs[:2], "-Wl,--no-whole-archive", *libs[2:]]
        else:
            command = [*shlex.split(os.environ.get("NVCC", "nvcc")), *output_of(tcc, "--nvcc-flags").split()]
            command += ["-cudart", "shared", "-Xcompiler", "-fPIC"]
            libs = [f"-Xlinker=--undefined={name}" for name in NEEDED] + libs
        library = pathlib.Path(directory, "graphs.so")
        output_of(*command, "-O2", "-shared", *cflags, *sources, *libs, "-o", library)
        return Library(library.replace(kept) if kept else library)


class Library:
    """A shared library of compiled graphs and the runtime."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # For a name that it has seen, dlopen returns what it loaded then, though the file is now another.
        with tempfile.TemporaryDirectory() as directory:
            self.c = ctypes.CDLL(shutil.copy(path, directory))
        if not all(hasattr(self.c, name) for name in NEEDED):
            raise RuntimeError(f"{path} was not built by this release of tcc_torch.build; build it again")
        declare_functions(self.c)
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
        ports = [Port(library.c, signature, i) for i in range(signature.input_count + signature.output_count)]
        self.inputs, self.outputs = ports[: signature.input_count], ports[signature.input_count :]
        empty = f"{name}_empty_tensors"
        listed = ctypes.c_char_p.in_dll(library.c, empty).value if hasattr(library.c, empty) else None
        self.empty_inputs, self.empty_outputs = json.loads(listed or "[{}, {}]")
        self.written = {ports[port.alias].name for port in self.outputs if port.alias is not None}
        order_names = {name for port in ports for name in port.order_names.values()}
        self.order_ports = [port for port in self.inputs if port.name in order_names]
        self.has_checks = bool(signature.check_count)
        self.size: int = signature.ranks
        self.distributed = self.size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized()
        self.ranks = [torch.distributed.get_rank()] if self.distributed else list(range(self.size))
        self.device = torch.device("cpu") if library.on_twin else torch.device("cuda", torch.cuda.current_device())
        self.worlds = (c_void_p * len(self.ranks))()
        self.plans = [c_void_p() for _ in self.ranks]
        self.signature, self.largest = signature, self
        self.ranges = {size.name.decode(): (size.least, size.most) for size in signature.sizes[: signature.size_count]}
        self.sizes: dict[str, int] = {}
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

    def at(self, **sizes: int) -> Program:
        """The same plan, with the blocks that it has at these sizes. Whole tensors and cuts give them unasked."""
        if sizes.keys() != self.ranges.keys():
            raise ValueError(f"{self.name} needs the sizes {list(self.ranges)}, not {list(sizes)}; give them with `at`")
        for name, (least, most) in self.ranges.items():
            if not least <= sizes[name] <= most:
                raise ValueError(f"'{name}' is {sizes[name]}, and {self.name} was compiled for {least} to {most}")
        sized, signature, largest = shallow_copy(self), CSignature(), self.largest
        sized.sizes = {name: sizes[name] for name in self.ranges}
        signature.tensors = (CTensor * (len(self.inputs) + len(self.outputs)))()
        numbers = (c_int64 * len(sizes))(*sized.sizes.values())
        self.library.c.tcc_signature_at(self.signature, numbers, signature.tensors, signature)
        sized.inputs, sized.outputs = (
            [Port(self.library.c, signature, port.index) if port.varies else port for port in ports]
            for ports in (largest.inputs, largest.outputs)
        )
        return sized

    def sized_for(self, inputs: Mapping[str, Tensor | Blocks], *, complete: bool = True) -> Program:
        """Unless `complete`, a size that the inputs leave open does not matter."""
        if self.sizes or not self.ranges:
            return self
        names, found = list(self.ranges), dict[str, tuple[int, str]]()
        for port in (port for port in self.inputs if port.varies):
            x = inputs.get(port.name)
            shape = x.port.shape if isinstance(x, Cut) else x.shape if isinstance(x, Tensor) else ()
            for number, size in port.sizes_from(shape).items():
                first, giver = found.setdefault(names[number], (size, port.name))
                if size != first:
                    both = f"{first} in '{giver}', and {size} in '{port.name}'"
                    raise ValueError(f"the inputs disagree about '{names[number]}': it is {both}")
        others = {} if complete else {name: most for name, (_, most) in self.ranges.items()}
        return self.at(**others | {name: size for name, (size, _) in found.items()})

    def refuse_unknown(self, names: Iterable[str], ports: Sequence[Port], kind: str) -> None:
        known = [port.name for port in ports]
        if unknown := sorted(set(names).difference(known)):
            near = difflib.get_close_matches(unknown[0], known, n=1)
            hint = f"; did you mean '{near[0]}'?" if near else ""
            raise ValueError(f"{self.name} has no {kind} {', '.join(map(repr, unknown[:5]))}{hint}")

    def orders(self, inputs: Mapping[str, Blocks]) -> Orders:
        orders = {}
        for port in self.order_ports:
            blocks = inputs.get(port.name, [])
            if isinstance(blocks, Cut):
                blocks.load({})
            for block in (block for block in blocks if block is not None):
                order = orders[port.name] = block.to("cpu", torch.int32, copy=True).contiguous()
                if not torch.equal(order.sort().values, torch.arange(port.shape[0], dtype=torch.int32, device="cpu")):
                    raise ValueError(f"the order '{port.name}' is not a permutation of {port.shape[0]} indices")
        return orders

    def unloaded(self, tensors: Mapping[str, Tensor]) -> dict[str, Cut]:
        ports = (port for port in self.inputs if port.name in tensors)
        return {port.name: Cut(port, tensors[port.name], self.ranks, self.device) for port in ports}

    def cut(self, tensors: Mapping[str, Tensor], *, copy: bool = False) -> dict[str, Blocks]:
        """This process's blocks of whole inputs. They stand for the tensors: each run sees what those then hold, and
        writes state back to them. With `copy`, the blocks stand alone, and no run needs to copy anything."""
        cuts = self.sized_for(tensors, complete=False).unloaded(tensors)
        taken = {identity(tensors[name]) for name in cuts}  # a state dict has a tied weight under several names
        tied = {name for name, x in tensors.items() if isinstance(x, Tensor) and identity(x) in taken}
        self.refuse_unknown(tensors.keys() - tied, self.inputs, "input")
        orders = self.orders(cuts)
        for name, cut in cuts.items():
            cut.load(orders, written=name in self.written and not copy, views=not copy)
            if copy:
                cut.whole = None
        return dict(cuts)

    def checked(self, port: Port, given: Mapping[str, Blocks], orders: Orders, written: bool) -> Blocks:
        if port.name not in given:
            raise ValueError(f"the input '{port.name}' is missing")
        blocks = given[port.name]
        if isinstance(blocks, Tensor) or len(blocks) != len(self.ranks):
            raise ValueError(f"'{port.name}' must be a list of {len(self.ranks)} blocks; cut a whole tensor first")
        if isinstance(blocks, Cut):
            if blocks.port is not port and blocks.port.distribution != port.distribution:
                raise ValueError(f"'{port.name}' was cut for another shape or sharding than it has in {self.name}")
            blocks.load(orders, written)
        for rank, block in zip(self.ranks, blocks):
            if port.is_used(rank) and (block is None or not port.is_block(block, self.device)):
                raise ValueError(
                    f"a block of '{port.name}' must be {port.dtype} {list(port.local_shape)} on {self.device}, "
                    f"with strides {list(port.strides)}, aligned to 16 bytes"
                )
        return blocks

    def run(
        self, inputs: Mapping[str, Blocks], outputs: Mapping[str, Blocks] | None = None, *, wait: bool = True
    ) -> dict[str, Blocks]:
        """Runs on the blocks' own memory: on PyTorch's current stream, or on the twin. Returns the outputs' blocks,
        which are new unless `outputs` has them. If the graph has checks it waits, and raises if one fails, unless the
        caller is to call `wait` later."""
        if (sized := self.sized_for(inputs)) is not self:
            return sized.run(inputs, outputs, wait=wait)
        outputs = outputs or {}
        # Graphs that share their state need not each read all of it.
        shared = {name for name, x in inputs.items() if isinstance(x, Cut) and x.port.name == name}
        self.refuse_unknown(inputs.keys() - shared, self.inputs, "input")
        self.refuse_unknown(outputs, self.outputs, "output")
        orders = self.orders(inputs)
        slots = [self.checked(port, inputs, orders, port.name in self.written) for port in self.inputs]
        given = [(port.name, blocks, port.name in self.written) for port, blocks in zip(self.inputs, slots)]
        for port in self.outputs:
            if port.alias is not None:
                slots.append(slots[port.alias])
                if not all(map(operator.is_, outputs.get(port.name, []), slots[-1])):
                    raise ValueError(f"'{port.name}' is written in place, to '{self.inputs[port.alias].name}'")
            elif port.name in outputs:
                slots.append(self.checked(port, outputs, orders, True))
                given.append((port.name, slots[-1], True))
            else:
                slots.append([port.new_block(self.device) if port.is_used(rank) else None for rank in self.ranks])
        written = [blocks for _, blocks, is_written in given if is_written]
        if written and (pair := find_overlap((name, x, w) for name, blocks, w in given for x in memory_of(blocks))):
            raise ValueError("'{}' is written, but shares memory with '{}'".format(*pair))
        try:
            self.launch(slots, wait and self.has_checks)
        finally:
            for blocks in written:
                note_write(blocks)
        return {port.name: blocks for port, blocks in zip(self.outputs, slots[len(self.inputs) :])}

    def stream(self) -> c_void_p:
        return c_void_p(None if self.library.on_twin else torch.cuda.current_stream(self.device).cuda_stream)

    def launch(self, slots: Sequence[Blocks], wait: bool) -> None:
        def run_rank(i: int) -> None:
            pointers = [None if (block := blocks[i]) is None else block.data_ptr() for blocks in slots]
            args = (c_void_p * (len(slots) + len(self.sizes)))(*pointers, *self.sizes.values())
            self.library.check(f"{self.name}_run", self.plans[i], args, self.stream())
            if wait or self.library.on_twin:  # PyTorch does not wait for the twin's streams
                self.wait_for_rank(i)

        self.on_each_rank(run_rank)

    def wait_for_rank(self, i: int) -> None:
        self.library.check(f"{self.name}_wait", self.plans[i], self.stream(), 0)

    def wait(self) -> None:
        """Waits for the runs on the current stream, and raises RuntimeError if a check has failed in one."""
        self.on_each_rank(self.wait_for_rank)

    def __call__(self, blocks: Mapping[str, Blocks] | None = None, /, **tensors: Tensor) -> dict[str, Tensor]:
        """Runs on `blocks`, from `cut`, and on whole `tensors`. Returns the outputs that are not written in place:
        whole, or under torch.distributed this rank's block."""
        if (sized := self.sized_for({**(blocks or {}), **tensors})) is not self:
            return sized(blocks, **tensors)
        for name, shape in self.empty_inputs.items():
            if name in tensors and list(tensors.pop(name).shape) != shape:
                raise ValueError(f"'{name}' must have the shape {shape}")
        self.refuse_unknown(tensors, self.inputs, "input")
        inputs = {**(blocks or {}), **self.unloaded(tensors)}
        orders, results = self.orders(inputs), self.run(inputs)
        returned = {port.name: port for port in self.outputs if port.alias is None}
        if self.distributed:
            return self.with_empty([(name, block) for name in returned if (block := results[name][0]) is not None])
        return self.with_empty([(name, port.join(results[name], orders)) for name, port in returned.items()])

    def with_empty(self, results: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
        if self.empty_outputs and [port.name for port in self.outputs] == [NOTHING]:
            results = []
        for name, (shape, dtype, place) in self.empty_outputs.items():
            results.insert(place, (name, torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)))
        return dict(results)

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
