"""Fused routing on the CPU: a position's votes are read once, and stay in cache through every iteration.

`ops` describes the tensors. A chunk is a fixed run of positions, so no result depends on the number of threads.
Each iteration is a few short loops over a group of positions. The passes of such a loop do not wait for each other,
so the processor overlaps them.
"""

import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace as Arguments

import torch
from torch import Tensor

from routelens.routing.kernels import rules, tiles
from routelens.routing.kernels.form import Form, layout
from routelens.routing.kernels.jit import Code, Index, Pointer, launch
from routelens.routing.kernels.tiles import LANES, Tile

CHUNKS = 128
GROUP_VOTES = 2**13  # vote elements in a group of positions, so that it fits in the nearest cache
BLOCK = 16 * LANES  # values that a loop holds in registers at once
maths = rules.bound(tiles)


def workers(form: Form, votes: Tensor) -> int:
    return CHUNKS


def forward(form: Form, votes: Tensor, iterations: int, recorded: int, **arguments: Tensor | float) -> None:
    steps = {"recorded": recorded, "first_output": iterations - max(recorded, 1)}
    _launch(_forward, form, _readable(votes), iterations, 1, {**steps, **arguments})


def backward(form: Form, votes: Tensor, iterations: int, of_votes: Tensor, **arguments: Tensor | float) -> None:
    written = _readable(of_votes)
    _launch(_backward, form, _readable(votes), iterations, iterations, {"of_votes": written, **arguments})
    of_votes.copy_(written)  # nothing to do unless it is float16


def _readable(votes: Tensor) -> Tensor:
    return votes.float() if votes.dtype == torch.float16 else votes


def _launch(
    kernel: Callable[..., None], form: Form, votes: Tensor, iterations: int, kept: int, given: dict[str, Tensor | float]
) -> None:
    """`kept` is the number of iterations whose links the kernel holds at once."""
    room = _whole(form.inputs * form.channels) + 3 * iterations * _whole(form.channels)
    room += 2 * kept * _whole(form.inputs * form.outputs)
    scratch = votes.new_empty(torch.get_num_threads(), _group_size(form), room, dtype=torch.float32)
    over_positions(kernel, form, votes, iterations=iterations, scratch=scratch, room=room, **given)


def _whole(size: int) -> int:
    """Rounded up to whole registers, so that what follows starts on a cache line."""
    return size + -size % LANES


def _group_size(form: Form) -> int:
    return max(GROUP_VOTES // (form.inputs * form.channels), 1)


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, max(limit, 1) + 1) if number % size == 0)


def over_positions(kernel: Callable[..., None], form: Form, votes: Tensor, **arguments: Tensor | float) -> None:
    """Launch a kernel that loops over `positions` of `dense` votes."""
    next_stride = votes.stride(1 if votes.shape[1] > 1 else 0)
    launch(kernel, form, CHUNKS, votes=votes, next_stride=next_stride, **layout(votes), **arguments)


def positions(code: Code, at: Arguments) -> Iterator[tuple[Index, Index]]:
    """Each position of this chunk, and where its votes begin."""
    for position in code.range(*_chunk_bounds(code, at)):
        yield position, start_of_votes(at, position)


def start_of_votes(at: Arguments, position: Index) -> Index:
    """Where a position's votes begin. `at` holds their `layout`."""
    return position // at.positions * at.batch_stride + position % at.positions * at.position_stride


def _chunk_bounds(code: Code, at: Arguments) -> tuple[Index, Index]:
    """This chunk's first position, and the one after its last."""
    return at.count * code.chunk // CHUNKS, at.count * (code.chunk + 1) // CHUNKS


class Position:
    """One position's place in the tensors, its part of the scratch memory, and the loops over its votes."""

    def __init__(self, code: Code, form: Form, at: Arguments, number: Index, slot: Index) -> None:
        self.code, self.form, self.at, self.number = code, form, at, number
        self.one = (1, form.outputs, form.dim)
        self.votes = at.scratch + (code.thread * _group_size(form) + slot) * at.room
        self.poses = self.votes + _whole(form.inputs * form.channels)

    def start(self, ahead: int = 0) -> Index:
        """Where the given votes begin, of this position or of a later one."""
        return start_of_votes(self.at, self.number + ahead)

    def of(self, tensor: Pointer) -> Pointer:
        return tensor + self.number * self.form.channels

    def query(self, step: Index | int) -> Pointer:
        return self.poses + step * (3 * _whole(self.form.channels))

    def sum(self, step: Index | int) -> Pointer:
        return self.query(step) + _whole(self.form.channels)

    def of_sum(self, step: Index | int) -> Pointer:
        return self.sum(step) + _whole(self.form.channels)

    def links(self, step: Index | int) -> Pointer:
        return self.query(self.at.iterations) + step * (2 * _whole(self.form.inputs * self.form.outputs))

    def logits(self, step: Index | int) -> Pointer:
        return self.links(step) + _whole(self.form.inputs * self.form.outputs)

    def normalise(self, given: Tile, channel: int) -> tuple[Tile, Tile, Tile]:
        """The centred votes, their scale, and the votes before SELU."""
        mean, scale, shift = (
            (self.at.affine + (n * self.form.channels + channel)).load(*given.shape) for n in range(3)
        )
        centred = given - mean
        return centred, scale, centred * scale + shift

    def read(self) -> None:
        """Copy the votes to `self.votes`, and their sum over inputs to `self.sum(0)`."""
        form, start, total = self.form, self.at.votes + self.start(), self.sum(0)
        total.store(self.code.full(0, *self.one))
        for row in self.code.range(0, form.inputs):
            given, own = start + row * self.at.input_stride, self.votes + row * form.channels
            for channel in range(0, form.channels, LANES):
                u = (given + channel).load(min(LANES, form.channels - channel))
                u = self.normalise(u, channel)[2] if form.normalised else u
                u = maths.selu(u) if form.selu else u
                (own + channel).store(u)
                (total + channel).add(u)

    def columns(self) -> Iterator[tuple[int, tuple[int, int, int]]]:
        """The outputs in runs whose poses fit in registers: the first of each run, and the shape of its poses."""
        form, most = self.form, max(BLOCK // self.form.dim, 1)
        for first in range(0, form.outputs, most):
            yield first, (1, min(most, form.outputs - first), form.dim)

    def blocks(self, first: int, shape: tuple[int, ...], ahead: Pointer, turn: Index) -> Iterator[tuple[Index, Tile]]:
        """The votes for one run of outputs, a few inputs at a time, each block with the place of its links.

        Meanwhile a quarter of the same votes at `ahead` is fetched, so that four turns hide the wait for memory.
        """
        form, quarter = self.form, -(-math.prod(shape) // 4)
        rows = _largest_divisor(form.inputs, BLOCK // form.channels)
        ahead += turn % 4 * quarter + first * form.dim
        for row in self.code.range(0, form.inputs, rows):
            for each in range(rows):
                (ahead + (row + each) * self.at.input_stride).prefetch(quarter)
            link = row * form.outputs + first
            yield link, (self.votes + link * form.dim).load(rows, *shape[1:])

    def agree(self, poses: Pointer, agreements: Pointer, ahead: Pointer, turn: Index) -> None:
        for first, shape in self.columns():
            q = (poses + first * self.form.dim).load(*shape)
            for link, u in self.blocks(first, shape, ahead, turn):
                (agreements + link).store(maths.agreement(u, q))

    def add_weighted(self, weights: Pointer, sums: Pointer, ahead: Pointer, turn: Index) -> None:
        for first, shape in self.columns():
            total = self.code.variable(self.code.full(0, *shape))
            for link, u in self.blocks(first, shape, ahead, turn):
                total.add(maths.total((weights + link).spread(*u.shape) * u, 0))
            (sums + first * self.form.dim).add(total.load(*shape))

    def link_blocks(self) -> Iterator[tuple[Index, tuple[int, int, int]]]:
        """The place and shape of each block of links. A block has whole rows, for the softmax."""
        rows = _largest_divisor(self.form.inputs, BLOCK // 2 // self.form.outputs)
        for row in self.code.range(0, self.form.inputs, rows):
            yield row * self.form.outputs, (rows, self.form.outputs, 1)


Group = Callable[[], Iterator[Position]]  # each call writes a loop over the group's positions


def _groups(code: Code, form: Form, at: Arguments) -> Iterator[Group]:
    begin, end = _chunk_bounds(code, at)
    for first in code.range(begin, end, _group_size(form)):
        size = (end - first).at_most(_group_size(form))
        yield lambda: (Position(code, form, at, first + slot, slot) for slot in code.range(0, size))  # noqa: B023


def _first_iteration(here: Position) -> None:
    first = here.sum(0).load(*here.one) * (1 / here.form.outputs)
    here.query(0).store(here.code.full(0, *here.one))
    here.sum(0).store(first + here.of(here.at.initial).load(*here.one) if here.form.started else first)


def _iteration(group: Group, step: Index, kept: Index | int) -> Iterator[tuple[Position, Index, tuple[Tile, ...]]]:
    """Fill in the step's query and sum, and the links at `kept`. On the way, yields each block's `rules.links`."""
    for here in group():
        form, one = here.form, here.one
        q, s = here.query(step - 1).load(*one), here.sum(step - 1).load(*one)
        here.query(step).store(maths.next_query(q, s, here.at.gain.load(1, 1, 1), form.rule))
        here.sum(step).store(s if form.rule == "attention" else here.code.full(0, *one))
    for here in group():
        here.agree(here.query(step), here.links(kept), here.at.votes + here.start(_group_size(form)), step * 2)
    for here in group():
        for link, shape in here.link_blocks():
            links = maths.links((here.links(kept) + link).load(*shape))
            (here.links(kept) + link).store(links[0])
            yield here, link, links
    for here in group():
        ahead = here.at.votes + here.start(_group_size(form))
        here.add_weighted(here.links(kept), here.sum(step), ahead, step * 2 + 1)


def _forward(code: Code, form: Form, at: Arguments) -> None:
    first_recorded = at.iterations - at.recorded
    for group in _groups(code, form, at):
        for here in group():
            here.read()
            with code.when(at.recorded > 0):
                here.of(at.vote_sums).store(here.sum(0).load(*here.one))
            (at.entropy + here.number).store(code.full(0, 1))
            _first_iteration(here)
        for step in code.range(1, at.iterations):
            for here, link, links in _iteration(group, step, 0):
                with code.when(step.equals(at.iterations - 1)):
                    (at.entropy + here.number).add(maths.total(maths.entropy(*links), 0))
                with code.when(step + 1 > first_recorded):
                    place = ((step - first_recorded) * at.count + here.number) * (form.inputs * form.outputs)
                    (at.links + (place + link)).store(links[0])
        # One copy of the output rule serves the last step and the recorded ones, so that recording changes no bit.
        for step in code.range(at.first_output, at.iterations):
            for here in group():
                poses = maths.output(here.sum(step).load(*here.one), form.rule)
                here.of(at.outputs).store(poses)
                with code.when(at.recorded > 0):
                    here.of(at.poses + (step - first_recorded) * at.count * form.channels).store(poses)


def _backward(code: Code, form: Form, at: Arguments) -> None:
    last, one = at.iterations - 1, (1, form.outputs, form.dim)
    for group in _groups(code, form, at):
        for here in group():
            here.read()
            _first_iteration(here)
        for step in code.range(1, at.iterations):
            for here, link, links in _iteration(group, step, step):
                (here.logits(step) + link).store(links[1])
        for here in group():
            of_outputs = here.of(at.of_outputs).load(*one)
            here.of_sum(last).store(maths.output_gradient(here.sum(last).load(*one), of_outputs, form.rule))
        for step in code.range(last, 0, -1):
            _iteration_gradient(group, step)
        for here in group():
            if form.started:
                here.of(at.of_initial).store(here.of_sum(0).load(*one))
            _write_gradient(here)


def _iteration_gradient(group: Group, step: Index) -> None:
    """Fill in the gradient of the sum before this step's, and put that of the agreements in place of the logits.

    The first iteration has no links or query of its own, so their room holds the gradients of links and query.
    """
    for here in group():
        here.agree(here.of_sum(step), here.links(0), here.at.of_votes + here.start(), step * 2)
    for here in group():
        code, at = here.code, here.at
        of_entropy = code.variable(code.full(0, 1))
        with code.when(step.equals(at.iterations - 1)):
            of_entropy.store((at.of_entropy + here.number).load(1))
        for link, shape in here.link_blocks():
            c, logits, of_c = ((x + link).load(*shape) for x in (here.links(step), here.logits(step), here.links(0)))
            (here.logits(step) + link).store(maths.links_gradient(c, logits, of_c, of_entropy.load(1, 1, 1)))
    for here in group():
        here.add_weighted(here.logits(step), here.query(0), at.of_votes + here.start(), step * 2 + 1)
    for here in group():
        rule, one = here.form.rule, here.one
        s, of_q = here.sum(step - 1).load(*one), here.query(0).load(*one)
        of_q, of_s = maths.next_query_gradient(s, of_q, at.gain.load(1, 1, 1), rule)
        here.query(0).store(of_q)
        here.of_sum(step - 1).store(of_s + here.of_sum(step).load(*one) if rule == "attention" else of_s)


def _write_gradient(here: Position) -> None:
    code, form, at, start = here.code, here.form, here.at, here.start()
    for row in code.range(0, form.inputs):
        given = start + row * at.input_stride
        for first, shape in here.columns():
            link, channel = row * form.outputs + first, first * form.dim
            total = code.variable((here.of_sum(0) + channel).load(*shape) * (1 / form.outputs))
            for step in code.range(1, at.iterations):
                c, of_agreement = ((x + link).spread(*shape) for x in (here.links(step), here.logits(step)))
                of_s, q = ((x + channel).load(*shape) for x in (here.of_sum(step), here.query(step)))
                total.add(maths.votes_gradient(c, of_s, of_agreement, q))
            for piece in range(0, shape[1] * form.dim, LANES):
                g = (total + piece).load(min(LANES, shape[1] * form.dim - piece))
                if form.normalised:
                    g = _through_norm(here, g, row, given, channel + piece)
                (at.of_votes + given + (channel + piece)).store(g)


def _through_norm(here: Position, g: Tile, row: Index, given: Index, channel: int) -> Tile:
    """The gradient of the given votes, from that of the normalised ones. It also adds to that of scale and shift."""
    form, at = here.form, here.at
    centred, scale, x = here.normalise((at.votes + given + channel).load(*g.shape), channel)
    if form.selu:
        g = maths.selu_gradient(x, (here.votes + row * form.channels + channel).load(*g.shape), g)
    partial = at.of_affine + here.code.chunk * (2 * form.channels) + channel
    partial.add(g * centred)
    (partial + form.channels).add(g)
    return g * scale
