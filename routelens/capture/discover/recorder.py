"""Records which tensor came from which during a forward pass, and keeps the few values that a trace needs."""

from __future__ import annotations

import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from routelens.capture.discover import operations as ops
from routelens.capture.discover.operations import Node, Site, Slot
from routelens.models.wrapping import named_modules

# What a tensor depends on. UNSUMMED: on links, with no sum in between.
DATA, WEIGHTS, UNSUMMED = 1, 2, 4

Key = tuple[Site, str, int]  # a line, an operation, and how often it had run there: the same in every pass
Alter = Callable[[Key, Tensor], Tensor]

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
LIBRARIES = (_TORCH, f"{Path(__file__).parents[2]}{os.sep}")
_PLAIN = (int, float, str, slice, torch.dtype, torch.device, torch.memory_format, type(None), type(...))
_SEQUENCES = (list, tuple)
_WEIGHING = ops.PRODUCTS | {"matmul", "bmm", "einsum"}
_SUMMING = ops.REDUCTIONS | ops.CONTRACTIONS
_KEPT = ops.SOFTMAXES | {"topk"}
_LINKS = ops.SOFTMAXES | {"mark", "constant"}


class OpRecorder(TorchFunctionMode):
    """`alter` may replace any result. With `keep_all`, `values` holds every tensor."""

    def __init__(self, model: nn.Module, keep_all: bool = False, alter: Alter | None = None) -> None:
        super().__init__()
        self.model, self.keep_all, self.alter = model, keep_all, alter
        self.nodes: list[Node] = []
        self.values: dict[int, Tensor] = {}
        self._known: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._writes: dict[int, Slot] = {}  # the latest in-place write to each storage
        self._borrowed: dict[int, Slot] = {}  # kept values that still share their storage with the model
        self._sum_sizes: set[int] = set()
        self._constants: dict[int, Tensor] = {}  # those that were factors since the last softmax, as they were used
        self._calls: Counter[tuple[Site, str]] = Counter()

    def inputs(self, given: Any) -> Any:
        """Note the model's arguments, and return those that it is to be called with."""
        arguments = tree_map_only(Tensor, partial(self._altered, ("", 0), "input"), given) if self.alter else given
        for tensor in tensors_in(arguments):
            self._add(Node("input", tensor.shape, DATA), tensor)
        return arguments

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, in_place = _described(func)
        if name in _WEIGHING and not in_place:
            args = [self._weight(arg) if isinstance(arg, Tensor) else arg for arg in args]
        if in_place or (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)):
            self._rescue(kwargs["out"] if kwargs and "out" in kwargs else args[:1])
        result = func(*args, **kwargs) if kwargs else func(*args)
        several = isinstance(result, _SEQUENCES) and len(result) > 0 and isinstance(result[0], Tensor)
        if not (several or in_place or isinstance(result, Tensor)):
            return result

        operands: list[int] = []
        given = tuple([self._without_tensors(arg, operands) for arg in args])
        named = {key: self._without_tensors(value, operands) for key, value in kwargs.items()} if kwargs else None
        used = () if name in ops.FILLS else tuple(operands[:1] if name in ops.LIKES else operands)
        flags = 0
        for operand in used:
            flags |= self.nodes[operand].flags
        summed = flags & UNSUMMED and name in _SUMMING
        flags = flags | UNSUMMED if name in _LINKS else flags & ~UNSUMMED if summed else flags
        site, owner = _site(), self._owner() if name in _LINKS else None

        if several:
            result = tree_map_only(Tensor, partial(self._altered, site, name), result) if self.alter else result
            for part, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._add(Node(name, each.shape, flags, used, func, given, named, site, part), each)
        elif in_place:
            if args and isinstance(written := args[0], Tensor):
                if self.alter and (altered := self._altered(site, name, written)) is not written:
                    written.copy_(altered)
                node = Node(name, written.shape, flags, used, func, given, named, site)
                self._writes[_storage(written)] = self._add(node, written)
        else:
            result = self._altered(site, name, result) if self.alter else result
            if name in _LINKS:
                self._constants.clear()
            if summed:
                self._sum_sizes.add(result.numel())
            self._add(Node(name, result.shape, flags, used, func, given, named, site, None, owner), result)
        return result

    def _add(self, node: Node, tensor: Tensor) -> Slot:
        slot = Slot(len(self.nodes))
        self.nodes.append(node)
        self._known[id(tensor)] = (weakref.ref(tensor), slot)
        # Links, the experts that a gate chose, and what may be squashed outputs.
        if node.name in _KEPT or (node.name in ops.SCALINGS and tensor.numel() in self._sum_sizes):
            self.values[slot] = tensor if self.keep_all else tensor.detach()
            self._borrowed[_storage(tensor)] = slot
        elif node.name in _LINKS:  # a copy, since it may be a buffer that the model fills again
            self.values[slot] = tensor.detach().clone()
        elif self.keep_all:
            self.values[slot] = tensor
        return slot

    def _rescue(self, targets: Any) -> None:
        """A kept value is copied only before it is overwritten."""
        for target in tensors_in(targets) if self._borrowed else ():
            if (slot := self._borrowed.pop(_storage(target), None)) is not None:
                self.values[slot] = self.values[slot].clone()

    def slot_of(self, tensor: Tensor) -> Slot:
        entry = self._known.get(id(tensor))
        slot = entry[1] if entry and entry[0]() is tensor else self._add(self._stranger(tensor), tensor)
        if self._writes and (write := self._writes.get(_storage(tensor), slot)) > slot:
            flags = self.nodes[slot].flags | self.nodes[write].flags  # it was written to through another view
            return self._add(Node("written", tensor.shape, flags, (slot, write)), tensor)
        return slot

    def _stranger(self, tensor: Tensor) -> Node:
        if isinstance(tensor, nn.Parameter):
            return Node("parameter", tensor.shape, WEIGHTS)
        # Variable(x) makes a new tensor object without telling us.
        for reference, slot in reversed(self._known.values()):
            other = reference()
            if other is not None and self.nodes[slot].shape == tensor.shape and _same_memory(other, tensor):
                return Node("alias", tensor.shape, self.nodes[slot].flags, (slot,), Tensor.detach, (slot,))
        return Node("outside", tensor.shape, 0)

    def _weight(self, tensor: Tensor) -> Tensor:
        """EM routers fill their first links with a constant. Give each constant factor a node, in case."""
        slot = self.slot_of(tensor)
        if (
            self.nodes[slot].flags
            or tensor.ndim < 2
            or not tensor.is_floating_point()
            or tensor.layout != torch.strided
        ):
            return tensor
        if slot in self._constants:
            return self._constants[slot]
        site = _site()
        weight = tensor[...]  # another object, so that the constant keeps its own node
        weight = self._altered(site, "constant", weight) if self.alter else weight
        owner = self._owner()
        self._add(
            Node("constant", tensor.shape, UNSUMMED, (slot,), Tensor.detach, (slot,), None, site, None, owner), weight
        )
        return self._constants.setdefault(slot, weight)

    def _without_tensors(self, value: Any, operands: list[int]) -> Any:
        if isinstance(value, Tensor):
            operands.append(slot := self.slot_of(value))
            return slot
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, _SEQUENCES):
            items = [self._without_tensors(item, operands) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value.tolist() if hasattr(value, "tolist") else type(value)  # NumPy's sizes and indices

    def _altered(self, site: Site, name: str, tensor: Tensor) -> Tensor:
        assert self.alter is not None
        self._calls[site, name] += 1
        return self.alter((site, name, self._calls[site, name]), tensor)

    @cached_property
    def _module_names(self) -> dict[int, str]:
        return {id(module): name for name, module in named_modules(self.model)}

    def _owner(self) -> str:
        """From the stack and not from hooks, which do not fire when a parent calls `.forward` itself."""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            if frame.f_code.co_argcount and not frame.f_code.co_filename.startswith(_TORCH):
                name = self._module_names.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
                if name is not None:
                    return name
            frame = frame.f_back
        return ""


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


@lru_cache(maxsize=4096)
def _described(func: Any) -> tuple[str, bool]:
    """Its name without underscores, and whether it writes to its first argument."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as .T
        return getattr(func.__self__, "__name__", ""), False
    if name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"):
        return name[3:-2], True
    in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return name.strip("_"), in_place


def _site() -> Site:
    """The innermost line of the model's own code."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _storage(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # sparse tensors, and those inside vmap, have none
        return id(tensor)


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return _storage(a) == _storage(b) and a.storage_offset() == b.storage_offset() and a.stride() == b.stride()
