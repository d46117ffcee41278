"""Fixes written out as the line of code that should stand in place of the model's own."""

import ast

from routelens.capture.discover import operations as ops
from routelens.capture.discover.operations import Node
from routelens.capture.discover.source import Patch

EPSILON = "1e-8"


def with_axis(node: Node, axis: int) -> Patch | None:
    """The call with another axis. One that is held in a variable is left alone: other callers may set it."""
    if not (call := _call_of(node)):
        return None
    place = (2 if node.name in ops.NORMS else 1) - (len(node.args) > len(call.args))  # a method lacks the first
    given = [each.value for each in call.keywords if each.arg in ("dim", "axis")] or call.args[place : place + 1]
    if not given and node.name in ops.SOFTMAXES and call.args:
        return node.site.patched(call.args[0], lambda text: f"{text}, dim={axis}")
    is_number = given and ast.unparse(given[0]).removeprefix("-").isdecimal()
    return node.site.patched(given[0], lambda _: str(axis)) if is_number else None


def with_epsilon(node: Node) -> Patch | None:
    """The call with a small number added to its divisor, or inside its root or logarithm."""
    match node.site.expression():
        case ast.BinOp(op=ast.Div(), right=part) | ast.AugAssign(value=part) | ast.BinOp(op=ast.Pow(), left=part):
            return node.site.patched(part, lambda text: f"({text} + {EPSILON})")
        case ast.Call(func=ast.Attribute(value=tensor), args=given) if _call_of(node):
            part = ([tensor, *given] if len(node.args) > len(given) else given)[node.name in ops.DIVISIONS]
            guarded = f"({{}} + {EPSILON})" if part is tensor else f"{{}} + {EPSILON}"
            return node.site.patched(part, guarded.format)
    return None


def not_in_place(node: Node) -> Patch | None:
    """b += x as b = b + x."""
    match whole := node.site.expression():
        case ast.AugAssign(target=ast.Name(id=name), op=op, value=value):
            return node.site.patched(whole, lambda _: f"{name} = {ast.unparse(ast.BinOp(ast.Name(name), op, value))}")
    return None


def without(node: Node) -> Patch | None:
    """The line with a division or a method's call left out."""
    match whole := node.site.expression():
        case ast.BinOp(left=kept) | ast.Call(func=ast.Attribute(value=kept), args=[]):
            return node.site.patched(whole, lambda _: ast.unparse(kept))
        case ast.AugAssign():
            return node.site.patched(whole, lambda _: "pass")
    return None


def _call_of(node: Node) -> ast.Call | None:
    """The call that made a node, unless that was a module or a helper of torch's which calls it in turn."""
    call = node.site.expression()
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return None
    is_module = ast.unparse(call.func.value) == "self"
    return call if not is_module and node.name.endswith(call.func.attr.rstrip("_")) else None
