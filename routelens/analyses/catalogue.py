"""The built-in analyses, read from their files without importing them, so that `routelens --help` is quick."""

import ast
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    module: str
    help: str


@cache
def built_in_analyses() -> dict[str, Entry]:
    """The module and docstring of each class in this folder that has `@register_analysis("name")`, by that name."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*.py")):
        text = path.read_text(encoding="utf-8")
        for node in ast.parse(text).body if "\n@register_analysis(" in text else ():
            match node:
                case ast.ClassDef(decorator_list=[ast.Call(ast.Name("register_analysis"), [ast.Constant(str(name))])]):
                    found[name] = Entry(f"{__package__}.{path.stem}", ast.get_docstring(node) or "")
    return found
