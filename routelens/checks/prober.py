"""Runs of one model on chosen inputs, each from the same state and the same random numbers."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from routelens.capture import Trace, capture
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.operations import Site
from routelens.capture.discover.recorder import Key, OpRecorder
from routelens.capture.discover.search import LayerSearch
from routelens.capture.discover.watch import watching
from routelens.capture.hooks import is_foreign, own_layers
from routelens.capture.state import preserved
from routelens.routing import RoutingResult

Inputs = tuple[Tensor, ...]
Changes = Mapping[int, Callable[[Tensor], Tensor]]  # by node of the plain run


@dataclass
class ProbedPass:
    trace: Trace
    survey: LayerSearch = field(default_factory=lambda: LayerSearch([], {}, set()))
    values: dict[int, Tensor] = field(default_factory=dict)  # of every node of the survey

    @property
    def layers(self) -> dict[str, Layer]:
        """Those that were found on the tape: all but our own."""
        return {layer.name: layer for layer in self.survey.layers}


class Prober:
    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        self.own = own_layers(model)
        self.pose_sizes: dict[str, int] = {}
        with ExitStack() as hooks:
            for name, layer in self.own.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._note_pose_size, name)))
            self.plain = self.run(inputs)

    def run(self, inputs: Inputs, changes: Changes | None = None, gradients: bool = False) -> ProbedPass:
        with preserved(self.model):
            return self.go_on(inputs, changes, gradients)

    def go_on(
        self,
        inputs: Inputs,
        changes: Changes | None = None,
        gradients: bool = False,
        training: Iterable[nn.Module] = (),
    ) -> ProbedPass:
        """A run from whatever state the last one left. The caller restores it."""
        self.model.eval()
        for module in training:
            module.train()
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        with (
            torch.set_grad_enabled(gradients),
            capture(self.model) as trace,
            self._taped(ProbedPass(trace), changes) as run,
        ):
            self.model(*(tensor.clone() for tensor in inputs))
        return run

    @cached_property
    def noise(self) -> Inputs:
        """Inputs unlike the given ones, in the same range. Those might be all alike, or all zero."""
        return tuple(map(partial(_unlike, generator=torch.Generator().manual_seed(0)), self.inputs))

    def louder(self, size: float = 1.0) -> Changes:
        """Untrained votes are too short to move the links: scale them up to a root mean square of `size`.

        Each factor is fixed when first used, so that it ties no image to another.
        """
        factors: dict[int, float] = {}

        def scaled(node: int, votes: Tensor) -> Tensor:
            rms = float(votes.double().square().mean().sqrt())
            return votes * factors.setdefault(node, min(size / rms, 1e30) if 0 < rms < size else 1.0)

        return {node: partial(scaled, node) for layer in self.plain.layers.values() for node in vote_nodes(layer)}

    def route(self, name: str, votes: Callable[..., Tensor]) -> tuple[Tensor, RoutingResult]:
        """One of our own layers, on votes of its shape that `votes` makes: torch.zeros or torch.randn."""
        links = self.plain.trace[name].links[-1]
        with preserved(self.own[name]), torch.enable_grad():
            torch.manual_seed(0)
            given = votes(2, *links.shape[-2:], self.pose_sizes[name], device=links.device, requires_grad=True)
            poses = votes(*given.shape[:-2], self.own[name].input_dim, device=links.device)
            return given, self.own[name].route(given, given.new_ones(given.shape[:-2]), poses)

    def site(self, name: str) -> Site:
        """Where a layer makes its last links, or for our own layers, where its router is defined."""
        if name not in self.own:
            return self.plain.survey.flow.nodes[self.plain.layers[name].steps[-1].node].site
        router = self.own[name].routing.router_class
        code = router.score.__code__
        return code.co_filename, code.co_firstlineno

    def _note_pose_size(self, name: str, layer: nn.Module, inputs: object, result: RoutingResult) -> None:
        self.pose_sizes[name] = result.outputs.shape[-1]

    @contextmanager
    def _taped(self, run: ProbedPass, changes: Changes | None) -> Iterator[ProbedPass]:
        if not is_foreign(self.model):
            yield run
            return

        def keep(survey: LayerSearch, tape: OpRecorder) -> None:
            run.survey, run.values = survey, tape.values

        def alter(key: Key, tensor: Tensor) -> Tensor:
            return by_key[key](tensor) if key in by_key else tensor

        by_key = {self.plain.survey.flow.keys[node]: change for node, change in (changes or {}).items()}
        with watching(self.model) as watch:
            watch.readers[keep], watch.alter = True, alter
            try:
                yield run
            finally:
                del watch.readers[keep]
                watch.alter = None


def changeable(layer: Layer, nodes: list[int]) -> set[int]:
    """Where those tensors were first made, so that a change reaches every use of them."""
    return {layer.flow.original(node) for node in nodes} & layer.flow.keys.keys()


def vote_nodes(layer: Layer) -> set[int]:
    return changeable(layer, [step.total.votes for step in layer.steps if step.total])


def _unlike(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not tensor.is_floating_point() or tensor.unique().tolist()[:3] == [0, 1]:  # tokens, bytes or a mask
        return tensor.flip(0) if tensor.ndim < 2 else tensor.flip(0).roll(1, -1)
    low, high = (float(tensor.min()), float(tensor.max())) if tensor.min() < tensor.max() else (0.0, 1.0)
    return (low + (high - low) * torch.rand(tensor.shape, generator=generator)).to(tensor)
