"""The arithmetic of the fused routers and its derivatives, written once for the CPU and the GPU.

These routers all keep a query q_j for each output. An iteration is

    c_ij = softmax_j(u_ij · q_j),    s_j = Σ_i c_ij u_ij,    q_j = next_query(q_j, s_j),

so no logit need be stored. Every value has the axes [inputs, outputs, dim], some of them of length 1.
The code keeps to what both `triton.language` and `routelens.routing.kernels.tiles` offer; `bound` supplies one as `tl`.
A function named `*_gradient` takes the gradient of a result and returns that of the argument.
"""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

tl: Any = None
Tile = Any
Constant = Any  # known when the kernel is compiled


def total(x: Tile, axis: Constant) -> Tile:
    return tl.sum(x, axis, keep_dims=True)


def length(s: Tile) -> Tile:
    return tl.sqrt(total(s * s, 2))


def squash(s: Tile) -> Tile:
    n = length(s)
    return s * (n / (1 + n * n))


def squash_gradient(s: Tile, g: Tile) -> Tile:
    n = length(s)
    inverse = 1 / (1 + n * n)
    along = total(s * g, 2) / tl.maximum(n, 1e-30)
    return g * (n * inverse) + s * (along * inverse * (2 * inverse - 1))


def unit(s: Tile) -> Tile:
    return s * (1 / tl.maximum(length(s), 1e-8))


def unit_gradient(s: Tile, g: Tile) -> Tile:
    n = length(s)
    inverse = 1 / tl.maximum(n, 1e-8)
    return (g - s * tl.where(n > 1e-8, total(s * g, 2) * inverse * inverse, 0.0)) * inverse


def shrink(s: Tile) -> Tile:
    return s * (1 / (1 + tl.max(length(s), 1, keep_dims=True)))


def shrink_gradient(s: Tile, g: Tile) -> Tile:
    n = length(s)
    longest = tl.max(n, 1, keep_dims=True)
    inverse = 1 / (1 + longest)
    ties = tl.where(n < longest, 0.0, 1.0)
    along = total(total(s * g, 2), 1) / (tl.maximum(longest, 1e-30) * total(ties, 1))
    return (g - s * (ties * along * inverse)) * inverse


def output(s: Tile, rule: Constant) -> Tile:
    if rule == "optim":
        s = shrink(s)
    elif rule != "attention":
        s = squash(s)
    return s


def output_gradient(s: Tile, g: Tile, rule: Constant) -> Tile:
    if rule == "optim":
        g = shrink_gradient(s, g)
    elif rule != "attention":
        g = squash_gradient(s, g)
    return g


def next_query(q: Tile, s: Tile, gain: Tile, rule: Constant) -> Tile:
    return gain * unit(s) if rule == "optim" else q + output(s, rule)


def next_query_gradient(s: Tile, g: Tile, gain: Tile, rule: Constant) -> tuple[Tile, Tile]:
    """With respect to q and to s."""
    if rule == "optim":
        of_q, of_s = 0.0 * g, gain * unit_gradient(s, g)
    else:
        of_q, of_s = g, output_gradient(s, g, rule)
    return of_q, of_s


def agreement(u: Tile, q: Tile) -> Tile:
    return total(u * q, 2)


def links(agreements: Tile) -> tuple[Tile, Tile, Tile]:
    """The links, their logits, and each row's Σ exp(logit)."""
    logits = agreements - tl.max(agreements, 1, keep_dims=True)
    weights = tl.exp(logits)
    partition = total(weights, 1)
    return weights * (1 / partition), logits, partition


def entropy(c: Tile, logits: Tile, partition: Tile) -> Tile:
    """Of each row, in nats. Taken from the logits, it is finite where a link is 0."""
    return tl.log(partition) - total(c * logits, 1)


def links_gradient(c: Tile, logits: Tile, of_c: Tile, of_entropy: Tile) -> Tile:
    """The gradient of the agreements, from those of the links and of each row's entropy."""
    of_c = of_c - tl.where(c > 0, of_entropy * logits, 0.0)
    return c * (of_c - total(c * of_c, 1))


def votes_gradient(c: Tile, of_s: Tile, of_agreement: Tile, q: Tile) -> Tile:
    """What one iteration adds to it, through the weighted sum and through the agreements."""
    return c * of_s + of_agreement * q


def selu(x: Tile) -> Tile:
    return tl.where(x > 0, 1.0507009873554805 * x, 1.7580993408473766 * tl.exp(x) - 1.7580993408473766)


def selu_gradient(x: Tile, y: Tile, g: Tile) -> Tile:
    """`y` is selu(x)."""
    return g * tl.where(x > 0, 1.0507009873554805, y + 1.7580993408473766)


def bound(language: Any, wrap: Callable[[Any], Any] = lambda function: function) -> Any:
    """A copy of this module in which `tl` is `language`, and each function has been through `wrap`."""
    copy = ModuleType(__name__)
    vars(copy).update(globals(), tl=language)
    for name, value in globals().items():
        if isinstance(value, FunctionType) and value is not bound:
            setattr(copy, name, wrap(FunctionType(value.__code__, vars(copy))))
    return copy
