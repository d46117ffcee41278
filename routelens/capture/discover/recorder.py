"""Records which tensor came from which during a forward pass.

It watches torch's Python functions and not its dispatcher. The dispatcher lies below autograd, so no gradient would
reach replaced links. It also has no fewer kinds of operation, splits an einsum into views, and costs three times as
much.
"""

from __future__ import annotations

import weakref
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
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
    WHOLE,
    Node,
    NodeRef,
)
from routelens.capture.discover.source import Site, calling_module, calling_site
from routelens.capture.discover.values import NOTABLE, ValueStore, storage_of
from routelens.errors import InputError, JobError, first_line
from routelens.models.wrapping import named_modules

Key = tuple[Site, str, int]  # a line, an operation, and how often it had run there: the same in every pass
# Gets the recorder, the node of a call's first result, and all its results. Returns the results to go on with.
Alter = Callable[["OpRecorder", int, list[Tensor]], list[Tensor]]

FROM_EDIT = "This was raised by the function given to routelens.editing."
_PLAIN = {int, float, bool, str, slice, torch.dtype, torch.device, torch.Size, type(None), type(...)}
_SEQUENCES = (list, tuple)
_ESCAPES = frozenset({"numpy", "tolist", "array"})
_OWNED = shares.SOURCES - {"getitem"}
_SHAPED_BY_OTHERS = ops.FILLS | ops.LIKES


@contextmanager
def our_fault(site: Site | None = None) -> Iterator[None]:
    """Report an error inside the block as a fault of routelens. An error that the user caused passes unchanged."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or FROM_EDIT in getattr(error, "__notes__", ()):
            raise
        raise JobError(
            f"routelens failed while it watched the model{f' at {site}' if site else ''} ({type(error).__name__}: "
            f"{first_line(error)}). That is a fault in routelens and not in the model; please report it"
        ) from error


class OpRecorder(TorchFunctionMode):
    """Records each torch call as a node. The function `alter` may replace the results of any call."""

    def __init__(self, model: nn.Module, store: ValueStore | None = None, alter: Alter | None = None) -> None:
        super().__init__()
        self.store, self.alter = store or ValueStore(), alter
        self.nodes: list[Node] = []
        self.values = self.store.by_node
        self.keys: dict[int, Key] = {}  # only with `alter`
        self.operands: dict[int, Tensor] = {}  # of the call that is being recorded
        self.first_links: dict[int, Tensor] = {}  # those that an edit put into a plain sum of the votes
        self.paused = False
        self._module_names = {id(module): name for name, module in named_modules(model)}
        self._known: dict[int, tuple[weakref.ref[Tensor], NodeRef]] = {}
        self._writes: dict[int, NodeRef] = {}  # the latest in-place write to each storage
        self._constants: dict[int, Tensor] = {}  # those that were factors since the last softmax, as they were used
        self._calls: Counter[tuple[Site, str]] = Counter()

    def note_inputs(self, given: Any) -> Any:
        """Note the model's arguments, and return those that it is to be called with."""
        altered = {}
        for tensor in tensors_in(given):
            real = tensor.is_floating_point() and not (self.nodes and is_binary(tensor))  # a later one may be a mask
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
        name, in_place = ops.described(func)
        if name is None or self.paused:
            return func(*args, **kwargs) if kwargs else func(*args)
        site = calling_site()
        running = False
        try:
            if in_place or (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)):
                for target in tensors_in(kwargs["out"] if kwargs and "out" in kwargs else args[:1]):
                    self.store.rescue(target)
            elif name in shares.MULTIPLYING:
                args = self._with_constants(args, site)
            running = True
            result = func(*args, **kwargs) if kwargs else func(*args)
            running = False
            return self._record(func, name, in_place, args, kwargs, site, result)
        except Exception:
            with nullcontext() if running else our_fault(site):
                raise
        finally:
            self.operands.clear()

    def _record(self, func: Any, name: str, in_place: bool, args: Any, kwargs: Any, site: Site, result: Any) -> Any:
        several = False
        if in_place or name in _ESCAPES:
            results = [each for each in args[:1] if isinstance(each, Tensor)]
        elif isinstance(result, Tensor):
            # As in x.float() on floats. If x were bound to a new node, an edit there would miss its other users.
            results = [] if args and result is args[0] and name != "mark" else [result]
        else:
            several = isinstance(result, _SEQUENCES)
            results = [each for each in result if isinstance(each, Tensor)] if several else []
        if not results:
            return result
        operands: list[int] = []
        given = tuple([arg if type(arg) in _PLAIN else self._without_tensors(arg, operands) for arg in args])
        named = {key: self._without_tensors(value, operands) for key, value in kwargs.items()} if kwargs else None
        used = tuple(operands[: name in ops.LIKES] if name in _SHAPED_BY_OTHERS else operands)
        if name in _ESCAPES:
            self.nodes.append(Node("escape", results[0].shape, 0, used))
            return result
        made = []
        for part, tensor in enumerate(results):
            fields = (used, func, given, named, site, part if several else None)
            flags = shares.flags_of(self.nodes, name, tensor, fields)
            owner = calling_module(self._module_names) if flags & SHARES and name in _OWNED else None
            made.append(tuple.__new__(Node, (name, tensor.shape, flags, *fields, owner)))
        altered = self._note(made, results, in_place)
        if in_place or altered is results:
            return result
        return type(result)([altered.pop(0) if isinstance(x, Tensor) else x for x in result]) if several else altered[0]

    def _note(self, made: list[Node], results: list[Tensor], in_place: bool = False) -> list[Tensor]:
        nodes, first, altered = self.nodes, len(self.nodes), results
        nodes += made
        if self.alter:
            for index, node in enumerate(made, first):
                self._calls[node.site, node.name] += 1
                self.keys[index] = (node.site, node.name, self._calls[node.site, node.name])
            altered = self.alter(self, first, results)
        if in_place:
            if altered[0] is not results[0]:
                results[0].copy_(altered[0])
            altered, self._writes[storage_of(results[0])] = results, NodeRef(first)
        for index, tensor in enumerate(altered, first):
            self._known[id(tensor)] = (weakref.ref(tensor), NodeRef(index))
            name, _, flags = nodes[index][:3]
            if flags & (SHARES | WEIGHED) or name in NOTABLE or self.store.everything:
                self.store.note(nodes, index, altered, self.operands)
                if self._constants and (name in ops.SOFTMAXES or name == "mark"):
                    self._constants.clear()
        return altered

    def node_of(self, tensor: Tensor) -> NodeRef:
        entry = self._known.get(id(tensor))
        ref = entry[1] if entry and entry[0]() is tensor else self._add(self._unseen_node(tensor), tensor)
        if self._writes and (write := self._writes.get(storage_of(tensor), ref)) > ref:
            # It was written to through another view.
            flags = self.nodes[ref].flags & ~WEIGHED | self.nodes[write].flags & (DATA | WEIGHTS | CONTINUOUS)
            return self._add(Node("written", tensor.shape, flags, (ref, write)), tensor)
        return ref

    def _add(self, node: Node, tensor: Tensor) -> NodeRef:
        """Add a node that no recorded call made."""
        ref = NodeRef(len(self.nodes))
        self.nodes.append(node)
        self._known[id(tensor)] = (weakref.ref(tensor), ref)
        if node.flags & SHARES or self.store.everything:
            self.store.note(self.nodes, ref, [tensor], {})
        return ref

    def _unseen_node(self, tensor: Tensor) -> Node:
        if isinstance(tensor, nn.Parameter):
            return Node("parameter", tensor.shape, WEIGHTS)
        # Variable(x) makes a new tensor object without telling us.
        for reference, ref in reversed(self._known.values()):
            other = reference() if self.nodes[ref].shape == tensor.shape else None
            if other is not None and _memory_of(other) == _memory_of(tensor):
                return Node("alias", tensor.shape, self.nodes[ref].flags & ~WEIGHED, (ref,), Tensor.detach, (ref,))
        return Node("outside", tensor.shape, 0 if tensor.is_floating_point() else DISCRETE | WHOLE)

    def _with_constants(self, args: Any, site: Site) -> Any:
        """Give each constant factor its own node, since EM routers use a constant as their first links."""
        flags = [self.nodes[self.node_of(arg)].flags for arg in args if isinstance(arg, Tensor)]
        if all(flags) or not any(flags) or any(each & NORMALISED for each in flags):
            return args
        return [self._constant(arg, site) if isinstance(arg, Tensor) else arg for arg in args]

    def _constant(self, tensor: Tensor, site: Site) -> Tensor:
        ref = self.node_of(tensor)
        if self.nodes[ref].flags or tensor.numel() < 2 or tensor.layout != torch.strided:
            return tensor
        if ref not in self._constants:
            node = Node("constant", tensor.shape, SHARES | NORMALISED, (ref,), Tensor.detach, (ref,), None, site)
            node = node._replace(owner=calling_module(self._module_names))
            self._constants[ref] = self._note([node], [tensor[...]])[0]  # another object, for the node of its own
        return self._constants[ref]

    def _without_tensors(self, value: Any, operands: list[int]) -> Any:
        if isinstance(value, Tensor):
            operands.append(ref := self.node_of(value))
            self.operands[ref] = value
            return ref
        if type(value) in _PLAIN:
            return value
        if isinstance(value, _SEQUENCES):
            items = [item if type(item) in _PLAIN else self._without_tensors(item, operands) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, np.ndarray | np.generic):  # sizes and indices
            return value.tolist()
        return value if isinstance(value, int | float | str | range | torch.memory_format) else type(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def is_binary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and bool(((tensor == 0) | (tensor == 1)).all())


def _memory_of(tensor: Tensor) -> object:
    strided = tensor.layout == torch.strided
    return (storage_of(tensor), tensor.storage_offset(), tensor.stride()) if strided else id(tensor)
