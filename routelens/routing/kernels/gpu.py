"""Fused routing in Triton: a program takes one position at a time through every iteration.

`ops` describes the tensors. Votes that fit are loaded once and stay in registers; more are streamed, ROWS inputs at
a time. Iterations are a loop, not unrolled, so their number changes neither the registers nor the compiled code.
"""

# Triton gives annotations a meaning of its own, so kernels have none but tl.constexpr.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from routelens.routing.kernels import rules
from routelens.routing.kernels.form import Form, layout

maths = rules.bound(tl, triton.jit)
maths.Tile, maths.Constant = tl.tensor, tl.constexpr  # Triton looks up the names in annotations
RESIDENT, STREAMED = 2**14, 2**13  # the most vote elements in a program, when they all fit and when they do not
# Triton would compile again for special values of these. But the code that was checked must be the code that runs.
NUMBERS = ["iterations", "count", "positions", "batch_stride", "position_stride", "input_stride", "recorded"]


def configuration(form: Form) -> dict[str, Any]:
    inputs, outputs, dim = (triton.next_power_of_2(size) for size in form[:3])
    rows = inputs if inputs * outputs * dim <= RESIDENT else max(STREAMED // (outputs * dim), 1)
    constants = {name.upper(): value for name, value in form._asdict().items()}
    # Fewer warps exchange less, and 64 votes with their gradients fill a thread. Streaming needs more loads in flight.
    warps = max(rows * outputs * dim // (32 * (64 if rows == inputs else 32)), 1)
    sizes = {"ROWS": rows, "OUTPUTS_PADDED": outputs, "DIM_PADDED": dim}
    return {**constants, **sizes, "num_warps": warps, "enable_fp_fusion": True}


def workers(form: Form, votes: Tensor) -> int:
    """Programs of the backward kernel: enough to fill the GPU, and few enough for their scratch to stay in L2."""
    processors = torch.cuda.get_device_properties(votes.device).multi_processor_count if votes.is_cuda else 1
    count = votes.shape[0] * votes.shape[1]
    # With as few positions as the first-use check has, a program still takes several, as it does in earnest.
    return min(count if count > 6 else triton.cdiv(count, 2), processors * 32 // configuration(form)["num_warps"])


def forward(form: Form, votes: Tensor, **arguments: Any) -> None:
    _launch(forward_kernel, votes.shape[0] * votes.shape[1], form, votes=votes, **arguments)


def backward(form: Form, votes: Tensor, **arguments: Any) -> None:
    programs = workers(form, votes)
    # For each program and iteration: the query, the sum, and the sum's gradient.
    scratch = votes.new_empty((programs, arguments["iterations"], 3, form.channels), dtype=torch.float32)
    _launch(backward_kernel, programs, form, votes=votes, scratch=scratch, **arguments)


def _launch(kernel: Any, programs: int, form: Form, **arguments: Any) -> None:
    # A view that starts off a 16-byte boundary would also be compiled for anew. Only inputs can be such views.
    aligned = {name: x.clone() if isinstance(x, Tensor) and x.data_ptr() % 16 else x for name, x in arguments.items()}
    with torch.cuda.device_of(arguments["votes"]):
        kernel[(programs,)](**aligned, **layout(arguments["votes"], unit=form.channels), **configuration(form))


@triton.jit
def _channels(OUTPUTS: tl.constexpr, DIM: tl.constexpr, OUTPUTS_PADDED: tl.constexpr, DIM_PADDED: tl.constexpr):
    """Each channel's number [1, outputs, dim], whether it exists, and a logit that is very negative if not."""
    j, d = tl.arange(0, OUTPUTS_PADDED)[None, :, None], tl.arange(0, DIM_PADDED)[None, None, :]
    return j * DIM + d, (j < OUTPUTS) & (d < DIM), tl.where(j < OUTPUTS, 0.0, -1e30)


@triton.jit
def _source(votes, affine, channel, real, position, positions, strides, CHANNELS: tl.constexpr):
    """What `_read` needs to find the votes of one position, and their offset in `votes`."""
    batch_stride, position_stride, input_stride = strides
    start = (position // positions * batch_stride + position % positions * position_stride) * CHANNELS
    return (votes + start, input_stride.to(tl.int64) * CHANNELS, affine, channel, real), start


@triton.jit
def _first_sum(total, initial, real, OUTPUTS: tl.constexpr, STARTED: tl.constexpr):
    """The query and the sum of the first iteration, whose links are uniform."""
    s = total * (1 / OUTPUTS)
    if STARTED:
        s += tl.load(initial, real, 0.0)
    return tl.zeros_like(total), s


@triton.jit
def _rows(source, first, INPUTS: tl.constexpr, ROWS: tl.constexpr):
    """The offsets of ROWS inputs' votes from those of input 0, and which of them exist."""
    _, input_stride, _, channel, real = source
    row = first + tl.arange(0, ROWS)[:, None, None]
    return row * input_stride + channel, (row < INPUTS) & real


@triton.jit
def _read(
    source,
    first,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    NORMALISED: tl.constexpr,
    SELU: tl.constexpr,
):
    """ROWS inputs' votes, 0 in the padding; then the same before SELU, and before scale and shift."""
    votes, _, affine, channel, real = source
    offsets, exists = _rows(source, first, INPUTS, ROWS)
    u = tl.load(votes + offsets, exists, 0.0).to(tl.float32)
    centred, x = u, u
    if NORMALISED:
        centred = u - tl.load(affine + channel, real, 0.0)
        x = centred * tl.load(affine + CHANNELS + channel, real, 0.0) + tl.load(
            affine + 2 * CHANNELS + channel, real, 0.0
        )
        u = tl.where(exists, maths.selu(x) if SELU else x, 0.0)
    return u, x, centred


@triton.jit(do_not_specialize=NUMBERS)
def forward_kernel(
    votes, affine, initial, outputs, entropy, links, poses, vote_sums,
    gain, iterations, recorded, count, positions, batch_stride, position_stride, input_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DIM: tl.constexpr, RULE: tl.constexpr,
    NORMALISED: tl.constexpr, SELU: tl.constexpr, STARTED: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS_PADDED: tl.constexpr, DIM_PADDED: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = OUTPUTS * DIM
    channel, real, padding = _channels(OUTPUTS, DIM, OUTPUTS_PADDED, DIM_PADDED)
    strides = (batch_stride, position_stride, input_stride)
    position = tl.program_id(0).to(tl.int64)
    source, _ = _source(votes, affine, channel, real, position, positions, strides, CHANNELS)
    here = position * CHANNELS + channel
    held, total = _first_pass(source, INPUTS, ROWS, CHANNELS, NORMALISED, SELU)
    q, s = _first_sum(total, initial + here, real, OUTPUTS, STARTED)
    if recorded > 0:
        tl.store(vote_sums + here, total, real)
    # The record begins at step `skipped`.
    skipped = iterations - recorded
    poses -= skipped * count.to(tl.int64) * CHANNELS
    links -= skipped * count.to(tl.int64) * (INPUTS * OUTPUTS)
    nats = tl.zeros([ROWS, 1, 1], tl.float32)
    step = 1
    while step < iterations:
        if step > skipped:
            tl.store(poses + (step - 1) * count.to(tl.int64) * CHANNELS + here, maths.output(s, RULE), real)
        q = maths.next_query(q, s, gain, RULE)
        s = s if RULE == "attention" else tl.zeros_like(s)
        for first in tl.range(0, INPUTS, ROWS, num_stages=2):
            u = held if ROWS >= INPUTS else _read(source, first, INPUTS, ROWS, CHANNELS, NORMALISED, SELU)[0]
            c, logits, partition = maths.links(maths.agreement(u, q) + padding)
            s += maths.total(c * u, 0)
            row, j = first + tl.arange(0, ROWS)[:, None, None], tl.arange(0, OUTPUTS_PADDED)[None, :, None]
            if step == iterations - 1:
                nats += tl.where(row < INPUTS, maths.entropy(c, logits, partition), 0.0)
            if step >= skipped:
                place = ((step * count.to(tl.int64) + position) * INPUTS + row) * OUTPUTS + j
                tl.store(links + place, c, (row < INPUTS) & (j < OUTPUTS))
        step += 1
    v = maths.output(s, RULE)
    tl.store(outputs + here, v, real)
    tl.store(entropy + position, tl.sum(nats))
    if recorded > 0:
        tl.store(poses + (iterations - 1) * count.to(tl.int64) * CHANNELS + here, v, real)


@triton.jit
def _first_pass(
    source,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    NORMALISED: tl.constexpr,
    SELU: tl.constexpr,
):
    """The first ROWS inputs' votes, and the sum of all votes."""
    held = _read(source, 0, INPUTS, ROWS, CHANNELS, NORMALISED, SELU)[0]
    total = held
    for first in tl.range(ROWS, INPUTS, ROWS, num_stages=2):
        total += _read(source, first, INPUTS, ROWS, CHANNELS, NORMALISED, SELU)[0]
    return held, maths.total(total, 0)


@triton.jit
def _step_gradients(u, q, padding, of_s, of_entropy):
    """What one iteration adds to the gradients of the votes and of its query."""
    c, logits, _ = maths.links(maths.agreement(u, q) + padding)
    of_agreement = maths.links_gradient(c, logits, maths.agreement(u, of_s), of_entropy)
    return maths.votes_gradient(c, of_s, of_agreement, q), maths.total(of_agreement * u, 0)


@triton.jit(do_not_specialize=NUMBERS[:-1])
def backward_kernel(
    votes, affine, initial, of_outputs, of_entropy, of_votes, of_affine, of_initial, scratch,
    gain, iterations, count, positions, batch_stride, position_stride, input_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DIM: tl.constexpr, RULE: tl.constexpr,
    NORMALISED: tl.constexpr, SELU: tl.constexpr, STARTED: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS_PADDED: tl.constexpr, DIM_PADDED: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = OUTPUTS * DIM
    channel, real, padding = _channels(OUTPUTS, DIM, OUTPUTS_PADDED, DIM_PADDED)
    strides = (batch_stride, position_stride, input_stride)
    program = tl.program_id(0).to(tl.int64)
    queries = scratch + program * iterations * 3 * CHANNELS + channel
    sums, of_sums, STEP = queries + CHANNELS, queries + 2 * CHANNELS, 3 * CHANNELS
    of_scale = tl.zeros([1, OUTPUTS_PADDED, DIM_PADDED], tl.float32)
    of_shift = tl.zeros_like(of_scale)

    position = program
    while position < count:
        source, start = _source(votes, affine, channel, real, position, positions, strides, CHANNELS)
        here = position * CHANNELS + channel
        # Route again, keeping each query and sum.
        held, total = _first_pass(source, INPUTS, ROWS, CHANNELS, NORMALISED, SELU)
        q, s = _first_sum(total, initial + here, real, OUTPUTS, STARTED)
        step = 1
        while step < iterations:
            tl.store(sums + (step - 1) * STEP, s, real)
            q = maths.next_query(q, s, gain, RULE)
            tl.store(queries + step * STEP, q, real)
            s = s if RULE == "attention" else tl.zeros_like(s)
            for first in tl.range(0, INPUTS, ROWS, num_stages=2):
                u = held if ROWS >= INPUTS else _read(source, first, INPUTS, ROWS, CHANNELS, NORMALISED, SELU)[0]
                s += maths.total(maths.links(maths.agreement(u, q) + padding)[0] * u, 0)
            step += 1
        tl.debug_barrier()  # one thread may read what another wrote to the scratch

        # Go back through the iterations.
        of_s = maths.output_gradient(s, tl.load(of_outputs + here, real, 0.0), RULE)
        of_q, of_held, of_nats = tl.zeros_like(s), tl.zeros_like(held), tl.load(of_entropy + position)
        step = iterations - 1
        while step > 0:
            q = tl.load(queries + step * STEP, real, 0.0)
            of_rows = tl.where(step == iterations - 1, of_nats, 0.0)
            for first in tl.range(0, INPUTS, ROWS, num_stages=2):
                u = held if ROWS >= INPUTS else _read(source, first, INPUTS, ROWS, CHANNELS, NORMALISED, SELU)[0]
                to_votes, to_query = _step_gradients(u, q, padding, of_s, of_rows)
                of_q += to_query
                if ROWS >= INPUTS:
                    of_held += to_votes
            if ROWS < INPUTS:
                tl.store(of_sums + step * STEP, of_s, real)
            step -= 1
            of_q, through_query = maths.next_query_gradient(tl.load(sums + step * STEP, real, 0.0), of_q, gain, RULE)
            of_s = through_query + of_s if RULE == "attention" else through_query
        if STARTED:
            tl.store(of_initial + here, of_s, real)
        tl.debug_barrier()

        # Write the votes' gradient, once. Streamed votes gather theirs from every iteration only now.
        for first in range(0, INPUTS, ROWS):
            u, x, centred = _read(source, first, INPUTS, ROWS, CHANNELS, NORMALISED, SELU)
            g = of_held + of_s * (1 / OUTPUTS)
            if ROWS < INPUTS:
                later = 1
                while later < iterations:
                    query, of_sum = (
                        tl.load(queries + later * STEP, real, 0.0),
                        tl.load(of_sums + later * STEP, real, 0.0),
                    )
                    g += _step_gradients(u, query, padding, of_sum, tl.where(later == iterations - 1, of_nats, 0.0))[0]
                    later += 1
            offsets, exists = _rows(source, first, INPUTS, ROWS)
            if NORMALISED:
                g = tl.where(exists, maths.selu_gradient(x, u, g) if SELU else g, 0.0)
                of_scale += maths.total(g * centred, 0)
                of_shift += maths.total(g, 0)
                g *= tl.load(affine + CHANNELS + channel, real, 0.0)
            tl.store(of_votes + start + offsets, g, exists)
        tl.debug_barrier()
        position += tl.num_programs(0)

    if NORMALISED:
        tl.store(of_affine + program * 2 * CHANNELS + channel, of_scale, real)
        tl.store(of_affine + (program * 2 + 1) * CHANNELS + channel, of_shift, real)
