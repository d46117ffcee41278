"""The fused kernels as a stand-in for the loop: which calls they take, and the result that they give."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from routelens.errors import InputError
from routelens.routing import history
from routelens.routing.kernels import ops
from routelens.routing.kernels.form import Form, by_position
from routelens.routing.loop import iterate
from routelens.routing.plan import Routing
from routelens.routing.result import RoutingResult
from routelens.routing.router import ROUTERS, Parents, Router
from routelens.routing.votes import NormalisedVotes, Votes

RULES = ("dynamic", "optim", "attention")


def takes(plan: Routing) -> bool:
    """Whether the kernels compute this plan. Uniform links of 1 / outputs are routing's first iteration."""
    links_fit = not plan.detach_links if plan.links == "routed" else plan.links == "uniform" and plan.link_scale is None
    learned_gain = isinstance(plan.options.get("inverse_temperature"), Tensor)
    return plan.router in RULES and links_fit and plan.edit is None and not learned_gain


def form_of(plan: Routing, router: Router, votes: Votes) -> Form:
    inputs, outputs, dim = votes.shape[-3:]
    folded = isinstance(votes, NormalisedVotes)
    selu = isinstance(votes, NormalisedVotes) and votes.selu
    started = getattr(router, "initial", None) is not None
    return Form(inputs, outputs, dim, plan.router, folded, selu, started)


class FusedResult(RoutingResult):
    """The kernels record the kept steps unless gradients are wanted. Then `links` and `parents` cost a second pass."""

    def __init__(self, plan: Routing, router: Router, votes: Votes) -> None:
        self.votes = votes
        self._plan, self._router, self._form = plan, router, form_of(plan, router, votes)
        self._kept = history.kept_of(plan.iterations)
        affine = votes.affine if isinstance(votes, NormalisedVotes) else None
        initial = getattr(router, "initial", None)
        if initial is not None:
            initial = initial.float().expand(*votes.shape[:-3], *votes.shape[-2:]).reshape(-1, *votes.shape[-2:])
        self._given = (by_position(votes.given), affine, initial)
        self._version = None if torch.compiler.is_compiling() or votes.given.is_inference() else votes.given._version
        self._differentiable = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in self._given)
        self._replayed: RoutingResult | None = None
        self._record: list[Tensor] | None = None
        self._outputs, self._nats = self._launch(recording=not self._differentiable)

    @property
    def iterations(self) -> int:
        return self._plan.iterations

    @property
    def outputs(self) -> Tensor:
        return self._outputs

    @property
    def logits(self) -> None:
        return None

    @property
    def entropy(self) -> Tensor:
        return self._nats / (self._form.inputs * math.log(max(self._form.outputs, 2)))

    @property
    def links(self) -> list[Tensor]:  # type: ignore[override]
        if self._needs_graph():
            return self._replay().links
        return history.all_links(self._steps(self._recorded()[0]), self._plan.iterations)

    @property
    def parents(self) -> list[Parents]:  # type: ignore[override]
        if self._needs_graph():
            return self._replay().parents
        return history.all_parents([Parents(x) for x in self._steps(self._recorded()[1])], self._plan.iterations)

    @property
    def vote_sums(self) -> Tensor:
        return super().vote_sums if self._needs_graph() else self._unflattened(self._recorded()[2])

    def _launch(self, recording: bool) -> tuple[Tensor, Tensor]:
        form, steps = self._form, self._plan.iterations if self._plan.links == "routed" else 1
        gain = float(getattr(self._router, "inverse_temperature", 1.0))
        outputs, nats, *record = torch.ops.routelens.route(
            *self._given,
            form.outputs,
            form.rule,
            gain,
            form.selu,
            steps,
            min(self._kept, steps) if recording else 0,
        )
        if recording:
            self._record = record
        return self._unflattened(outputs), self._unflattened(nats)

    def _unflattened(self, tensor: Tensor) -> Tensor:
        return tensor.view((*self.votes.shape[:-3], *tensor.shape[1:]))

    def _steps(self, record: Tensor) -> list[Tensor]:
        """The kept steps. Under uniform links, the one step that was computed stands for them all."""
        return [self._unflattened(step) for step in record] * (self._kept // len(record))

    def _needs_graph(self) -> bool:
        """The kernels have no gradient for what they record, so the loop gives that when it may need one."""
        return self._differentiable and torch.is_grad_enabled()

    def _recorded(self) -> list[Tensor]:
        if self._record is None:
            self._check_votes()
            self._launch(recording=True)
        assert self._record is not None
        return self._record

    def _replay(self) -> RoutingResult:
        if self._replayed is None:
            self._check_votes()
            self._replayed = iterate(self._plan, self._router, self.votes, None, self._kept)
        return self._replayed

    def _check_votes(self) -> None:
        if self._version is not None and self._version != self.votes.given._version:
            raise InputError("the votes were changed in place after routing; read the links first, or route a clone")


def by_loop(
    votes: Tensor,
    affine: Tensor | None,
    initial: Tensor | None,
    outputs: int,
    rule: str,
    gain: float,
    selu: bool,
    iterations: int,
) -> tuple[Tensor, ...]:
    """What the operator `routelens::route` must return."""
    given = votes.flatten(0, 1).unflatten(-1, (outputs, -1))
    options: dict[str, Any] = {"optim": {"inverse_temperature": gain}, "attention": {"initial": initial}}
    wrapped = Votes(given) if affine is None else NormalisedVotes(given, affine, selu)
    result = iterate(Routing(rule, iterations), ROUTERS[rule](**options.get(rule, {})), wrapped, None, iterations)
    nats = result.entropy * (votes.shape[2] * math.log(max(outputs, 2)))
    return (
        result.outputs,
        nats,
        result.couplings,
        torch.stack([each.poses for each in result.parents]),
        result.vote_sums,
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:-1]
    ctx.mark_non_differentiable(*output[2:])


def _gradients(ctx: Any, of_outputs: Tensor, of_entropy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    given, needed = ctx.saved_tensors, ctx.needs_input_grad
    if torch.is_grad_enabled():  # a second derivative is on its way, and only the loop has one
        given = [x if x is None else x.view_as(x) for x in given]  # the affine may itself depend on the votes
        outputs, nats = by_loop(*given, *ctx.settings)[:2]
        pairs = [
            (result, gradient)
            for result, gradient in [(outputs, of_outputs), (nats, of_entropy)]
            if result.requires_grad
        ]
        wanted = [x for x, need in zip(given, needed, strict=False) if need]
        found = iter(torch.autograd.grad([r for r, _ in pairs], wanted, [g for _, g in pairs], create_graph=True))
        return tuple(next(found) if need else None for need in needed)
    gradients = torch.ops.routelens.route_backward(of_outputs, of_entropy, *given, *ctx.settings)
    return tuple(gradients[place] if need else None for place, need in enumerate(needed))


torch.library.register_autograd(ops.ROUTE, _gradients, setup_context=_remember)
