"""Fixes written out as the line of code that should stand in place of the model's own."""

import ast
import linecache
from collections.abc import Callable, Collection
from typing import NamedTuple

from routelens.capture.discover.operations import Site

EPSILON = 1e-8


class Patch(NamedTuple):
    site: Site
    code: str  # without its indentation


def with_axis(site: Site, functions: Collection[str], axis: int) -> Patch | None:
    """The line, with `axis` as the axis of its one call of these functions. An axis in a variable is left alone."""

    def change(line: ast.Module) -> bool:
        calls = [each for each in ast.walk(line) if isinstance(each, ast.Call) and _called(each) in functions]
        if len(calls) != 1:
            return False
        [call], value = calls, ast.Constant(axis)
        named = [each for each in call.keywords if each.arg in ("dim", "axis")]
        numbers = [place for place, each in enumerate(call.args) if _is_number(each)]
        if named and _is_number(named[0].value):
            named[0].value = value
        elif numbers and not named and (_called(call) != "norm" or len(numbers) > 1):  # norm(p, dim)
            call.args[numbers[-1]] = value
        elif not named and len(call.args) == 1 and _called(call) == "softmax" and _of_torch(call):
            call.keywords.append(ast.keyword("dim", value))
        else:
            return False
        return True

    return _patched(site, change)


def with_epsilon(site: Site, operation: str) -> Patch | None:
    """The line, with a small number added inside each `sqrt` or `log`, or to each divisor for `div`."""

    def guarded(value: ast.expr) -> ast.expr:
        return ast.BinOp(value, ast.Add(), ast.Constant(EPSILON))

    def change(line: ast.Module) -> bool:
        before = ast.dump(line)
        for each in list(ast.walk(line)):
            match each:
                case ast.BinOp(op=ast.Div()) if operation == "div" and not _is_number(each.right):
                    each.right = guarded(each.right)
                case ast.AugAssign(op=ast.Div()) if operation == "div":
                    each.value = guarded(each.value)
                case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=0.5)) if operation == "pow":
                    each.left = guarded(each.left)
                case ast.Call(args=[argument]) if _called(each) == operation and _of_torch(each):
                    each.args = [guarded(argument)]
                case ast.Call(func=ast.Attribute() as method, args=[]) if method.attr == operation:
                    method.value = guarded(method.value)
        return ast.dump(line) != before

    return _patched(site, change)


def _patched(site: Site, change: Callable[[ast.Module], bool]) -> Patch | None:
    try:
        line = ast.parse(linecache.getline(*site).strip())
    except SyntaxError:  # the statement goes on over several lines
        return None
    return Patch(site, ast.unparse(line)) if change(line) else None


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _of_torch(call: ast.Call) -> bool:
    """Whether it is a function, and not a method of a tensor."""
    return ast.unparse(call.func).rpartition(".")[0] in ("torch", "F", "nn.functional", "torch.nn.functional")


def _is_number(value: ast.expr) -> bool:
    value = value.operand if isinstance(value, ast.UnaryOp) else value
    return isinstance(value, ast.Constant) and type(value.value) in (int, float)
