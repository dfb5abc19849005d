"""Finds the line of the model that an error is about."""

import os
import re
import sysconfig
from collections.abc import Iterable
from typing import NamedTuple

import torch

HERE = os.path.dirname(__file__) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
PYTHON = sysconfig.get_path("stdlib") + os.sep


class Line(NamedTuple):
    file: str
    number: int
    code: str

    def says(self, message: str) -> str:
        return f"{self.file}:{self.number}: {message}\n    {self.code}" if self.file else message


def is_library(file: str) -> bool:
    is_python = file.startswith(PYTHON) and "-packages" not in file
    return is_python or file.startswith(("<eval", "<frozen", TORCH, HERE)) and file != HERE + "decoder.py"


def model_line(stack: Iterable[str]) -> Line:
    """The innermost frame of a printed stack that is the model's own, or else PyTorch's."""
    frames = re.findall(r'File "(.*)", line (\d+).*(?:\n {4}\s*(.*))?', "".join(stack))
    own = [frame for frame in frames if not is_library(frame[0])] or frames
    return Line(own[-1][0], int(own[-1][1]), own[-1][2]) if own else Line("", 0, "")
