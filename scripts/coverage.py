#!/usr/bin/env python3
"""Prints the share of lines that ran in each directory of a --coverage build, and fails if one is under its floor."""

import json
import pathlib
import subprocess
import sys
from collections import defaultdict

FLOORS = {"cmd": 0, "lib": 0, "ir": 90, "codegen": 90, "runtime": 90}


def lines_run(build: pathlib.Path) -> dict[str, dict[int, bool]]:
    files: dict[str, dict[int, bool]] = defaultdict(dict)
    notes = [str(path) for path in sorted(build.rglob("*.gcno")) if "_test" not in path.name]
    output = subprocess.run(["gcov", "--json-format", "--stdout", *notes], capture_output=True, check=True).stdout
    for document in output.splitlines():
        for file in json.loads(document)["files"]:
            lines = files[file["file"].removeprefix("./")]
            for line in file["lines"]:
                lines[line["line_number"]] = lines.get(line["line_number"], False) or line["count"] > 0
    return files


def main() -> int:
    build = pathlib.Path(sys.argv[1])
    files = lines_run(build)
    missed = [f"{name}:{number}\n" for name in sorted(files) for number, ran in sorted(files[name].items()) if not ran]
    (build / "missed.txt").write_text("".join(missed))
    status = 0
    for directory, floor in FLOORS.items():
        ran = [ran for name, lines in files.items() if name.startswith(directory + "/") for ran in lines.values()]
        share = 100 * sum(ran) / len(ran)
        print(f"{directory + '/':9} {share:5.1f}% of {len(ran)} lines" + f", under {floor}%" * (share < floor))
        status |= share < floor
    print(f"the lines that never ran are in {build}/missed.txt")
    return status


if __name__ == "__main__":
    sys.exit(main())
