"""The products of votes as CPU kernels, each one pass through memory. `low_rank` gives them gradients.

Votes are float32 [..., inputs, outputs, dim]; weights are [..., inputs, outputs] and poses [..., outputs, dim].
"""

from collections.abc import Iterator
from types import SimpleNamespace as Arguments
from typing import Any

import torch
from torch import Tensor

from routelens.routing.kernels.cpu import maths, over_positions, positions
from routelens.routing.kernels.form import Form, by_position, dense
from routelens.routing.kernels.jit import Code, Index
from routelens.routing.kernels.tiles import Tile

Factors = list[tuple[Tensor, Tensor]]  # of weights and poses; it stands for the sum of their outer products


def weighted_sum(votes: Tensor, weights: Tensor, about: Tensor | None) -> Tensor:
    sums = votes.new_empty(votes.shape[:-3] + votes.shape[-2:])
    _launch(_weighted_sum, votes, about, weights=weights.contiguous(), poses=sums)
    return sums


def agreement(votes: Tensor, poses: Tensor, about: Tensor | None) -> Tensor:
    agreements = votes.new_empty(votes.shape[:-1])
    _launch(_agreement, votes, about, weights=agreements, poses=poses.contiguous())
    return agreements


def expanded(votes: Tensor, times_votes: Factors, plain: Factors) -> Tensor:
    """times_votes · votes + plain, laid out in memory as the votes are."""
    factors = [tensor.contiguous() for pair in times_votes + plain for tensor in pair]
    addresses = torch.tensor([tensor.data_ptr() for tensor in factors], dtype=torch.int64, device="cpu")
    result = torch.empty_like(dense(by_position(votes)))
    _launch(
        _expanded, votes, None, factors=addresses, result=result, first_plain=len(times_votes), pairs=len(factors) // 2
    )
    return result.view(votes.shape)


def _launch(kernel: Any, votes: Tensor, about: Tensor | None, **arguments: Tensor | int) -> None:
    if about is not None:  # an argument more makes it another kernel
        arguments["about"] = about.contiguous()
    over_positions(kernel, Form(*votes.shape[-3:]), dense(by_position(votes)), **arguments)


def _terms(code: Code, form: Form, at: Arguments, number: Index, start: Index) -> Iterator[tuple[Index, Tile]]:
    """For each input at one position: where its weights are, and its votes or their squared errors."""
    for row in code.range(0, form.inputs):
        votes = at.votes + (start + row * at.input_stride)
        (votes + at.next_stride).prefetch(form.channels)
        terms = votes.load(form.outputs, form.dim)
        if hasattr(at, "about"):
            errors = terms - (at.about + number * form.channels).load(form.outputs, form.dim)
            terms = errors * errors
        yield (number * form.inputs + row) * form.outputs, terms


def _weighted_sum(code: Code, form: Form, at: Arguments) -> None:
    for number, start in positions(code, at):
        sums = at.poses + number * form.channels
        sums.store(code.full(0, form.channels))
        for place, terms in _terms(code, form, at, number, start):
            sums.add((at.weights + place).load(form.outputs, 1) * terms)


def _agreement(code: Code, form: Form, at: Arguments) -> None:
    for number, start in positions(code, at):
        for place, terms in _terms(code, form, at, number, start):
            poses = (at.poses + number * form.channels).load(form.outputs, form.dim)
            (at.weights + place).store(maths.total(terms * poses, 1))


def _expanded(code: Code, form: Form, at: Arguments) -> None:
    for number, start in positions(code, at):
        for row in code.range(0, form.inputs):
            total, offset = code.variable(code.full(0, form.channels)), start + row * at.input_stride
            for pair in code.range(0, at.pairs):
                weights = at.factors.follow(pair * 2) + (number * form.inputs + row) * form.outputs
                poses = at.factors.follow(pair * 2 + 1) + number * form.channels
                # These are more streams than the processor follows by itself.
                (weights + form.inputs * form.outputs).prefetch()
                with code.when(row.equals(0)):
                    (poses + form.channels).prefetch(form.channels)
                total.add(weights.load(form.outputs, 1) * poses.load(form.outputs, form.dim))
                with code.when(pair.equals(at.first_plain - 1)):
                    total.store(total.load(form.channels) * (at.votes + offset).load(form.channels))
            (at.result + offset).store(total.load(form.channels))
