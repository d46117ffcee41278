"""Compile a torch function of one position into a CPU kernel that runs 16 positions at once, one in each SIMD lane.

Each element of each tensor is then one register, so broadcasts and reductions are plain loops with no shuffles, and
the 16 positions stay in cache from the first operation to the last.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from itertools import cycle
from types import SimpleNamespace as Arguments
from typing import NamedTuple

import torch
from torch import Tensor

from routelens.routing.kernels.cpu import start_of_votes
from routelens.routing.kernels.form import Form, by_position, dense, layout
from routelens.routing.kernels.graph import ELEMENTWISE, REDUCTIONS, Node, View, record
from routelens.routing.kernels.jit import Code, Index, Pointer, launch
from routelens.routing.kernels.tiles import LANES, Tile
from routelens.routing.kernels.trust import passes, require_close

COSTS = {"clone": 0, "div": 8, "sqrt": 8, "exp": 16, "log": 16}  # as multiples of an addition
RECOMPUTED = 6  # A large value up to this cost is computed again by each reader, which is faster than storing it.
UNROLLED = 16


class Call(NamedTuple):
    """What a kernel is compiled for."""

    function: Callable[..., Sequence[Tensor]]
    own: tuple[tuple[int, ...], ...]  # the shapes of each position's own arguments, of which the votes are first
    shared: tuple[tuple[int, ...], ...]  # and of the arguments after those, which all positions share


def for_each_position(
    function: Callable[..., Sequence[Tensor]], own: Sequence[Tensor], shared: Sequence[Tensor]
) -> list[Tensor] | None:
    """`function(*own, *shared)` at each position of the votes `own[0]`, or None if its kernel cannot be trusted.

    The tensors are float32, and those in `own` begin with the votes' leading axes. Equal functions share a kernel.
    """
    votes = own[0]
    call = Call(function, tuple(x.shape[votes.ndim - 3 :] for x in own), tuple(x.shape for x in shared))
    return _run(call, own, shared) if passes(_compare, votes.device, Form(*votes.shape[-3:]), call) else None


def _run(call: Call, own: Sequence[Tensor], shared: Sequence[Tensor]) -> list[Tensor]:
    program, leading, votes = _program(call), own[0].shape[:-3], dense(by_position(own[0]))
    results = [
        torch.empty_like(votes).view(own[0].shape)
        if node.shape == call.own[0]
        else votes.new_empty(leading + node.shape)
        for node in program.graph.results
    ]
    given = [votes, *(x.contiguous() for x in (*own[1:], *shared)), *program.graph.constants.values()]
    tensors = {f"tensor{number}": tensor for number, tensor in enumerate(given + results)}
    scratch = votes.new_empty(torch.get_num_threads(), program.room, LANES)
    launch(_kernel, program, -(-leading.numel() // LANES), scratch=scratch, **layout(votes), **tensors)
    return results


def _compare(device: torch.device, form: Form, call: Call) -> None:
    """Raise ArithmeticError unless the kernel matches the function in float64."""
    generator = torch.Generator().manual_seed(0)
    own = [0.3 * torch.randn(2, *shape, generator=generator, dtype=torch.float32) for shape in call.own]
    shared = [0.5 + torch.rand(shape, generator=generator, dtype=torch.float32) / 2 for shape in call.shared]
    own[1] = own[1].abs() + 0.5  # the activations
    found = {f"result {number}": x[1] for number, x in enumerate(_run(call, own, shared))}
    expected = call.function(*(x[1].double() for x in own), *(x.double() for x in shared))
    # Ten iterations can amplify rounding a thousandfold, and wrong code is off by far more.
    require_close(found, dict(zip(found, expected, strict=True)), 1e-2)


class Program:
    """Which nodes get a loop of their own, and where their values are kept. Their readers compute the other nodes."""

    def __init__(self, call: Call) -> None:
        # No other kernel takes float64, so the function runs as plain torch.
        examples = [torch.ones(shape, dtype=torch.float64) for shape in call.own + call.shared]
        self.graph = graph = record(call.function, examples)
        self.own = graph.arguments[: len(call.own)]
        self.large = 2 * math.prod(call.own[0][:2])  # elements: more than the links have

        readers, self.stored = Counter(graph.results), {*graph.arguments, *graph.constants, *graph.results}
        for node in reversed(graph.steps):
            for view in set(_views(node)) if readers[node] else ():
                readers[view.node] += 1
                if view.node.operation in REDUCTIONS or _axes(node.shape, view) != _axes(view.node.shape, view.node):
                    self.stored.add(view.node)
        costs: Counter[Node] = Counter()
        for node in filter(readers.get, graph.steps):
            cost = COSTS.get(node.operation, 1) + sum(costs[view.node] for view in set(_views(node)))
            if node in self.stored or (readers[node] > 1 and cost > (RECOMPUTED if node.size >= self.large else 1)):
                self.stored.add(node)
            else:
                costs[node] = cost
        self.loops = [node for node in graph.steps if node in self.stored]

        # A value's place in scratch goes to another of its size after its last reader, so that the cache holds more.
        last = {view.node: node for node in self.loops for view in self.sources(node)}
        free: dict[int, list[int]] = defaultdict(list)
        self.places: dict[Node, int] = {}
        self.room = 0
        for node in self.own + self.loops:
            if not free[node.size]:
                free[node.size].append(self.room)
                self.room += node.size
            self.places[node] = free[node.size].pop()
            for source in dict.fromkeys(view.node for view in self.sources(node)):
                if last[source] is node and source in self.places:
                    free[source.size].append(self.places[source])

    def sources(self, node: Node) -> Iterator[View]:
        """The stored values that the loop of `node` reads."""
        waiting = _views(node)
        while waiting:
            view = waiting.pop()
            if view.node in self.stored:
                yield view
            else:
                waiting += [each for each in _operands(view) if isinstance(each, View)]


_program = cache(Program)


def _views(node: Node) -> list[View]:
    return [each for each in node.operands if isinstance(each, View)]


def _axes(shape: tuple[int, ...], of: View | Node) -> list[tuple[int, int]]:
    """A view has the same axes as its node if it reads each element once, and only reorders the axes."""
    return sorted((length, stride) for length, stride in zip(shape, of.strides, strict=True) if length > 1)


def _operands(view: View) -> Iterator[View | float]:
    """The operands of a node that is not stored, along the axes of its reader."""
    for each in view.node.operands:
        if isinstance(each, View):
            strides = dict(zip(view.node.strides, each.strides, strict=True))
            each = each._replace(strides=tuple(stride and strides[stride] for stride in view.strides))
        yield each


def _kernel(code: Code, program: Program, at: Arguments) -> None:
    graph, scratch = program.graph, at.scratch + code.thread * (program.room * LANES)
    nodes = [*graph.arguments, *graph.constants, *graph.results]
    tensors = {node: getattr(at, f"tensor{number}") for number, node in enumerate(nodes)}
    places = {node: scratch + place * LANES for node, place in program.places.items()}
    # Lanes past the end repeat the last position.
    positions = [(code.chunk * LANES + lane).at_most(at.count - 1) for lane in range(LANES)]
    of_votes = [start_of_votes(at, each) for each in positions]

    def copy(node: Node, inwards: bool) -> None:
        """Between a tensor and scratch, 16 elements of 16 positions at a time."""
        as_votes = node is program.own[0] or (not inwards and node.shape == program.own[0].shape)
        rows = node.shape[0] if as_votes else 1
        length = node.size // rows
        starts, width = of_votes if as_votes else [each * length for each in positions], min(length, LANES)
        for row, column in _nested(code, [(rows, 1), (length, LANES)]):
            column = column.at_most(length - width)  # The last piece overlaps the one before it.
            outer = [tensors[node] + (row * at.input_stride + column) + start for start in starts]
            inner = places[node] + (row * length + column) * LANES
            if inwards:
                inner.store(Tile(code.emit, (width, LANES), _transposed([x.load(width) for x in outer])[:width]))
            else:
                columns = [(inner + lane % width * LANES).load(LANES) for lane in range(LANES)]
                for pointer, register in zip(outer, _transposed(columns), strict=True):
                    pointer.store(Tile(code.emit, (width,), [register]))

    for node in program.own:
        copy(node, inwards=True)
    for node in program.loops:
        _loop(code, program, node, tensors | places)
        if node in tensors:
            copy(node, inwards=False)


def _loop(code: Code, program: Program, node: Node, pointers: dict[Node, Pointer]) -> None:
    """Compute `node`. A large loop makes several elements at once, so that what they share is read once."""
    kept = [axis for axis, stride in enumerate(node.strides) if stride]
    reduced = [axis for axis, length in enumerate(node.shape) if length > 1 and axis not in kept]
    length = node.shape[kept[-1]] if kept and math.prod(node.shape) >= program.large else 1
    unrolled = max(count for count in range(1, UNROLLED + 1) if length % count == 0)
    index: dict[int, Index] = {}

    def loops(axes: list[int]) -> Iterator[None]:
        for numbers in _nested(code, [(node.shape[axis], unrolled if [axis] == kept[-1:] else 1) for axis in axes]):
            index.update(zip(axes, numbers, strict=True))
            yield

    def places(view: View, width: int = LANES) -> list[Pointer]:
        """One for each unrolled element, or a single one that serves them all."""
        moves = [each * (view.strides[axis] * width) for axis, each in index.items() if view.strides[axis]]
        first, stride = reduce(Pointer.__add__, moves, pointers[view.node]), view.strides[kept[-1]] if kept else 0
        return [first + (view.offset + n * stride) * width for n in range(unrolled if stride else 1)]

    @cache
    def values(view: View | float) -> list[Tile]:
        if not isinstance(view, View):
            return [code.full(view, LANES)]
        if view.node not in program.stored:
            return applied(view.node.operation, map(values, _operands(view)))
        if view.node in program.places:
            return [place.load(LANES) for place in places(view)]
        return [place.spread(LANES) for place in places(view, 1)]

    def applied(operation: str, operands: Iterable[list[Tile]]) -> list[Tile]:
        columns = list(operands)
        return [ELEMENTWISE[operation](*(x[n % len(x)] for x in columns)) for n in range(max(map(len, columns)))]

    for _ in loops(kept):
        targets = places(View(node, node.strides))
        if node.operation in REDUCTIONS:
            step, start = REDUCTIONS[node.operation]
            totals = [code.variable(code.full(start, LANES)) for _ in targets]
            for _ in loops(reduced):
                found = applied(step, [[total.load(LANES) for total in totals], values(node.operands[0])])
                for total, value in zip(totals, found, strict=True):
                    total.store(value)
            found = [total.load(LANES) for total in totals]
        else:
            found = applied(node.operation, map(values, node.operands))
        for target, value in zip(targets, cycle(found)):
            target.store(value)


def _nested(code: Code, loops: list[tuple[int, int]]) -> Iterator[tuple[Index, ...]]:
    """Loops within one another, each given by its end and its step."""
    if not loops:
        yield ()
        return
    for index in code.range(0, *loops[0]):
        for inner in _nested(code, loops[1:]):
            yield index, *inner


def _transposed(rows: list[Tile]) -> list[str]:
    """The registers of a 16 by 16 tile's columns. Four interleavings of its halves take the fewest shuffles."""
    tile = Tile(rows[0].emit, (LANES, LANES), [row.registers[0] for row in rows])
    for _ in range(4):
        tile = tile.take(tile.places.reshape(2, -1).T)
    return tile.registers
