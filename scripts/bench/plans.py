"""What the benchmarks of plans share: compiling a graph and reading its report."""

import json
import os
import pathlib
import subprocess
import tempfile
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[2]
TCC = os.environ.get("TCC", str(ROOT / "build" / "tcc"))

Json = dict[str, Any]


def workload(name: str) -> pathlib.Path:
    return ROOT / "testdata" / "workloads" / f"{name}.yaml"


def save(tree: Json, folder: pathlib.Path) -> pathlib.Path:
    path = folder / "graph.json"
    path.write_text(json.dumps(tree))
    return path


def report(graph: pathlib.Path | Json, *flags: str) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(graph, dict):
            graph = save(graph, pathlib.Path(folder))
        subprocess.run([TCC, str(graph), "-o", f"{folder}/k.cu", "--report", f"{folder}/r.json", *flags], check=True)
        result: Json = json.loads(pathlib.Path(folder, "r.json").read_text())
        return result


def print_table(title: str, heading: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    widths = [max(len(row[i]) for row in [heading, *rows]) for i in range(len(heading))]
    for row in [heading, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
