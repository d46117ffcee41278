"""A user's file, which a test may edit as a message tells it to."""

import linecache
from itertools import count
from textwrap import dedent, indent

HEAD = """import torch
from torch import nn
from torch.nn import functional as F
import routelens


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gate = nn.Parameter(0.5 * torch.randn(5, 3, 4, 4)), nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("start", torch.zeros(6, 5, 3))

    def forward(self, x):
"""
SHAPE = (6, 5, 4)
_NUMBERS = count()


class Script:
    def __init__(self, folder, forward):
        self.folder = folder
        self.write(HEAD + indent(dedent(forward).strip(), " " * 8) + "\n")

    def write(self, text):
        self.text, self.path = text, self.folder / f"net{next(_NUMBERS)}.py"
        self.path.write_text(text)

    def model(self):
        linecache.checkcache()
        exec(compile(self.text, str(self.path), "exec"), names := {})
        return names["Net"]()

    def replace_line(self, number, code):
        lines = self.text.splitlines()
        lines[number - 1] = lines[number - 1].replace(lines[number - 1].strip(), code)
        self.write("\n".join(lines) + "\n")
