"""Where a routing call goes: to a fused kernel, to a kernel compiled from the router's code, or to the loop."""

from operator import index
from typing import Any

import torch
from torch import Tensor

from routelens.errors import InputError
from routelens.kernels import switch
from routelens.routing import fused, history, traced
from routelens.routing.fused_check import trusted
from routelens.routing.loop import iterate
from routelens.routing.plan import LinkEdit, Routing
from routelens.routing.result import RoutingResult
from routelens.routing.router import Router
from routelens.routing.votes import Votes
from routelens.routing.weights import LayerSizes, require_no_training, untrained


def route(
    votes: Tensor,
    router: str = "dynamic",
    iterations: int | None = None,
    *,
    iters: int | None = None,
    activations: Tensor | None = None,
    poses: Tensor | None = None,
    links: str = "routed",
    link_scale: float | None = None,
    detach_links: bool = False,
    edit: LinkEdit | None = None,
    **options: Any,
) -> RoutingResult:
    """Route a tensor of votes, outside any layer.

    - `votes`: `[..., inputs, outputs, dim]`, each input capsule's prediction of each output capsule's pose.
    - `router`: the name of a routing algorithm, such as `"dynamic"` or `"em"`.
    - `iterations`, or `iters`: how many weighted sums of the votes are taken. The default is 3.
    - `activations`: `[..., inputs]`, how strongly each input is present. The default is 1.
    - `poses`: `[..., inputs, input_dim]`, the inputs' own poses, for routers that read them.
    - `links`, `link_scale`, `detach_links`, `edit`: ways to replace or change the links, as in `Routing`.
    - `options`: the router's own, such as `variance_eps=0.1` for `"em"`.

    Returns a `RoutingResult`.
    """
    if not isinstance(votes, Tensor) or not votes.is_floating_point():
        found = votes.dtype if isinstance(votes, Tensor) else type(votes).__name__
        raise InputError(f"votes must be a floating-point torch tensor, not {found}")
    if votes.ndim < 3 or 0 in votes.shape[-3:]:
        raise InputError(f"votes must have shape [..., inputs, outputs, dim], not {list(votes.shape)}")
    if activations is not None and activations.shape != votes.shape[:-2]:
        raise InputError(
            f"activations must have shape {list(votes.shape[:-2])}, one for each input, not {list(activations.shape)}"
        )
    if activations is not None and _can_be_read(activations) and (activations < 0).any():
        raise InputError("activations must be at least 0: they are lengths or probabilities, not logits")
    plan = Routing(router, iterations, links, link_scale, detach_links, edit, options, iters=iters)
    require_no_training(plan.router, "route() has nowhere to keep them: use it in DenseCapsules or ConvCapsules")
    if switch.route_is_watched:
        with switch.kernels(False):
            return run_untrained(plan, votes, activations, poses)
    return run_untrained(plan, votes, activations, poses)


def run_untrained(plan: Routing, votes: Tensor, activations: Tensor | None, poses: Tensor | None) -> RoutingResult:
    """Route outside a layer. A router that has weights of its own gets their initial values."""
    if poses is not None and poses.shape[:-1] != votes.shape[:-2]:
        raise InputError(f"poses must have shape {[*votes.shape[:-2], 'input_dim']}, not {list(poses.shape)}")
    inputs, outputs, dim = votes.shape[-3:]
    sizes = LayerSizes(inputs, dim if poses is None else poses.shape[-1], outputs, dim)
    wrapped = Votes(votes, None if poses is None else poses.contiguous)
    return run(plan, untrained(plan.router_class(**plan.options), wrapped, sizes), wrapped, activations)


def _can_be_read(tensor: Tensor) -> bool:
    recording = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (torch.compiler.is_compiling() or recording or tensor.is_meta) and switch.is_plain(tensor)


def run(plan: Routing, router: Router, votes: Votes, activations: Tensor | None) -> RoutingResult:
    if fused.takes(plan) and switch.suits(votes.given):
        form, given = fused.form_of(plan, router, votes), votes.given
        # `index` fixes a size that torch.compile would leave open.
        if trusted(given.device, given.dtype, torch.is_grad_enabled(), *[index(size) for size in form[:3]], *form[3:]):
            return fused.FusedResult(plan, router, votes)
    if traced.takes(plan, router, votes):
        return traced.route(plan, router, votes, activations)
    return iterate(plan, router, votes, activations, history.kept_of(plan.iterations))
