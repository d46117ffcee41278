"""Later passes of a model that has only gates. Just the lines of its gates are recorded, which costs far less."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from routelens.capture.discover import operations as ops, shares
from routelens.capture.discover.calls import calling_line, described
from routelens.capture.discover.gates import Gate
from routelens.capture.discover.graph import OpGraph, Span
from routelens.capture.discover.layout import Layout
from routelens.capture.discover.operations import CONTINUOUS, DATA, DISCRETE, WEIGHED, WEIGHTS, WHOLE, Node, Site
from routelens.capture.discover.recorder import Alter, OpRecorder
from routelens.capture.discover.search import LayerSearch
from routelens.capture.discover.values import ValueStore

_SIGNS_OF_ROUTING = ops.SOFTMAXES | {"topk", "mark"}
_INDICES = WEIGHTS | DISCRETE | WHOLE


class Focus:
    """What a whole search found, as lines of code. It serves passes with as many examples, of any length."""

    def __init__(self, search: LayerSearch) -> None:
        nodes = search.graph.nodes
        self.lines: dict[str, set[Site]] = defaultdict(set)  # by operation
        self.gates: dict[tuple[Site, Site], Gate] = {}  # by the lines of the scores and of a product
        self.seen = {node.site for node in nodes if node.name in _SIGNS_OF_ROUTING}
        for gate in search.gates:
            self.gates |= {(nodes[gate.scores].site, nodes[each].site): gate for each in gate.paths}
            for index in _needed(gate):
                self.lines[nodes[index].name].add(nodes[index].site)

    @staticmethod
    def suits(search: LayerSearch) -> bool:
        """The gates' tokens must lie between the batch and the experts, so that only their number can change."""
        nodes = search.graph.nodes
        # Variable(x) and writes through views are noticed only when every call is recorded.
        hidden = (nodes[x].name in ("alias", "written", "constant") for gate in search.gates for x in gate.path)
        only_gates = bool(search.gates) and not search.layers and not search.problems
        return only_gates and all(map(_is_in_order, search.gates)) and not any(hidden)

    def search(self, nodes: list[Node]) -> LayerSearch:
        graph = OpGraph(nodes)
        found: dict[int, Gate] = {}
        for index, node in enumerate(nodes):
            if node.flags & WEIGHED and node.size:
                path = shares.path_to(nodes, shares.weights_of(nodes, node))
                if known := self.gates.get((nodes[path[0]].site, node.site)):
                    if path[0] not in found:
                        found[path[0]] = _like(known, graph, path[0])
                    found[path[0]].paths[index] = path
        return LayerSearch.of_gates(graph, list(found.values()))


class FocusedRecorder(OpRecorder):
    def __init__(self, model: nn.Module, store: ValueStore, alter: Alter | None, focus: Focus) -> None:
        super().__init__(model, store, alter)
        self.focus, self.lines = focus, dict(focus.lines)
        self.unseen: Site | None = None  # a line that may route, and did not run in the pass that was searched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, in_place = described(func)
        if name in self.lines or name in _SIGNS_OF_ROUTING:
            if (site := calling_line()) in self.lines.get(name, ()):
                return super().__torch_function__(func, types, args, kwargs)
            if name in _SIGNS_OF_ROUTING and site not in self.focus.seen:
                self.unseen = site
        if in_place and args and isinstance(args[0], Tensor):
            self.store.rescue(args[0])
        return func(*args, **kwargs) if kwargs else func(*args)

    def _stranger(self, tensor: Tensor) -> Node:
        if isinstance(tensor, nn.Parameter):
            return super()._stranger(tensor)
        return Node("outside", tensor.shape, DATA | (CONTINUOUS if tensor.is_floating_point() else _INDICES))


def _needed(gate: Gate) -> set[int]:
    """The products, and all that their weights are made from but indices and the tokens themselves."""
    graph = gate.graph
    needed, waiting = {gate.scores, *gate.paths}, [path[-1] for path in gate.paths.values()]
    while waiting:
        index = waiting.pop()
        flags = graph.nodes[index].flags
        if index not in needed and not flags & WHOLE and (not flags & CONTINUOUS or graph.depends(index, gate.scores)):
            needed.add(index)
            waiting += graph.nodes[index].operands
    return needed


def _like(known: Gate, graph: OpGraph, scores: int) -> Gate:
    """The gate that the same lines make in this pass. Layers that share their code may differ in their experts."""
    examples, size = known.layout.shape[0], graph.size(scores)
    experts = Span(graph.nodes[scores].shape[-1], 1)
    layout = Layout.of(
        Span(examples, size // examples), [], [Span(size // (examples * experts.size), experts.size)], [experts]
    )
    return replace(known, graph=graph, scores=scores, experts=experts, paths={}, layout=layout, name="")


def _is_in_order(gate: Gate) -> bool:
    (examples, _, experts), size = gate.layout.shape, gate.graph.size(gate.scores)
    batch_first = examples == gate.graph.batch_size and (
        examples == 1 or gate.layout.axes[0][0].stride * examples == size
    )
    return batch_first and gate.experts == Span(experts, 1) and gate.graph.nodes[gate.scores].shape[-1] == experts
