"""The temperature at which a softmax has a given entropy. One solver runs as torch code or as a CPU kernel."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from routelens.kernels import switch
from routelens.routing.kernels import tiles
from routelens.routing.kernels.form import Form
from routelens.routing.kernels.jit import Code, launch
from routelens.routing.kernels.tiles import LANES
from routelens.routing.kernels.trust import passes, require_close
from routelens.routing.maths import TINY

STEPS = {torch.float32: 6, torch.float64: 16}
LONGEST_STEP = 2.5  # in ln β
CHUNKS = 32
FEWEST, WIDEST = 2**14, 128  # scores in all, and in a row, for which the kernel is worth compiling
TORCH = SimpleNamespace(
    sum=lambda x, axis, keep_dims: x.sum(axis, keep_dims),
    max=lambda x, axis, keep_dims: x.amax(axis, keep_dims),
    maximum=torch.clamp_min,
    **{name: getattr(torch, name) for name in ("exp", "log", "where")},
)


def at_entropy(scores: Tensor, entropy: float) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of `scores`, the largest β ≤ 1 at which softmax(β · scores) keeps the normalised `entropy`.

    Returns the logits, β [..., 1], and the gradient of ln β with respect to the scores. None carries a gradient.
    """
    outputs = scores.shape[-1]
    rows = scores.detach().reshape(-1, outputs)
    suits = rows.is_cpu and not torch.compiler.is_compiling() and switch.allows(rows)
    worth_it = suits and rows.numel() >= FEWEST and outputs <= WIDEST
    solver = _by_kernel if worth_it and passes(_compare, rows.device, Form(1, outputs, 1)) else _by_torch
    logits, beta, slope = (each.reshape(*scores.shape[:-1], each.shape[-1]) for each in solver(rows, entropy))
    return logits, beta, slope


def _by_torch(rows: Tensor, entropy: float) -> list[Tensor]:
    solved = _solve(TORCH, rows.T.contiguous(), steps=STEPS[rows.dtype], **_targets(entropy, rows.shape[1]))
    return [each.T for each in solved]


def _by_kernel(rows: Tensor, entropy: float) -> list[Tensor]:
    padded = pad(rows, (0, 0, 0, -len(rows) % LANES)) if len(rows) % LANES else rows.contiguous()
    found = {"logits": padded.new_empty(padded.shape), "beta": padded.new_empty(len(padded), 1)}
    found["slope"] = padded.new_empty(padded.shape)
    targets = _targets(entropy, rows.shape[1])
    launch(_kernel, rows.shape[1], CHUNKS, scores=padded, blocks=len(padded) // LANES, **targets, **found)
    return [each[: len(rows)] for each in found.values()]


def _targets(entropy: float, outputs: int) -> dict[str, float]:
    """−ln h, and the logarithm of the logits' variance that gives this h as it nears 1."""
    goal = -math.log(entropy)
    return {"goal": goal, "log_variance": math.log(2 * math.log(outputs) * goal)}


def _compare(device: torch.device, form: Form) -> None:
    rows = 30 * torch.randn(20, form.outputs, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    found, expected = ({"links": solver(rows, 0.8)[0].softmax(-1)} for solver in (_by_kernel, _by_torch))
    require_close(found, expected, 1e-3)


def _kernel(code: Code, outputs: int, at: SimpleNamespace) -> None:
    goal, log_variance = at.goal.load(1, 1), at.log_variance.load(1, 1)
    for block in code.range(at.blocks * code.chunk // CHUNKS, at.blocks * (code.chunk + 1) // CHUNKS):
        rows = (at.scores + block * (LANES * outputs)).load(LANES, outputs)
        results = _solve(tiles, rows.take(rows.places.T), goal, log_variance, STEPS[torch.float32])
        for target, result in zip((at.logits, at.beta, at.slope), results, strict=True):
            (target + block * (LANES * result.shape[0])).store(result.take(result.places.T))


def _solve(tl: Any, scores: Any, goal: Any, log_variance: Any, steps: int) -> tuple[Any, Any, Any]:
    """`scores` are [outputs, rows]. Newton's method on ln(−ln h), which is nearly linear in ln β."""

    def total(x: Any) -> Any:
        return tl.sum(x, 0, keep_dims=True)

    def at_most(x: Any, limit: Any) -> Any:
        return 0 - tl.maximum(0 - x, 0 - limit)

    def moments(log_beta: Any) -> tuple[Any, Any, Any, Any, Any]:
        """The logits, their exponentials and the sum of those, and the logits' mean and variance under the links."""
        logits = tl.maximum(scores * tl.exp(log_beta), -60.0)
        weights = tl.exp(logits)
        partition = total(weights)
        mean = total(weights * logits) / partition
        variance = total(weights * logits * logits) / partition - mean * mean
        return logits, weights, partition, mean, tl.maximum(variance, TINY)

    outputs = scores.shape[0]
    most = math.log(outputs)
    scores = scores - tl.max(scores, 0, keep_dims=True)
    centred = scores - total(scores) * (1 / outputs)
    spread = tl.maximum(total(centred * centred) * (1 / outputs), TINY)
    log_beta = at_most(0.5 * (log_variance - tl.log(at_most(spread, 1e37))), 0.0)  # right as h nears 1
    low, high = log_beta - 1e3, log_beta + 1e3
    for _ in range(steps):
        _, _, partition, mean, variance = moments(log_beta)
        nats = tl.maximum(tl.log(partition) - mean, TINY)
        deficit = tl.maximum(tl.log(most / nats), TINY)
        step = tl.log(goal / deficit) * deficit * nats / variance
        # Near-ties flatten the curve, where plain Newton steps can cycle: stay well inside what is bracketed.
        low, high = tl.where(step > 0, log_beta, low), tl.where(step > 0, high, log_beta)
        step = tl.maximum(step, tl.maximum(0.7 * (low - log_beta), -LONGEST_STEP))
        step = at_most(step, at_most(0.7 * (high - log_beta), LONGEST_STEP))
        log_beta = at_most(log_beta + step, 0.0)

    logits, weights, partition, mean, variance = moments(log_beta)
    beta = tl.exp(log_beta)
    # The entropy is held fixed, so d ln β = −β Cov(logits, d scores) / Var(logits), except where β is at its cap.
    slope = weights * (mean - logits) * tl.where(log_beta < 0, beta / (partition * variance), 0.0)
    return scores * beta, beta, slope
