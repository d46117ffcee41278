"""Replacing the links of gates while a pass runs.

A gate's links are known only once its experts have run, too late to choose others. So the module that holds the gate
and its experts is tried out first. Then it runs for real, with its choices and its weights overruled.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from routelens.capture.discover import operations as ops, shares
from routelens.capture.discover.gates import Gate, applied_weights, picks, weights_node
from routelens.capture.discover.layout import Layout
from routelens.capture.discover.numbering import Numbering
from routelens.capture.discover.operations import SHARES
from routelens.capture.discover.recorder import OpRecorder, our_fault
from routelens.capture.discover.source import Site
from routelens.capture.discover.values import ValueStore
from routelens.capture.state import preserved
from routelens.errors import InputError

Call = tuple[str, int]  # a module's name, and how often it had been called before


class GatePlan(NamedTuple):
    """What identifies a gate in a later call of its module."""

    name: str
    scores: tuple[Site, str, int]  # the line and operation that make them, and how often that had run in this call
    shape: torch.Size
    layout: Layout
    products: frozenset[Site]
    weights: frozenset[tuple[Site, str]]
    chooses: bool  # by indices; otherwise an expert runs if its weight is not 0


Ruling = tuple[GatePlan, Tensor, Tensor]  # the arguments of an Overruler


def plan_gates(gates: list[Gate], calls: dict[Call, range]) -> dict[Call, list[GatePlan]]:
    """The gates' plans, by the module call that must be tried out. `calls` gives the nodes of each call."""
    around = [
        min(
            (call for call, made in calls.items() if gate.scores in made and max(gate.paths) in made),
            key=lambda call: len(calls[call]),
        )
        for gate in gates
    ]
    plans: dict[Call, list[GatePlan]] = {}
    for gate in gates:
        call = max((each for each in around if gate.scores in calls[each]), key=lambda call: len(calls[call]))
        nodes, scores = gate.graph.nodes, gate.graph.nodes[gate.scores]
        count = sum((x.site, x.name) == (scores.site, scores.name) for x in nodes[calls[call].start : gate.scores + 1])
        weights = [nodes[weights_node(nodes, path)] for path in gate.paths.values()]
        weights += [] if gate.dense_weights is None else [nodes[gate.dense_weights]]
        products = frozenset(nodes[each].site for each in gate.paths)
        plan = GatePlan(
            gate.name,
            (scores.site, scores.name, count),
            scores.shape,
            gate.layout,
            products,
            frozenset((x.site, x.name) for x in weights),
            gate.dense_weights is None,
        )
        plans.setdefault(call, []).append(plan)
    return plans


class Overruler:
    """Makes a gate apply the weights `after` in place of `before`, in one call. Both have the shape of its scores."""

    def __init__(self, plan: GatePlan, before: Tensor, after: Tensor) -> None:
        self.plan = plan
        self.before, self.after = (nn.functional.pad(each.flatten(), (1, 0)) for each in (before, after))
        self.numbering: Numbering | None = None
        self.seen = 0
        self.taken: dict[torch.Size, Tensor] = {}  # by the shape of the scores, what earlier choices picked
        self.reached = torch.zeros_like(self.after, dtype=torch.bool)
        self.picked: list[Tensor] = []  # the numbers of the scores that the choices picked

    def __call__(self, recorder: OpRecorder, index: int, results: list[Tensor]) -> list[Tensor]:
        node = recorder.nodes[index]
        if self.numbering is None:
            self.seen += (node.site, node.name) == self.plan.scores[:2]
            if self.seen == self.plan.scores[2]:
                self.numbering = Numbering(recorder.nodes, recorder.current_values, index, results[0].device)
                _require_shape(self.plan, node)
            return results
        if self.plan.chooses and node.name in ops.CHOICES and self.numbering.covers(node.operands[0]):
            results = self._chosen(recorder, index, results)
        elif self.plan.chooses and node.name in ops.GATHERS and node.flags & SHARES:
            results = [results[0].nan_to_num(torch.nan, torch.inf, 1.0)]  # an expert that the model had ruled out
        if node.flags & SHARES and (node.site, node.name) in self.plan.weights and self.numbering.covers(index):
            recorder.operands.update(enumerate(results, index))
            results = [self._weights(self.numbering.of(index), results[0]), *results[1:]]
        return results

    def _weights(self, numbers: Tensor, weights: Tensor) -> Tensor:
        # Where the model has zeroed a weight after its choice, as at an expert's capacity, that stands.
        replaced = (numbers > 0) & (weights != 0) if self.plan.chooses else numbers > 0
        self.reached[numbers] = True
        return torch.where(replaced, self.after[numbers].to(weights.dtype), weights)

    def _chosen(self, recorder: OpRecorder, index: int, results: list[Tensor]) -> list[Tensor]:
        node, scores = recorder.nodes[index], recorder.operands[recorder.nodes[index].operands[0]]
        axis = ops.axis_of(node, scores.ndim)
        if axis is None or self.numbering is None or 2 * scores.numel() <= self.plan.shape.numel():
            return results  # it does not choose among all the scores
        natural = results[-1] if results[-1].ndim == scores.ndim else results[-1].unsqueeze(axis)
        numbers = self.numbering.of(node.operands[0])
        wanted, used = self.after.detach()[numbers].abs(), self.before[numbers] != 0
        # A choice among scores that were masked since an earlier one picks the next in rank.
        masked = any(picks(recorder.nodes, x) for x in shares.path_to(recorder.nodes, node.operands[0])[1:])
        taken = self.taken.get(scores.shape) if masked and natural.shape[axis] == 1 else None
        rank = torch.where(
            wanted > 0, 2 + wanted.float(), torch.zeros_like(scores, dtype=torch.float32).scatter(axis, natural, 1.0)
        )
        rank = rank if taken is None else rank.masked_fill(taken, -1.0)
        forced = rank.topk(natural.shape[axis], axis).indices
        indices = torch.where(((wanted > 0) & ~used).any(axis, keepdim=True), forced, natural)
        self.taken[scores.shape] = (torch.zeros_like(used) if taken is None else taken).scatter(axis, indices, True)
        self.picked.append(numbers.gather(axis, indices))
        if len(results) == 1:
            return [indices.view_as(results[0])]
        # An expert that the model had ruled out gets a usable score. Its weight is replaced later anyway.
        values = scores.gather(axis, indices)
        ruled_out = ((values == 0) | values.isinf()) & (indices != natural)
        values = torch.where(ruled_out, scores.amax(axis, keepdim=True), values)
        return [values.view_as(results[0]), indices.view_as(results[1])]


def _require_shape(plan: GatePlan, scores: ops.Node) -> None:
    if scores.shape != plan.shape:
        raise InputError(f"the links of {plan.name} cannot be replaced: its number of tokens changes from pass to pass")


class GateEditor:
    """Replaces the links of gates in one pass. It wraps the `forward` of each module that holds gates."""

    def __init__(self, plans: dict[Call, list[GatePlan]], edit: Callable[[str, int, Tensor], Tensor]) -> None:
        self.plans, self.edit = plans, edit
        self.active: list[Overruler] = []
        self.calls: dict[str, int] = {}

    def __call__(self, recorder: OpRecorder, index: int, results: list[Tensor]) -> list[Tensor]:
        for overruler in self.active:
            results = overruler(recorder, index, results)
        return results

    def run(
        self, recorder: OpRecorder, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if recorder.paused:  # a module around this one is being tried out
            return forward(*args, **kwargs)
        self.calls[name] = self.calls.get(name, -1) + 1
        if (name, self.calls[name]) not in self.plans:
            return forward(*args, **kwargs)
        rulings: list[Ruling] = []
        with recorder.pausing():
            for plan in self.plans[name, self.calls[name]]:
                before = self._tried(plan, rulings, module, forward, (args, kwargs))
                links = plan.layout.read(before)
                replaced = self.edit(plan.name, 0, given := links.clone())
                # Links that are as they were leave the gate alone, unless a gradient must reach them.
                if not torch.equal(replaced, links) or (replaced.requires_grad and replaced is not given):
                    rulings.append((plan, before.detach(), plan.layout.write(before, replaced)))
            self.active = overrulers = [Overruler(*each) for each in rulings]
        try:
            output = forward(*args, **kwargs)
        finally:
            self.active = []
        with recorder.pausing():
            for each in overrulers:
                _require_room(each)
        return output

    def _tried(self, plan: GatePlan, rulings: list[Ruling], module: nn.Module, forward: Any, given: Any) -> Tensor:
        """Run the module as a trial, and return the weights that a gate applies once earlier gates are overruled."""
        self.active = [Overruler(*each) for each in rulings]
        recorder = OpRecorder(module, ValueStore(everything=torch.is_grad_enabled()), self)
        args, kwargs = recorder.note_inputs(copied(given, module))
        with preserved(module), recorder:
            forward(*args, **kwargs)
        nodes = recorder.nodes
        scores = next((index for index, key in recorder.keys.items() if key == plan.scores), None)
        paths = (path for index, path in shares.weighed_paths(nodes).items() if nodes[index].site in plan.products)
        weights = [weights_node(nodes, path) for path in paths if path[0] == scores]
        if scores is None or not weights:
            raise InputError(f"the links of {plan.name} cannot be replaced: it does not run in every pass")
        _require_shape(plan, nodes[scores])
        with our_fault():
            numbering = Numbering(nodes, recorder.values, scores, recorder.values[weights[0]].device)
            return applied_weights(numbering, weights)


def _require_room(overruler: Overruler) -> None:
    """Refuse an edit that asks for experts that the gate cannot choose. Tokens dropped at capacity are allowed."""
    plan = overruler.plan
    reached = overruler.reached.clone()
    for taken in overruler.picked:
        reached[taken] = True
    if ((overruler.after != 0) & ~reached).any():
        most = int(plan.layout.read(overruler.before[1:]).count_nonzero(-1).max())
        reason = f"it runs at most {most} for a token" if overruler.picked else "it does not choose them by its scores"
        raise InputError(f"an edit of {plan.name} gave links to experts that the gate cannot run: {reason}")


class _Cloning(TorchFunctionMode):
    """Torch refuses a deep copy of a tensor that has a gradient history. A clone keeps that history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copied(arguments: Any, model: nn.Module) -> Any:
    """A copy of the `arguments` for a trial run, since a model may change them, as it does a cache of keys."""
    shared = {id(each): each for each in (*model.modules(), *model.parameters())}
    with _Cloning():
        return deepcopy(arguments, shared)
