"""Keeps built libraries on disk, in the folder and the form of the cache of `tcc run`, whose variables it follows."""

import contextlib
import functools
import hashlib
import json
import os
import pathlib
import shlex
import shutil
import stat
import tempfile
from collections.abc import Sequence

from .graph import Graph
from .program import Library, build, output_of

DIGITS, DEFAULT_MEGABYTES = 64, 512


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def private_folder() -> pathlib.Path | None:
    """Entries are code that will be run, so nobody else may be able to write them."""
    usual = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tcc")
    folder = pathlib.Path(os.environ.get("TCC_CACHE_DIR") or usual, f"builds-{os.geteuid()}")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    status = folder.lstat()
    return (
        folder if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o77 else None
    )


@functools.cache
def toolchain(tcc: str, compiler: str, device: str) -> list[object]:
    """All that a library is made of, but for its graph and options."""
    flags = [word for flag in ("--cflags", "--libs") for word in output_of(tcc, flag, "--device", device).split()]
    folders = [pathlib.Path(word[2:]) for word in flags if word.startswith(("-I", "-L"))]
    files = [pathlib.Path(shutil.which(tcc) or tcc)]
    for folder in folders:
        files += sorted(folder.glob("libtccrt*" if f"-L{folder}" in flags else "**/tcc*"))
    contents = [digest(file.read_bytes()).decode() for file in files if file.is_file()]
    return [flags, contents, compiler, output_of(*shlex.split(compiler), "--version")]


def key_of(graph: Graph, options: Sequence[str], device: str) -> str:
    compiler = os.environ.get("CXX", "c++") if device == "host" else os.environ.get("NVCC", "nvcc")
    files = [pathlib.Path(option.rpartition("=")[2]) for option in options]  # such as a target's
    parts = [
        graph.to_dict(),
        list(options),
        [digest(file.read_bytes()).decode() for file in files if file.is_file()],
        toolchain(os.environ.get("TCC", "tcc"), compiler, device),
        os.environ.get("TCC_CACHE_KEY"),
    ]
    return digest(json.dumps(parts).encode()).decode()


def trim(folder: pathlib.Path) -> None:
    room = int(os.environ.get("TCC_CACHE_MB") or DEFAULT_MEGABYTES) << 20
    entries = [(file.stat(), file) for file in folder.iterdir() if file.is_file()]
    for status, file in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        room -= status.st_size
        if room < 0:
            file.unlink()


def cached_build(graph: Graph, options: Sequence[str], device: str) -> Library:
    """An entry is the library and then its digest. One that cannot be read or written only costs a build."""
    folder = private_folder()
    if not folder:
        return build(graph, options=options, device=device)
    entry = folder / key_of(graph, options, device)
    with tempfile.TemporaryDirectory() as work:
        file = pathlib.Path(work, "graph.so")
        with contextlib.suppress(OSError):
            data = entry.read_bytes()
            if digest(data[:-DIGITS]) == data[-DIGITS:]:
                os.utime(entry)
                file.write_bytes(data[:-DIGITS])
                return Library(file)
        library = build(graph, options=options, device=device, path=file)
        with contextlib.suppress(OSError):
            data = file.read_bytes()
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as new:
                new.write(data + digest(data))
            os.replace(new.name, entry)
            trim(folder)
        return library
