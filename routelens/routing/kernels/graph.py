"""Record a torch function as a graph of elementwise operations and reductions, for `lanes` to compile.

The function really runs, so torch works out every shape, view and derivative. A view is no node: it shares its
base's storage, and its strides say how to read that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from routelens.routing.kernels import tiles
from routelens.routing.kernels.tiles import maximum, where

# True and false are 1 and 0.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -0.0 - a,
    "clone": lambda a: a,
    "maximum": maximum,
    "minimum": lambda a, b: where(a > b, b, a),
    "gt": lambda a, b: where(a > b, 1.0, 0.0),
    "lt": lambda a, b: where(a < b, 1.0, 0.0),
    "where": lambda condition, a, b: where(condition > 0.0, a, b),
    "sqrt": tiles.sqrt,
    "exp": lambda a: tiles.exp(where(a > 88.0, 88.0, a)),
    "log": tiles.log,
}
REDUCTIONS = {"sum": ("add", 0.0), "amax": ("maximum", -math.inf)}  # each one's step and its start
# Other operations in terms of those above. Torch's own decompositions supply the rest.
REWRITTEN: dict[str, Callable[..., Tensor]] = {
    "rsub": lambda a, b: -a + b,
    "reciprocal": lambda a: torch.ones_like(a) / a,
    "rsqrt": lambda a: 1 / a.sqrt(),
    "pow": lambda a, power: {0.5: a.sqrt, 1: a.clone, 2: lambda: a * a}[power](),
    "abs": lambda a: a.maximum(-a),
    "log1p": lambda a: (1 + a).log(),
    "asinh": lambda a: (a.abs() + (a * a + 1).sqrt()).log() * torch.where(a > 0, 1, -1),
    "clamp_min": lambda a, low: a.maximum(a.new_full((), low)),
    "clamp_max": lambda a, high: a.minimum(a.new_full((), high)),
    "clamp": lambda a, low, high: a.clamp_min(low).clamp_max(high),
    "lerp": lambda a, b, share: a + share * (b - a),
    "le": lambda a, b: torch.where(a > b, False, True),
    "ge": lambda a, b: torch.where(a < b, False, True),
    "eq": lambda a, b: (a <= b) * (a >= b),
    "logical_and": torch.mul,
    "_to_copy": lambda a, dtype, **_: a * torch.ones((), dtype=dtype),
    "mean": lambda a, axes=(), keepdim=False: (total := a.sum(axes, keepdim)) * (total.numel() / a.numel()),
    **dict.fromkeys(["mm", "bmm"], lambda a, b: (a.unsqueeze(-2) * b.mT.unsqueeze(-3)).sum(-1)),
}


@dataclass(eq=False)
class Node:
    """At each index of `shape`, `operation` of the `operands` goes to the element that `strides` point to."""

    operation: str  # or "given", for an argument or a constant
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along an axis that is reduced, or of length 1
    operands: tuple[View | float, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(length for length, stride in zip(self.shape, self.strides, strict=True) if stride)


class View(NamedTuple):
    """How the elements of `node` lie along the axes of whatever reads them."""

    node: Node
    strides: tuple[int, ...]
    offset: int = 0


class Graph(NamedTuple):
    arguments: list[Node]
    constants: dict[Node, Tensor]
    steps: list[Node]  # in the order in which they ran
    results: list[Node]


def record(function: Callable[..., Sequence[Tensor]], examples: list[Tensor]) -> Graph:
    """`function` may not branch on values. An operation that the graph cannot hold raises NotImplementedError."""
    recorder = _Recorder()
    arguments = [recorder.bind(each, Node("given", each.shape, _strides(each))) for each in examples]
    with recorder:
        found = function(*examples)
    # Each result is a contiguous copy, whatever the function returned.
    results = [
        Node("clone", each.shape, _strides(each.new_empty(each.shape)), (recorder.read(each, each.shape),))
        for each in found
    ]
    return Graph(arguments, recorder.constants, [*recorder.steps.values(), *results], results)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple(stride * (length > 1) for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[Node, Tensor] = {}
        self.steps: dict[tuple[Any, ...], Node] = {}  # by what they compute, so that nothing is computed twice
        self._holders: dict[int, tuple[Node, Tensor]] = {}  # Holding the tensor keeps its address from being reused.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch takes a second to import its compiler.

    def bind(self, tensor: Tensor, node: Node) -> Node:
        self._holders[_storage(tensor)] = node, tensor
        return node

    def read(self, value: Tensor | float, shape: tuple[int, ...]) -> View | float:
        if not isinstance(value, Tensor):
            return float(value)
        if self._varies(value):
            return View(self._holders[_storage(value)][0], _strides(value.expand(shape)), int(value.storage_offset()))
        constant = value.detach().float().contiguous()
        if constant.min() == constant.max():
            return float(constant.max())
        node = Node("given", constant.shape, _strides(constant))
        self.constants[node] = constant
        return View(node, _strides(constant.expand(shape)))

    def _varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and _storage(value) in self._holders

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        reads_no_value = name.startswith("new_") or name.endswith(("_like", "_view")) or function.is_view
        if reads_no_value or not any(map(self._varies, tree_leaves(args))):
            return function(*args, **kwargs)
        if name.endswith("_"):  # in place: the storage gets a new node
            with self:
                changed = getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            if _strides(changed) != _strides(args[0]) or args[0].untyped_storage().nbytes() != args[0].nbytes:
                raise NotImplementedError(f"{function} on part of a tensor")
            self.bind(args[0], self._holders[_storage(changed)][0])
            return args[0]
        if name in REDUCTIONS:
            result, shape = function(*args, **kwargs), args[0].shape
            axes = [axis % len(shape) for axis in args[1]] if args[1:] and args[1] else range(len(shape))
            target = result.view([1 if axis in axes else length for axis, length in enumerate(shape)]).expand(shape)
            args = args[:1]
        elif name in ELEMENTWISE and kwargs.get("alpha", 1) == 1:
            result = target = function(*args, **kwargs)
        elif simpler := REWRITTEN.get(name) or decomposition_table.get(function):
            with self:
                return simpler(*args, **kwargs)
        else:
            raise NotImplementedError(f"no kernel code for {function}")
        step = (name, target.shape, _strides(target), tuple(self.read(each, target.shape) for each in args))
        self.bind(result, self.steps.setdefault(step, Node(*step)))
        return result
