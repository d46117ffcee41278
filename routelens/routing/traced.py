"""A built-in router's own code, recorded as it runs through the loop and compiled into one CPU kernel each way.

A user's router is never compiled, because its code may keep state or draw random numbers, which a recording would miss.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from routelens.kernels import switch
from routelens.routing import history
from routelens.routing.kernels.lanes import for_each_position
from routelens.routing.kernels.tiles import LANES
from routelens.routing.likelihood import MOST_CANDIDATES
from routelens.routing.loop import iterate
from routelens.routing.plan import Routing
from routelens.routing.result import RoutingResult
from routelens.routing.router import Parents, Router
from routelens.routing.votes import Votes

# Compiling takes up to a second at 3 iterations, and longer with each one more.
SMALLEST, MOST_ITERATIONS = 2**22, 10
LARGEST_POSITION = 2**18  # vote elements; each thread holds several copies of 16 positions
# For each router, whether its options and the number of inputs allow a kernel.
ROUTERS: dict[str, Callable[[Any, int], bool]] = {
    **dict.fromkeys(["dynamic", "attention", "em", "group", "optim"], lambda router, inputs: True),
    **dict.fromkeys(["sda", "sda-p1"], lambda router, inputs: not router.global_mean),  # That joins the positions.
    "leave-one-out": lambda router, inputs: inputs <= MOST_CANDIDATES,  # No kernel code ranks candidates.
    "sinkhorn": lambda router, inputs: router.rounds <= MOST_ITERATIONS,
}

_in_long_run = False


@contextmanager
def long_run(on: bool = True) -> Iterator[None]:
    """Say that the calls inside will be repeated many times, so that even small ones are worth compiling."""
    global _in_long_run
    before, _in_long_run = _in_long_run, on
    try:
        yield
    finally:
        _in_long_run = before


def takes(plan: Routing, router: Router, votes: Votes) -> bool:
    """Only calls that want gradients are compiled: those are the ones that a program repeats thousands of times."""
    given = votes.given
    if plan.router not in ROUTERS or torch.compiler.is_compiling() or not (given.is_cpu and switch.allows(given)):
        return False
    worth_it = given.requires_grad and torch.is_grad_enabled() and (_in_long_run or given.numel() >= SMALLEST)
    sizes_fit = given.shape[:-3].numel() >= LANES and given.shape[-3:].numel() <= LARGEST_POSITION
    plan_fits = plan.links == "routed" and plan.edit is None and plan.iterations <= MOST_ITERATIONS
    options_fit = all(_is_plain(x) and x.ndim <= 1 for x in vars(router).values() if isinstance(x, Tensor))
    return worth_it and sizes_fit and plan_fits and options_fit and ROUTERS[plan.router](router, given.shape[-3])


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and switch.is_plain(tensor)


@dataclass(repr=False)
class TracedResult(RoutingResult):
    """The kernel gives the entropy too, while the links are in cache."""

    known_entropy: Any = None

    @property
    def entropy(self) -> Tensor:
        return self.known_entropy


def route(plan: Routing, router: Router, votes: Votes, activations: Tensor | None) -> RoutingResult:
    tensor, kept = votes.tensor, history.kept_of(plan.iterations)
    activations = tensor.new_ones(votes.shape[:-2]) if activations is None else activations.float()
    if activations.shape != votes.shape[:-2] or not _is_plain(activations):
        return iterate(plan, router, votes, activations, kept)
    # Real numbers are arguments of the kernel, so that a schedule of λ compiles nothing new.
    fixed = {name: x for name, x in vars(router).items() if x is None or isinstance(getattr(type(router), name), int)}
    numbers = {name: x for name, x in vars(router).items() if name not in fixed}
    loop = Loop(plan.router, plan.iterations, plan.detach_links, kept, tuple(fixed.items()), tuple(numbers))
    options = [x if isinstance(x, Tensor) else tensor.new_full((), x) for x in numbers.values()]
    entropy, *steps = _Routed.apply(loop, tensor, activations, *options)
    links, poses, logits = steps[:kept], steps[kept : 2 * kept], steps[2 * kept :] or [None] * kept
    parents = history.all_parents(list(map(Parents, poses, logits)), plan.iterations)
    return TracedResult(votes, history.all_links(links, plan.iterations), parents, known_entropy=entropy)


@dataclass(frozen=True)
class Loop:
    """The routing loop as a function of tensors."""

    router: str
    iterations: int
    detach_links: bool
    kept: int
    fixed: tuple[tuple[str, Any], ...]  # the options that the kernel is compiled for
    names: tuple[str, ...]  # of the options that it is given

    def __call__(self, votes: Tensor, activations: Tensor, *options: Tensor) -> list[Tensor]:
        """The entropy, then the kept steps' links, their poses, and their logits if the router has any."""
        plan = Routing(self.router, self.iterations, detach_links=self.detach_links)
        router = plan.router_class()
        vars(router).update([*self.fixed, *zip(self.names, options, strict=True)])
        result = iterate(plan, router, Votes(votes), activations, self.kept)
        links, parents = result.links[-self.kept :], result.parents[-self.kept :]
        logits = [each.logits for each in parents if each.logits is not None]
        return [result.entropy, *links, *(each.poses for each in parents), *logits]


@dataclass(frozen=True)
class Gradients:
    """The gradients of a `Loop`, as a function of tensors. It routes again, so the forward pass saves nothing."""

    loop: Loop
    used: tuple[int, ...]  # which of the loop's results have a gradient
    wanted: tuple[int, ...]  # which of its arguments need one

    def __call__(self, votes: Tensor, activations: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        """`rest` are the gradients of the used results, and then the options."""
        twice = torch.is_grad_enabled() and votes.requires_grad
        with torch.enable_grad():
            # A view keeps apart arguments that were computed from one another.
            given = [votes, activations, *rest[len(self.used) :]]
            given = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in given]
            results = self.loop(*given)
            pairs = [(results[n], x) for n, x in zip(self.used, rest, strict=False) if results[n].requires_grad]
            wanted = [given[n] for n in self.wanted]
            if not pairs:
                return [torch.zeros_like(x) for x in wanted]
            outputs, incoming = zip(*pairs, strict=True)
            return torch.autograd.grad(outputs, wanted, incoming, create_graph=twice, materialize_grads=True)


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, *given: Tensor) -> tuple[Tensor, ...]:
        ctx.loop = loop
        ctx.save_for_backward(*given)
        ctx.set_materialize_grads(False)
        results = for_each_position(loop, given[:2], given[2:]) or [x.clone() for x in loop(*given)]
        if loop.detach_links:
            ctx.mark_non_differentiable(*results[: 1 + loop.kept])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
        given, incoming = ctx.saved_tensors, {n: x for n, x in enumerate(of_results) if x is not None}
        wanted = tuple(n for n, need in enumerate(ctx.needs_input_grad[1:]) if need)
        gradients, own = Gradients(ctx.loop, tuple(incoming), wanted), [*given[:2], *incoming.values()]
        # Only the loop has a second derivative. Autograd sums an option's gradient over the positions.
        suits = not torch.is_grad_enabled() and all(map(_is_plain, own))
        found = (suits and for_each_position(gradients, own, given[2:])) or gradients(*own, *given[2:])
        by_place = dict(zip(wanted, found, strict=True))
        return None, *map(by_place.get, range(len(given)))
