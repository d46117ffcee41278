"""The model's source code: which expression and which module made a call, and how that line would read if changed."""

from __future__ import annotations

import ast
import linecache
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from routelens.files import shareable_path

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_LIBRARIES = (_TORCH, f"{Path(__file__).parents[2]}{os.sep}")
_NOT_MODULES = (_TORCH, f"{Path(__file__).parent}{os.sep}")


class Site(NamedTuple):
    """An expression in the model's code. It prints as file:line."""

    file: str = ""
    line: int = 0
    span: tuple[int | None, ...] = ()  # its last line, its first column and its last

    def __str__(self) -> str:
        return f"{shareable_path(self.file)}:{self.line}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def expression(self) -> ast.expr | ast.AugAssign | None:
        """The expression in the source, if that can be read. It is matched by its end, since its start may vary."""
        with suppress(SyntaxError, ValueError):
            last_line, first, last = self.span
            nodes = ast.walk(ast.parse("".join(linecache.getlines(self.file))))
            kinds = (each for each in nodes if isinstance(each, ast.Call | ast.BinOp | ast.Subscript | ast.AugAssign))
            ending = [each for each in kinds if (each.end_lineno, each.end_col_offset) == (last_line, last)]
            return next((x for x in ending if (x.lineno, x.col_offset) == (self.line, first)), [None, *ending][-1])
        return None

    def patched(self, part: ast.expr | ast.stmt | None, change: Callable[[str], str]) -> Patch | None:
        """The line with the text of `part` changed, if that lies on one line."""
        if part is None or part.lineno != part.end_lineno:
            return None
        line, start, end = linecache.getline(self.file, part.lineno).encode(), part.col_offset, part.end_col_offset
        code = line[:start].decode() + change(line[start:end].decode()) + line[end:].decode()
        return Patch(Site(self.file, part.lineno), code.strip())


class Patch(NamedTuple):
    """A line of code, without its indentation, that should stand in place of the model's own."""

    site: Site
    code: str


# By the id of a function's code, which is held so that the id stays its own. A library's code has no sites.
_SITES: dict[int, tuple[CodeType, dict[int, Site] | None]] = {}


def calling_site() -> Site:
    """The innermost expression of the model's own code."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if id(code := frame.f_code) not in _SITES:
            is_library = code.co_filename.startswith(_LIBRARIES) or Path(code.co_filename).parent.name == "einops"
            _SITES[id(code)] = code, None if is_library else {}
        if (sites := _SITES[id(code)][1]) is not None:
            if (place := frame.f_lasti) not in sites:
                _, *span = next(islice(code.co_positions(), place // 2, None))
                sites[place] = Site(code.co_filename, frame.f_lineno, tuple(span))
            return sites[place]
        frame = frame.f_back
    return Site()


def calling_module(names: dict[int, str]) -> str:
    """The name of the module that is running, read from the stack, since hooks miss a direct call of `.forward`."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_argcount and not frame.f_code.co_filename.startswith(_NOT_MODULES):
            name = names.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
            if name is not None:
                return name
        frame = frame.f_back
    return ""
