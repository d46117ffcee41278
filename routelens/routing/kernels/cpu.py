"""Fused routing on the CPU: a position's votes are read once, and stay in cache through every iteration.

`ops` describes the tensors. A chunk is a fixed run of positions, so no result depends on the number of threads.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace as Arguments

import torch
from torch import Tensor

from routelens.routing.kernels import rules, tiles
from routelens.routing.kernels.form import Form, layout
from routelens.routing.kernels.jit import Code, Index, Pointer, launch
from routelens.routing.kernels.tiles import LANES, Tile

CHUNKS = 128
maths = rules.bound(tiles)


def workers(form: Form, votes: Tensor) -> int:
    return CHUNKS


def forward(form: Form, votes: Tensor, iterations: int, recorded: int, **arguments: Tensor | float) -> None:
    steps = {"recorded": recorded, "first_output": iterations - max(recorded, 1)}
    _launch(_forward, form, votes.float(), iterations, {**steps, **arguments})


def backward(form: Form, votes: Tensor, iterations: int, of_votes: Tensor, **arguments: Tensor | float) -> None:
    precise = of_votes.float()
    _launch(_backward, form, votes.float(), iterations, {"of_votes": precise, **arguments})
    of_votes.copy_(precise)  # nothing to do if it was float32


def _launch(
    kernel: Callable[..., None], form: Form, votes: Tensor, iterations: int, arguments: dict[str, Tensor | float]
) -> None:
    # For each thread: one position's votes and their gradient, then each iteration's query and sum.
    scratch = votes.new_empty(torch.get_num_threads(), 2 * (form.inputs + iterations), form.channels)
    over_positions(kernel, form, votes, iterations=iterations, scratch=scratch, **arguments)


def over_positions(kernel: Callable[..., None], form: Form, votes: Tensor, **arguments: Tensor | float) -> None:
    """Launch a kernel that loops over `positions` of `dense` votes."""
    next_stride = votes.stride(1 if votes.shape[1] > 1 else 0)
    launch(kernel, form, CHUNKS, votes=votes, next_stride=next_stride, **layout(votes), **arguments)


def positions(code: Code, at: Arguments) -> Iterator[tuple[Index, Index]]:
    """Each position of this chunk, and where its votes begin."""
    for position in code.range(at.count * code.chunk // CHUNKS, at.count * (code.chunk + 1) // CHUNKS):
        yield position, position // at.positions * at.batch_stride + position % at.positions * at.position_stride


class Position:
    """What both kernels do with the votes of one position."""

    def __init__(self, code: Code, form: Form, at: Arguments, number: Index, start: Index) -> None:
        self.code, self.form, self.at, self.number, self.start = code, form, at, number, start
        self.one = (1, form.outputs, form.dim)
        # Several inputs at a time: their softmaxes share registers, and overlap in the processor.
        fitting = range(1, max(min(2 * LANES // form.outputs, 512 // form.channels), 1) + 1)
        self.rows = max(rows for rows in fitting if form.inputs % rows == 0)
        self.votes = at.scratch + code.thread * (at.iterations + form.inputs) * (2 * form.channels)
        self.gradients = self.votes + form.inputs * form.channels

    def gain(self) -> Tile:
        return self.at.gain.load(1, 1, 1)

    def query(self, step: Index | int) -> Pointer:
        return self.gradients + self.form.inputs * self.form.channels + step * (2 * self.form.channels)

    def sum(self, step: Index | int) -> Pointer:
        return self.query(step) + self.form.channels

    def of(self, tensor: Pointer) -> Pointer:
        return tensor + self.number * self.form.channels

    def pieces(self) -> Iterator[tuple[Index, Index, int, int]]:
        """Each input's votes, a register at a time: their place as given and in `self.votes`, channel, and width."""
        channels = self.form.channels
        for row in self.code.range(0, self.form.inputs):
            given, own = self.start + row * self.at.input_stride, row * channels
            for channel in range(0, channels, LANES):
                # The processor cannot foresee the jump to the next position.
                (self.at.votes + (given + self.at.next_stride + channel)).prefetch()
                yield given + channel, own + channel, channel, min(LANES, channels - channel)

    def normalise(self, given: Tile, channel: int) -> tuple[Tile, Tile, Tile]:
        """The centred votes, their scale, and the votes before SELU."""
        mean, scale, shift = (
            (self.at.affine + (n * self.form.channels + channel)).load(*given.shape) for n in range(3)
        )
        centred = given - mean
        return centred, scale, centred * scale + shift

    def read(self) -> Tile:
        """Copy the votes to `self.votes`, and return their sum over inputs."""
        total = self.code.variable(self.code.full(0, *self.one))
        for given, own, channel, width in self.pieces():
            u = (self.at.votes + given).load(width)
            u = self.normalise(u, channel)[2] if self.form.normalised else u
            u = maths.selu(u) if self.form.selu else u
            (self.votes + own).store(u)
            (total + channel).add(u)
        return total.load(*self.one)

    def block(self, row: Index) -> Tile:
        return (self.votes + row * self.form.channels).load(self.rows, *self.one[1:])

    def iterate(self, total: Tile) -> Iterator[tuple[Index, Index, tuple[Tile, Tile, Tile]]]:
        """Fill in each iteration's query and sum. On the way, yields the step, the row, and `rules.links` of it."""
        code, form, one = self.code, self.form, self.one
        first = total * (1 / form.outputs)
        self.query(0).store(code.full(0, *one))
        self.sum(0).store(first + self.of(self.at.initial).load(*one) if form.started else first)
        for step in code.range(1, self.at.iterations):
            q, s = self.query(step - 1).load(*one), self.sum(step - 1).load(*one)
            self.query(step).store(maths.next_query(q, s, self.gain(), form.rule))
            self.sum(step).store(s if form.rule == "attention" else code.full(0, *one))
            for row in code.range(0, form.inputs, self.rows):
                links = maths.links(self.block(row), self.query(step).load(*one), 0.0)
                self.sum(step).add(maths.total(links[0] * self.block(row), 0))
                yield step, row, links


def _forward(code: Code, form: Form, at: Arguments) -> None:
    for number, start in positions(code, at):
        here, last = Position(code, form, at, number, start), at.iterations - 1
        total, first_recorded = here.read(), at.iterations - at.recorded
        with code.when(at.recorded > 0):
            here.of(at.vote_sums).store(total)
        entropy = code.variable(code.full(0, here.rows, 1, 1))
        for step, row, links in here.iterate(total):
            with code.when(step.equals(last)):
                entropy.add(maths.entropy(*links))
            with code.when(step + 1 > first_recorded):
                place = ((step - first_recorded) * at.count + number) * form.inputs + row
                (at.links + place * form.outputs).store(links[0])
        (at.entropy + number).store(maths.total(entropy.load(here.rows, 1, 1), 0))
        # One copy of the output rule serves the last step and the recorded ones, so that recording changes no bit.
        for step in code.range(at.first_output, at.iterations):
            poses = maths.output(here.sum(step).load(*here.one), form.rule)
            here.of(at.outputs).store(poses)
            with code.when(at.recorded > 0):
                here.of(at.poses + (step - first_recorded) * at.count * form.channels).store(poses)


def _backward(code: Code, form: Form, at: Arguments) -> None:
    for number, start in positions(code, at):
        here, last = Position(code, form, at, number, start), at.iterations - 1
        one, zero = here.one, code.full(0, *here.one)
        for _ in here.iterate(here.read()):
            pass
        for row in code.range(0, form.inputs):
            (here.gradients + row * form.channels).store(zero)
        of_outputs = here.of(at.of_outputs).load(*one)
        of_s = code.variable(maths.output_gradient(here.sum(last).load(*one), of_outputs, form.rule))
        of_q, of_entropy = code.variable(zero), code.variable((at.of_entropy + number).load(1, 1, 1))
        for step in code.range(last, 0, -1):
            for row in code.range(0, form.inputs, here.rows):
                c, logits, _ = maths.links(here.block(row), here.query(step).load(*one), 0.0)
                of_agreement = maths.agreement_gradient(
                    here.block(row), c, logits, of_s.load(*one), of_entropy.load(1, 1, 1)
                )
                of_q.add(maths.total(of_agreement * here.block(row), 0))
                of_u = c * of_s.load(*one) + of_agreement * here.query(step).load(*one)
                (here.gradients + row * form.channels).add(of_u)
            earlier = maths.next_query_gradient(here.sum(step - 1).load(*one), of_q.load(*one), here.gain(), form.rule)
            of_q.store(earlier[0])
            of_s.store(earlier[1] + of_s.load(*one) if form.rule == "attention" else earlier[1])
            of_entropy.store(code.full(0, 1, 1, 1))
        if form.started:
            here.of(at.of_initial).store(of_s.load(*one))
        _write_gradient(here, of_s)


def _write_gradient(here: Position, of_first_sum: Pointer) -> None:
    form, at = here.form, here.at
    for given, own, channel, width in here.pieces():
        g = (here.gradients + own).load(width) + (of_first_sum + channel).load(width) * (1 / form.outputs)
        if form.normalised:
            centred, scale, x = here.normalise((at.votes + given).load(width), channel)
            g = maths.selu_gradient(x, (here.votes + own).load(width), g) if form.selu else g
            partial = at.of_affine + here.code.chunk * (2 * form.channels) + channel
            partial.add(g * centred)
            (partial + form.channels).add(g)
            g = g * scale
        (at.of_votes + given).store(g)
