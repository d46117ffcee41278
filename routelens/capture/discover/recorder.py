"""Records which tensor came from which during a forward pass.

It watches torch's Python functions and not its dispatcher. The dispatcher has fewer operations, but it lies below
autograd, so no gradient would reach replaced links, and merely passing its calls on costs several times as much.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from routelens.capture.discover import operations as ops, shares
from routelens.capture.discover.operations import (
    CONTINUOUS,
    DATA,
    DISCRETE,
    NORMALISED,
    SHARES,
    WEIGHED,
    WEIGHTS,
    Node,
    Site,
    Slot,
)
from routelens.capture.discover.values import ValueStore, storage_of
from routelens.errors import InputError, JobError, first_line
from routelens.models.wrapping import named_modules

Key = tuple[Site, str, int]  # a line, an operation, and how often it had run there: the same in every pass
# Gets the recorder, the node of a call's first result, and all its results. Returns the results to go on with.
Alter = Callable[["OpRecorder", int, list[Tensor]], list[Tensor]]

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
LIBRARIES = (_TORCH, f"{Path(__file__).parents[2]}{os.sep}")
FROM_EDIT = "This was raised by the function given to routelens.editing."
_PLAIN = {int, float, bool, str, slice, torch.dtype, torch.device, torch.Size, type(None), type(...)}
_SEQUENCES = (list, tuple)
_ESCAPES = ("numpy", "tolist", "array")
_OWNED = shares.SOURCES - {"getitem"}


class WatchError(JobError):
    """routelens itself failed while it watched a model."""

    def __init__(self, error: Exception, site: Site | None = None) -> None:
        place = f" at {ops.where(site)}" if site else ""
        super().__init__(
            f"routelens failed while it watched the model{place} ({type(error).__name__}: {first_line(error)}). "
            "That is a fault in routelens and not in the model; please report it"
        )


class OpRecorder(TorchFunctionMode):
    """`alter` may replace the results of any call."""

    def __init__(self, model: nn.Module, store: ValueStore | None = None, alter: Alter | None = None) -> None:
        super().__init__()
        self.model, self.store, self.alter = model, store or ValueStore(), alter
        self.nodes: list[Node] = []
        self.values = self.store.by_node
        self.keys: dict[int, Key] = {}  # only with `alter`
        self.operands: dict[int, Tensor] = {}  # of the call that is being recorded
        self.first_links: dict[int, Tensor] = {}  # those that an edit put into a plain sum of the votes
        self.paused = False
        self._known: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._writes: dict[int, Slot] = {}  # the latest in-place write to each storage
        self._origins: dict[int, int] = {}  # where each tensor of shares began
        self._sum_sizes: set[int] = set()
        self._latest_reduction = ""
        self._constants: dict[int, Tensor] = {}  # those that were factors since the last softmax, as they were used
        self._calls: Counter[tuple[Site, str]] = Counter()

    def note_inputs(self, given: Any) -> Any:
        """Note the model's arguments, and return those that it is to be called with."""
        altered = {}
        for tensor in tensors_in(given):
            real = tensor.is_floating_point() and not (self.nodes and _is_binary(tensor))  # a later one may be a mask
            node = Node("input", tensor.shape, DATA | (CONTINUOUS if real else DISCRETE))
            if (other := self._note([node], [tensor])[0]) is not tensor:
                altered[id(tensor)] = other
        return tree_map_only(Tensor, lambda x: altered.get(id(x), x), given) if altered else given

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.store.end_pass()

    @contextmanager
    def pausing(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    @property
    def current_values(self) -> Mapping[int, Tensor]:
        """For `alter`: the values that are held, and those of the call that is being recorded."""
        return ChainMap(self.operands, self.values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, in_place = _described(func)
        if name is None or self.paused:
            return func(*args, **kwargs) if kwargs else func(*args)
        if name in shares.MULTIPLYING and not in_place:
            args = self._with_constants(args)
        if in_place or (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)):
            for target in tensors_in(kwargs["out"] if kwargs and "out" in kwargs else args[:1]):
                self.store.rescue(target)
        result = func(*args, **kwargs) if kwargs else func(*args)
        try:
            return self._record(func, name, in_place, args, kwargs, result)
        except Exception as error:
            if isinstance(error, InputError) or FROM_EDIT in getattr(error, "__notes__", ()):
                raise
            raise WatchError(error, _site()) from error
        finally:
            self.operands.clear()

    def _record(self, func: Any, name: str, in_place: bool, args: Any, kwargs: Any, result: Any) -> Any:
        several = False
        if in_place or name in _ESCAPES:
            results = [each for each in args[:1] if isinstance(each, Tensor)]
        elif isinstance(result, Tensor):
            results = [result]
        else:
            several = isinstance(result, _SEQUENCES)
            results = [each for each in result if isinstance(each, Tensor)] if several else []
        if not results:
            return result
        operands: list[int] = []
        given = tuple([self._without_tensors(arg, operands) for arg in args])
        named = {key: self._without_tensors(value, operands) for key, value in kwargs.items()} if kwargs else None
        used = () if name in ops.FILLS else tuple(operands[:1] if name in ops.LIKES else operands)
        if name in _ESCAPES:
            self.nodes.append(Node("escape", results[0].shape, 0, used))
            return result
        site, nodes = _site(), []
        for part, tensor in enumerate(results):
            node = Node(name, tensor.shape, 0, used, func, given, named, site, part if several else None)
            flags = self._flags(node, tensor)
            nodes.append(
                Node(name, node[1], flags, *node[3:9], self._owner() if flags & SHARES and name in _OWNED else None)
            )
        altered = self._note(nodes, results, in_place)
        if in_place or altered is results:
            return result
        return type(result)([altered.pop(0) if isinstance(x, Tensor) else x for x in result]) if several else altered[0]

    def _flags(self, node: Node, tensor: Tensor) -> int:
        flags = 0
        for operand in node.operands:
            flags |= self.nodes[operand].flags
        if not tensor.is_floating_point():
            return flags & (DATA | WEIGHTS) | DISCRETE
        inherited = flags & (SHARES | NORMALISED)
        flags &= DATA | WEIGHTS | CONTINUOUS | DISCRETE
        if flags & (DATA | CONTINUOUS) == DATA and self._looks_up(node):
            flags |= CONTINUOUS
        if inherited or node.name in shares.SOURCES:
            flags |= shares.share_flags(self.nodes, node, inherited)
        return flags

    def _looks_up(self, node: Node) -> bool:
        """Whether it turns tokens or pixels into learned vectors."""
        table = self.nodes[node.operands[0]]
        by_rows = node.name in ("getitem", "index_select") and table.flags & WEIGHTS and len(table.shape) > 1
        learned = any(self.nodes[each].flags & (DATA | WEIGHTS) == WEIGHTS for each in node.operands)
        return learned and bool(by_rows or node.name in ops.CONTRACTIONS or node.name.startswith("embedding"))

    def _note(self, nodes: list[Node], results: list[Tensor], in_place: bool = False) -> list[Tensor]:
        first = len(self.nodes)
        self.nodes += nodes
        altered = results
        if self.alter:
            for index, node in enumerate(nodes, first):
                self._calls[node.site, node.name] += 1
                self.keys[index] = (node.site, node.name, self._calls[node.site, node.name])
            altered = self.alter(self, first, results)
        if in_place:
            if altered[0] is not results[0]:
                results[0].copy_(altered[0])
            altered, self._writes[storage_of(results[0])] = results, Slot(first)
        for index, tensor in enumerate(altered, first):
            self._known[id(tensor)] = (weakref.ref(tensor), Slot(index))
            self._hold(index, tensor, altered)
        return altered

    def _hold(self, index: int, tensor: Tensor, results: list[Tensor]) -> None:
        """Keep what may be links, the choices that they went through, and what may be squashed outputs."""
        nodes, store, node = self.nodes, self.store, self.nodes[index]
        name, flags = node.name, node.flags
        if store.everything:
            store.by_node[index] = tensor
        if name in ("mark", "constant"):  # a copy, since it may be a buffer that the model fills again
            store.by_node[index] = copy = tensor.detach().clone()
            store.keep(index, copy)
        if name in ops.SOFTMAXES or name == "mark":
            self._constants.clear()
        if flags & SHARES:
            earlier = [each for each in node.operands if each in self._origins]
            self._origins[index] = self._origins[earlier[0]] if earlier and name not in ops.SOFTMAXES else index
            picks = name in shares.PICKS or name in ops.MASKINGS or name == "getitem"  # these keep the scores too
            needed = [x for x in self.operands.items() if picks or x[0] in earlier or nodes[x[0]].is_mask]
            indices = [(index + 1, results[1])] if name in shares.PICKS and node.part == 0 else []
            store.extend_trail(index, tensor, needed + indices)
        if flags & WEIGHED:
            weights = shares.weights_of(nodes, node)
            votes = max((each for each in node.operands if each != weights), key=lambda each: nodes[each].size)
            while nodes[votes].name in ops.MOVES and len(nodes[votes].operands) == 1:
                votes = nodes[votes].operands[0]
            store.keep_trail(weights, self._origins[weights], votes)
        if name in ops.REDUCTIONS or name in shares.MULTIPLYING - ops.PRODUCTS:
            self._latest_reduction = name
            if flags & WEIGHED or any(self._is_weighed(each) for each in node.operands[:1]):
                self._sum_sizes.add(node.size)
        elif name in ops.SCALINGS and node.size in self._sum_sizes and self._latest_reduction != "mean":
            store.keep(index, tensor)

    def _is_weighed(self, index: int) -> bool:
        node = self.nodes[index]
        while not node.flags & WEIGHED and node.operands and (node.name in ops.MOVES or node.name in ops.SCALINGS):
            node = max((self.nodes[each] for each in node.operands), key=lambda each: each.size)
        return bool(node.flags & WEIGHED)

    def slot_of(self, tensor: Tensor) -> Slot:
        entry = self._known.get(id(tensor))
        slot = entry[1] if entry and entry[0]() is tensor else self._add(self._stranger(tensor), tensor)
        if self._writes and (write := self._writes.get(storage_of(tensor), slot)) > slot:
            # It was written to through another view.
            flags = self.nodes[slot].flags & ~WEIGHED | self.nodes[write].flags & (DATA | WEIGHTS | CONTINUOUS)
            return self._add(Node("written", tensor.shape, flags, (slot, write)), tensor)
        return slot

    def _add(self, node: Node, tensor: Tensor) -> Slot:
        """A node that no call made."""
        slot = Slot(len(self.nodes))
        self.nodes.append(node)
        self._known[id(tensor)] = (weakref.ref(tensor), slot)
        if node.flags & SHARES:
            self._origins[slot] = self._origins[node.operands[0]]
            self.store.extend_trail(slot, tensor, [(node.operands[0], tensor)])
        elif self.store.everything:
            self.values[slot] = tensor
        return slot

    def _stranger(self, tensor: Tensor) -> Node:
        if isinstance(tensor, nn.Parameter):
            return Node("parameter", tensor.shape, WEIGHTS)
        # Variable(x) makes a new tensor object without telling us.
        storage = storage_of(tensor)
        for reference, slot in reversed(self._known.values()):
            if (other := reference()) is not None and self.nodes[slot].shape == tensor.shape:
                same = storage_of(other) == storage and other.storage_offset() == tensor.storage_offset()
                if same and other.stride() == tensor.stride():
                    flags = self.nodes[slot].flags & ~WEIGHED
                    return Node("alias", tensor.shape, flags, (slot,), Tensor.detach, (slot,))
        return Node("outside", tensor.shape, 0 if tensor.is_floating_point() else DISCRETE)

    def _with_constants(self, args: Any) -> Any:
        """EM routers fill their first links with a constant. Give each constant factor a node, in case."""
        flags = [self.nodes[self.slot_of(arg)].flags for arg in args if isinstance(arg, Tensor)]
        if all(flags) or any(each & NORMALISED for each in flags):
            return args
        return [self._constant(arg) if isinstance(arg, Tensor) else arg for arg in args]

    def _constant(self, tensor: Tensor) -> Tensor:
        slot = self.slot_of(tensor)
        if self.nodes[slot].flags or tensor.numel() < 2 or tensor.layout != torch.strided:
            return tensor
        if slot not in self._constants:
            flags, site = SHARES | NORMALISED, _site()
            node = Node(
                "constant", tensor.shape, flags, (slot,), Tensor.detach, (slot,), None, site, None, self._owner()
            )
            self._constants[slot] = self._note([node], [tensor[...]])[0]  # another object, for the node of its own
        return self._constants[slot]

    def _without_tensors(self, value: Any, operands: list[int]) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            operands.append(slot := self.slot_of(value))
            self.operands[slot] = value
            return slot
        if isinstance(value, _SEQUENCES):
            items = [self._without_tensors(item, operands) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, np.ndarray | np.generic):  # sizes and indices
            return value.tolist()
        return value if isinstance(value, int | float | str | range | torch.memory_format) else type(value)

    @cached_property
    def _module_names(self) -> dict[int, str]:
        return {id(module): name for name, module in named_modules(self.model)}

    def _owner(self) -> str:
        """From the stack and not from hooks, which do not fire when a parent calls `.forward` itself."""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            if frame.f_code.co_argcount and not frame.f_code.co_filename.startswith((_TORCH, __file__)):
                name = self._module_names.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
                if name is not None:
                    return name
            frame = frame.f_back
        return ""


def at_keys(changes: Mapping[Key, Callable[[Tensor], Tensor]]) -> Alter:
    """Change the results of certain calls."""

    def alter(recorder: OpRecorder, first: int, results: list[Tensor]) -> list[Tensor]:
        keys = [recorder.keys[index] for index in range(first, first + len(results))]
        if not any(key in changes for key in keys):
            return results
        return [changes[key](each) if key in changes else each for key, each in zip(keys, results, strict=True)]

    return alter


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def _is_binary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and bool(((tensor == 0) | (tensor == 1)).all())


@lru_cache(maxsize=4096)
def _described(func: Any) -> tuple[str | None, bool]:
    """Its name without underscores, and whether it writes to its first argument. No name if it makes no tensor."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property
        name = getattr(func.__self__, "__name__", "")
        return name if name in ("T", "mT", "H", "mH", "data", "real", "imag") else None, False
    if name in ("size", "dim", "numel", "__len__", "__bool__", "item", "is_floating_point", "is_contiguous"):
        return None, False
    if name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"):
        return name[3:-2], True
    in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return name.strip("_"), in_place


def _site() -> Site:
    """The innermost line of the model's own code."""
    frame = sys._getframe(2)
    while frame.f_back is not None and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


@lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    return file.startswith(LIBRARIES) or Path(file).parent.name == "einops"
