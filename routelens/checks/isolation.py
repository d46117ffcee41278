"""Faults of isolation: an image's routing must depend neither on its batch-mates nor on earlier calls."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from routelens.capture import LayerTrace
from routelens.capture.discover.graph import Span
from routelens.capture.discover.operations import Site
from routelens.capture.state import preserved
from routelens.checks.finding import Finding
from routelens.checks.prober import ProbedPass, Prober
from routelens.models.wrapping import named_modules

TOLERANCE = 1e-4  # a share of the largest link; float32 rounds at 1e-7
SCALED = ", once the votes are scaled up"


def batch_leak(prober: Prober) -> Iterator[Finding]:
    """A layer that only inherits a leak from an earlier one is not named."""
    mixed = tuple(torch.cat([given[:1], other[1:]]) for given, other in zip(prober.inputs, prober.noise, strict=True))
    louder = prober.louder()
    # An untrained network hardly tells images apart, so the batch-mates' votes are shaken too.
    batch = prober.plain.survey.flow.batch
    shaken = {node: partial(_shake_mates, scale, batch.get(node)) for node, scale in louder.items()}
    loud = _changes(prober.run(prober.inputs, louder), prober.run(mixed, shaken), slice(1))
    plain = _changes(prober.plain, prober.run(mixed), slice(1)) if loud else {}
    blamed: set[int] = set()
    for number, name in enumerate(loud):
        if (pooling := _pooling(prober.plain, name, blamed)) or not number:
            yield Finding(
                "batch-leak",
                name,
                pooling or prober.site(name),
                "An image's routing depends on the other images in its batch.",
                f"With other batch-mates, the first image's {plain.get(name) or loud[name] + SCALED}.",
                "Keep logits for each image, and take no mean or sum over the batch on the way to them.",
            )


def _shake_mates(scale: Callable[[Tensor], Tensor], batch: Span | None, votes: Tensor) -> Tensor:
    if batch is None:
        return scale(votes)
    factors = 4 * torch.rand(votes.shape, generator=torch.Generator().manual_seed(0)).to(votes)
    factors.view(-1, *batch)[:, 0] = 1
    return scale(votes).clone().mul_(factors)


def _pooling(run: ProbedPass, name: str, blamed: set[int]) -> Site | None:
    """The first reduction over the batch that reaches this layer and was not `blamed` for an earlier one."""
    if name not in run.layers:
        return None
    flow, layer = run.survey.flow, run.layers[name]
    end = layer.squash.output if layer.squash else layer.steps[-1].node
    found = [
        index
        for index, node in enumerate(flow.nodes[: end + 1])
        if node.reduces and node.operands[0] in flow.batch and index not in flow.batch
        if index not in blamed and flow.depends(end, index)
    ]
    blamed.update(found)
    return flow.nodes[found[0]].site if found else None


def carried_state(prober: Prober) -> Iterator[Finding]:
    """Only the first layer that differs is named, since all that follow it do."""
    louder = prober.louder()
    with preserved(prober.model):
        first = prober.go_on(prober.inputs, louder)
        before = _attributes(prober.model)
        prober.go_on(prober.noise, louder)
        after = _attributes(prober.model)
        loud = _changes(first, prober.go_on(prober.inputs, louder))
    if not loud:
        return
    with preserved(prober.model):
        plain = _changes(prober.go_on(prober.inputs), prober.go_on(prober.inputs))
    name = next(iter(loud))
    changed = [key for key, value in after.items() if key not in before or not _same(value, before[key])]
    yield Finding(
        "carried-state",
        name,
        prober.site(name),
        "Routing depends on the calls that came before.",
        f"In a later call with the same images and random numbers, the {plain.get(name) or loud[name] + SCALED}."
        + (f" Changed by each call: {', '.join(changed[:3])}." if changed else ""),
        "Start the logits afresh in every forward pass, in a local variable.",
    )


def _changes(a: ProbedPass, b: ProbedPass, images: slice = slice(None)) -> dict[str, str]:
    found = {name: _change(layer, b.trace[name], images) for name, layer in a.trace.items() if name in b.trace}
    return {name: change for name, change in found.items() if change}


def _change(a: LayerTrace, b: LayerTrace, images: slice) -> str | None:
    """The largest difference in the last links that differ, or else in the activations, in words."""
    pairs = [(f"links of step {step}", x, y) for step, (x, y) in enumerate(zip(a.links, b.links, strict=False), 1)][
        ::-1
    ]
    if a.activations is not None and b.activations is not None:
        pairs.append(("activations", a.activations, b.activations))
    for what, before, after in pairs:
        before, after = before[images].flatten(), after[images].flatten()
        gap = (before - after).abs().nan_to_num()
        if gap.max() > TOLERANCE * before.nan_to_num().abs().max():
            place = (gap >= gap.max() * (1 - 1e-3)).nonzero()[0, 0]
            return f"{what} differ: one is {after[place]:.4g} where it was {before[place]:.4g}"
    return None


def _attributes(model: nn.Module) -> dict[str, Tensor | float]:
    found: dict[str, Tensor | float] = {}
    for name, module in named_modules(model):
        for key, value in {**vars(module), **module._buffers, **module._parameters}.items():
            if isinstance(value, Tensor | int | float):
                found[f"{name}.{key}".lstrip(".")] = value.detach().clone() if isinstance(value, Tensor) else value
    return found


def _same(a: Tensor | float, b: Tensor | float) -> bool:
    return torch.equal(torch.as_tensor(a), torch.as_tensor(b))
