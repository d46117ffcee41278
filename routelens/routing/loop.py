"""The one routing loop. It keeps the links and parents of its last `kept` steps."""

import torch
from torch import Tensor

from routelens.errors import InputError
from routelens.routing import history
from routelens.routing.plan import Routing
from routelens.routing.result import RoutingResult
from routelens.routing.router import Children, Router
from routelens.routing.votes import Votes
from routelens.routing.weights import refuse_late_weights


def iterate(plan: Routing, router: Router, votes: Votes, activations: Tensor | None, kept: int) -> RoutingResult:
    attributes = None if torch.compiler.is_compiling() else dict(vars(router))
    with torch.autocast(votes.given.device.type, enabled=False):
        if activations is None:
            activations = votes.given.new_ones(()).expand(votes.shape[:-2])
        children = router.prepare(Children(votes, activations.to(votes.dtype)))
        if votes.input_poses is not None:
            children.votes.input_poses = votes.input_poses  # `prepare` may have made new votes
        parents = router.start(children)
        baseline = plan.links != "routed"
        logits = None if baseline else router.first_logits(children, parents)
        all_links, all_parents = [], []
        for step in range(plan.iterations):
            links = _edited(plan, baseline_links(plan, votes) if logits is None else router.links(logits), step)
            parents = router.combine(children, links, parents)
            all_links.append(links)
            all_parents.append(parents)
            if step >= kept:
                del all_links[0], all_parents[0]
            if logits is None or step + 1 == plan.iterations or router.settled(parents):
                break
            with torch.set_grad_enabled(torch.is_grad_enabled() and not plan.detach_links):
                logits = router.score(children, parents, logits)
            if logits.ndim > links.ndim or logits.shape[-1] != links.shape[-1]:
                raise InputError(
                    f"the score of the router {plan.router} must give logits [..., inputs, outputs] of shape "
                    f"{list(links.shape)}, not {list(logits.shape)}"
                )
    if attributes is not None:
        refuse_late_weights(router, attributes)
    # The iterations that were not needed repeat the last one.
    spare = plan.iterations - (step + 1)
    return RoutingResult(
        votes,
        history.all_links((all_links + [links] * spare)[-kept:], plan.iterations),
        history.all_parents((all_parents + all_parents[-1:] * spare)[-kept:], plan.iterations),
    )


def _edited(plan: Routing, links: Tensor, step: int) -> Tensor:
    if plan.edit is not None:
        edited = plan.edit(links, step)
        if not isinstance(edited, Tensor) or edited.shape != links.shape:
            raise InputError(f"an edit must return a tensor of the links' shape, {list(links.shape)}")
        links = edited
    return links.detach() if plan.detach_links else links


def baseline_links(plan: Routing, votes: Votes) -> Tensor:
    """Paik et al.'s links that are never updated. The random ones are drawn on every call and not renormalised."""
    links = votes.filled(1 / votes.shape[-2] if plan.link_scale is None else plan.link_scale)
    return links if plan.links == "uniform" else links * (0.8 + 0.4 * torch.rand_like(links))
