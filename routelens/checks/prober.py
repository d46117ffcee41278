"""Runs of one model on chosen inputs, each from the same state and the same random numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from routelens.capture import Trace, capture
from routelens.capture.discover.gates import Gate, weights_node
from routelens.capture.discover.graph import Span
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.recorder import Key, OpRecorder, is_binary
from routelens.capture.discover.search import LayerSearch
from routelens.capture.discover.source import Site
from routelens.capture.discover.watch import Reader, watching
from routelens.capture.hooks import is_foreign, own_layers
from routelens.capture.state import own_randomness, preserved
from routelens.devices import in_float64
from routelens.errors import InputError, JobError, first_line
from routelens.routing import RoutingResult

Inputs = tuple[Tensor, ...]
Changes = Mapping[int, Callable[[Tensor], Tensor]]  # by node of the plain run


class TrialFailed(InputError):
    """The model ran on the inputs that it was given, but not on those that a check made."""


@dataclass
class ProbedPass:
    trace: Trace
    search: LayerSearch = field(default_factory=lambda: LayerSearch([], {}, set()))
    values: Mapping[int, Tensor] = field(default_factory=dict)  # of every node, unless there are only gates
    keys: dict[int, Key] = field(default_factory=dict)

    @property
    def layers(self) -> dict[str, Layer]:
        """The layers of capsules and slots that were found in the model's code: all but our own."""
        return {layer.name: layer for layer in self.search.layers}

    @property
    def gates(self) -> dict[str, Gate]:
        return {gate.name: gate for gate in self.search.gates}


class Prober:
    """Runs a model for the checks.

    `plain` is the run on the given inputs, and `loud` the same with the votes scaled up. `in_other_batch` keeps only
    the first example of the batch, and `again` repeats `loud` straight after that. A model with only gates may be
    large, so it is run only three times and few of its tensors are kept.
    """

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        self.own = own_layers(model)
        self.pose_sizes: dict[str, int] = {}
        self.everything = False
        with ExitStack() as hooks:
            for name, layer in self.own.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._note_pose_size, name)))
            self.plain = self.run(inputs)
        if self.plain.layers or not all(each.links[-1].isfinite().all() for each in self.plain.trace.values()):
            self.everything = True
            self.plain = self.run(inputs)

        # The first example runs in another batch, and then the given batch runs again without a reset in between.
        self.mixed = tuple(torch.cat([given[:1], other[1:]]) for given, other in zip(inputs, self.noise, strict=True))
        louder = self.louder()
        self.loud = self.run(inputs, louder) if louder else self.plain
        # An untrained network hardly tells examples apart, so the other examples' votes are perturbed too.
        batch = self.plain.search.graph.batch
        shaken = {node: partial(_perturb_other_examples, scale, batch.get(node)) for node, scale in louder.items()}
        self.gate_values: dict[int, Tensor] = {}  # the scores and weights of the run `again`, with their gradients
        with preserved(model):
            self.in_other_batch = self.run_without_restoring(self.mixed, shaken)
            with self._gradients_of_gates() as kept:
                self.again = self.run_without_restoring(inputs, {**louder, **kept}, gradients=bool(kept))

    def run(self, inputs: Inputs, changes: Changes | None = None, gradients: bool = False) -> ProbedPass:
        with preserved(self.model):
            return self.run_without_restoring(inputs, changes, gradients)

    def run_without_restoring(
        self,
        inputs: Inputs,
        changes: Changes | None = None,
        gradients: bool = False,
        training: Iterable[nn.Module] = (),
    ) -> ProbedPass:
        """Run the model in whatever state the last run left it. The caller must restore that state."""
        self.model.eval()
        for module in training:
            module.train()
        with (
            own_randomness([self.inputs[0].device], 0),
            torch.set_grad_enabled(gradients),
            capture(self.model) as trace,
            self._recorded(ProbedPass(trace), changes) as run,
        ):
            try:
                self.model(*(tensor.clone() for tensor in inputs))
            except (InputError, JobError):
                raise
            except Exception as error:
                if inputs is self.inputs and not changes:
                    raise
                raise TrialFailed(f"the model fails on the altered inputs of a trial ({first_line(error)})") from error
        return run

    @cached_property
    def noise(self) -> Inputs:
        """Inputs unlike the given ones, in the same range. Those might be all alike, or all zero."""
        # Further inputs may have to be masks, rotations or lengths, so they are only handed to other examples.
        return _unlike(self.inputs[0]), *(each if is_binary(each) else each.flip(0) for each in self.inputs[1:])

    @contextmanager
    def _gradients_of_gates(self) -> Iterator[Changes]:
        """Yield the changes that fill `gate_values`. To save memory, autograd keeps no tensor larger than a gate's."""

        def kept(node: int, is_scores: bool, tensor: Tensor) -> Tensor:
            self.gate_values[node] = tensor.detach().requires_grad_() if is_scores else tensor
            return self.gate_values[node].clone() if is_scores else tensor

        gates, graph = self.plain.search.gates, self.plain.search.graph
        paths = [path for gate in gates for path in gate.paths.values()]
        changes = {node: partial(kept, node, False) for node in (weights_node(graph.nodes, path) for path in paths)}
        changes |= {gate.scores: partial(kept, gate.scores, True) for gate in gates}
        largest = 2 * max((graph.size(node) for path in paths for node in path), default=0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.detach() if x.numel() <= largest else None, lambda x: x
        ):
            yield {node: change for node, change in changes.items() if node in self.plain.keys}

    def louder(self, size: float = 1.0) -> Changes:
        """Changes that scale the votes up to a root mean square of `size`, since untrained ones hardly move the links.

        Each factor is fixed when it is first used, so that it does not make one example depend on another.
        """
        factors: dict[int, float] = {}

        def scaled(node: int, votes: Tensor) -> Tensor:
            rms = float(in_float64(votes).square().mean().sqrt())
            return votes * factors.setdefault(node, min(size / rms, 1e30) if 0 < rms < size else 1.0)

        votes = (node for layer in self.plain.layers.values() for node in vote_nodes(self.plain, layer))
        return {node: partial(scaled, node) for node in votes}

    def route(self, name: str, votes: Callable[..., Tensor]) -> tuple[Tensor, RoutingResult]:
        """Run one of our own layers on made-up votes. `votes` makes them, and is torch.zeros or torch.randn."""
        links = self.plain.trace[name].links[-1]
        with preserved(self.own[name]), torch.enable_grad():
            torch.manual_seed(0)
            given = votes(2, *links.shape[-2:], self.pose_sizes[name], device=links.device, requires_grad=True)
            poses = votes(*given.shape[:-2], self.own[name].input_dim, device=links.device)
            return given, self.own[name].route(given, given.new_ones(given.shape[:-2]), poses)

    def site(self, name: str) -> Site:
        """Where a layer makes its last links, or for our own layers, where its router is defined."""
        if gate := self.plain.gates.get(name):
            return gate.graph.nodes[gate.start].site
        if layer := self.plain.layers.get(name):
            return layer.graph.nodes[layer.steps[-1].normaliser or layer.steps[-1].node].site
        router = self.own[name].routing.router_class
        code = router.score.__code__
        return Site(code.co_filename, code.co_firstlineno)

    def _note_pose_size(self, name: str, layer: nn.Module, inputs: object, result: RoutingResult) -> None:
        self.pose_sizes[name] = result.outputs.shape[-1]

    @contextmanager
    def _recorded(self, run: ProbedPass, changes: Changes | None) -> Iterator[ProbedPass]:
        if not is_foreign(self.model):
            yield run
            return

        def keep(search: LayerSearch, recorder: OpRecorder) -> None:
            run.search, run.values, run.keys = search, recorder.values, recorder.keys

        def alter(recorder: OpRecorder, first: int, results: list[Tensor]) -> list[Tensor]:
            return [by_key.get(recorder.keys[index], lambda x: x)(each) for index, each in enumerate(results, first)]

        by_key = {self.plain.keys[node]: change for node, change in (changes or {}).items()}
        with watching(self.model) as watch:
            watch.readers.append(reader := Reader(keep, everything=self.everything))
            watch.alter = alter
            try:
                yield run
            finally:
                watch.readers.remove(reader)
                watch.alter = None


def original_nodes(run: ProbedPass, nodes: list[int]) -> set[int]:
    """The nodes at which those tensors were first made, so that a change there reaches every use of them."""
    return {run.search.graph.original(node) for node in nodes} & run.keys.keys()


def vote_nodes(run: ProbedPass, layer: Layer) -> set[int]:
    return original_nodes(run, [step.total.votes for step in layer.steps if step.total])


def random_like(like: Tensor, seed: int = 0) -> Tensor:
    """Random numbers from 0 to 1, the same on every device."""
    return torch.rand(like.shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu").to(like)


def _perturb_other_examples(scale: Callable[[Tensor], Tensor], batch: Span | None, votes: Tensor) -> Tensor:
    if batch is None:
        return scale(votes)
    factors = 4 * random_like(votes)
    factors.view(-1, *batch)[:, 0] = 1
    return scale(votes).clone().mul_(factors)


def _unlike(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or (is_binary(tensor) and tensor.min() < tensor.max()):  # tokens or bytes
        return tensor.flip(0) if tensor.ndim < 2 else tensor.flip(0).roll(1, -1)
    low, high = (float(tensor.min()), float(tensor.max())) if tensor.min() < tensor.max() else (0.0, 1.0)
    noise = low + (high - low) * random_like(tensor)
    # In a table of features, a column of whole numbers may hold categories.
    whole = (tensor == tensor.round()).all(0) & (tensor != tensor[0]).any(0) & (tensor.ndim == 2)
    return torch.where(whole, tensor.flip(0), noise)
