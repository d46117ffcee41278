"""Finds the routed layers of a recorded pass, going back from each product that some weights go into."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from routelens.capture.discover import links, operations as ops, shares
from routelens.capture.discover.gates import Gate, Paths, find_gate
from routelens.capture.discover.graph import OpGraph, Unreadable, span_of
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.marks import marked_layers
from routelens.capture.discover.operations import NORMALISED, Node
from routelens.capture.discover.source import Site
from routelens.capture.discover.squashes import find_squashes, squash_of
from routelens.capture.discover.steps import Step, has_own_weights, routing_step, unweighted_step

# The lines where a module multiplies by its links, and the outputs' axis there, counted from the end.
Entries = dict[tuple[str | None, Site], int]
SQUASHED = "this sum is squashed in a loop, but its links were not recognised"
ONE_BY_ONE = "they are made for one example at a time"


class LayerSearch:
    """The routed layers of one pass. `entries` is added to, and serves the model's later passes."""

    def __init__(self, nodes: list[Node], entries: Entries, skipped: set[str]) -> None:
        self.graph = graph = OpGraph(nodes)
        self.problems: dict[int, str] = {}  # by node: why what seems to route there cannot be read
        self.gates: list[Gate] = []
        self.layers = marked_layers(graph)
        self._skipped = skipped | {layer.owner for layer in self.layers}
        self._owners: dict[int, str] = {}  # of each step's links

        by_scores: dict[int, Paths] = defaultdict(dict)
        for index, path in shares.weighed_paths(nodes).items():
            if not any(nodes[x].name == "mark" or nodes[x].owner in self._skipped for x in path):
                by_scores[path[0]][index] = path
        steps = [step for scores, paths in by_scores.items() for step in self._steps_or_gate(scores, paths)]
        steps = self._one_for_each_sum(steps)
        steps += self._openings(entries, steps)
        self.layers += filter(self._routes, self._grouped(sorted(steps, key=lambda step: step.node)))
        self.squashes = find_squashes(graph) if self.layers else []
        for layer in self.layers:
            self._complete(layer)
        self._refuse_loops_over_examples()
        self.layers.sort(key=lambda layer: layer.start)
        self._name_all()
        self._look_for_lost_loops()

    @property
    def found(self) -> list[Layer | Gate]:
        """The layers and gates, in running order."""
        return sorted([*self.layers, *self.gates], key=lambda each: each.start)

    @property
    def left_out(self) -> list[int]:
        """The softmaxes that do not route."""
        nodes = self.graph.nodes
        used = [*(step.node for layer in self.layers for step in layer.weighted), *self.problems]
        for index in used:  # links may be made of several softmaxes
            sources = () if nodes[index].name in ops.SOFTMAXES else nodes[index].operands
            used += [each for each in sources if nodes[each].flags & NORMALISED and each not in used]
        scores = {gate.scores for gate in self.gates}
        return [
            index
            for index, node in enumerate(nodes)
            if node.name in ops.SOFTMAXES and node.owner not in self._skipped and index not in used
            if shares.path_to(nodes, index)[0] not in scores
        ]

    def _steps_or_gate(self, scores: int, paths: Paths) -> list[Step]:
        """The routing steps that start at `scores`. If the weights are a gate's instead, it is added to `gates`.

        Weights that share out each input among the outputs of a sum are links, even if they look like a gate's.
        """
        graph = self.graph
        gate = find_gate(graph, scores, paths)
        steps, problems = self._steps(paths) if gate is None or len(gate.paths) == 1 else ([], {})
        steps = [step for step in steps if not (gate and self._takes_tokens_for_outputs(step, gate))]
        if gate is None or any(step.is_sound and step.roles and step.roles.inputs for step in steps):
            self.problems |= problems
            return steps
        self.gates.append(gate)
        return []

    def _takes_tokens_for_outputs(self, step: Step, gate: Gate) -> bool:
        """Whether `step` mistakes the gate's tokens for output capsules, which would have their own weights."""
        assert step.total is not None and step.roles is not None
        is_by_output = has_own_weights(self.graph, step.total, step.roles.outputs)
        return step.total.votes_differ and not is_by_output and step.layout.axes[-2] == (gate.experts,)

    def _steps(self, paths: Paths) -> tuple[list[Step], dict[int, str]]:
        graph = self.graph
        options: dict[int, tuple[links.Candidate, ...]] = {}
        for path in paths.values():
            found = links.candidates(graph, path)
            options[found[-1].node] = max(found, options.get(found[-1].node, found), key=lambda each: each[0].node)
            owner = next(filter(None, (graph.nodes[x].owner for x in path[::-1] if x <= found[-1].node)), "")
            self._owners |= {each.node: owner for each in found}
        steps: list[Step] = []
        problems: dict[int, str] = {}
        for node, found in options.items():
            # A constant is links only if it is normalised as links are, or takes their place: see `_openings`.
            constant = graph.nodes[shares.origin_of(graph.nodes, shares.path_to(graph.nodes, node))].name == "constant"
            try:
                step = None if constant and not found[-1].axis else links.step_of(graph, found)
            except Unreadable as reason:
                problems |= {node: str(reason)} if found[-1].axis and not constant else {}
            else:
                steps += [step] if step and (step.is_sound or not constant) else []
        return steps, problems

    def _one_for_each_sum(self, steps: list[Step]) -> list[Step]:
        """Keep one step for each sum. Normalised links come first, since activations can look like links too."""
        graph, kept = self.graph, []
        sums: set[int] = set()
        summed_by_votes: dict[int, tuple[int, ...]] = {}
        for step in sorted(steps, key=lambda each: (not each.is_normalised, each.node)):
            assert step.total is not None
            shape = summed_by_votes.setdefault(graph.original(step.total.votes), step.layout.shape[-2:])
            from_a_sum = not sums.isdisjoint(shares.path_to(graph.nodes, step.node))
            if step.total.node not in sums and (
                step.is_normalised or (shape == step.layout.shape[-2:] and not from_a_sum)
            ):
                sums.add(step.total.node)
                kept.append(step)
        return kept

    def _openings(self, entries: Entries, steps: list[Step]) -> list[Step]:
        """The first steps whose links are a constant, which is known by entering where the later links do."""
        graph = self.graph
        found: list[Step] = []
        for step in steps:
            assert step.total is not None and step.roles is not None
            (product, strides), stride = step.total.entry, step.roles.outputs[-1].link_stride
            if stride in strides:
                entries[self._owners[step.node], graph.nodes[product].site] = strides.index(stride) - len(strides)
        for index, node in enumerate(graph.nodes):
            axis = entries.get((node.owner, node.site)) if node.name == "constant" else None
            if axis is None or -axis > len(node.shape):
                continue
            own = [step for step in steps if self._owners[step.node] == node.owner]
            later = min((step for step in own if step.node > index), key=lambda step: step.node, default=None)
            begun = any(x.node < index and (later is None or x.shares_votes_with(graph, later)) for x in own)
            if not begun and (later is None or graph.is_data(later.node)):
                with suppress(Unreadable):
                    found += filter(None, [routing_step(graph, index, span_of(node.shape, axis % len(node.shape)))])
                self._owners[index] = node.owner or ""
        return found

    def _grouped(self, steps: list[Step]) -> list[Layer]:
        layers: list[Layer] = []
        for step in steps:
            fitting = [each for each in reversed(layers) if self._continues(each, step)]
            layer = max(fitting, key=lambda each: each.steps[-1].shares_votes_with(self.graph, step), default=None)
            if layer is None:
                layers.append(layer := Layer(self.graph, self._owners[step.node], []))
            layer.steps.append(step)
        return layers

    def _continues(self, layer: Layer, step: Step) -> bool:
        """Whether `step` is the next iteration of `layer`, with the same module and vote weights."""
        graph, last = self.graph, layer.steps[-1]
        assert last.total is not None and step.total is not None
        everywhere_alike = not any(span.stride for axis in last.layout.axes[1:-2] for span in axis)
        compared = slice(-2 if everywhere_alike else 0, None)
        if layer.owner != self._owners[step.node] or last.layout.shape[compared] != step.layout.shape[compared]:
            return False
        if last.shares_votes_with(graph, step):  # a loop that forgets to update its logits still iterates
            return True
        makers = {graph.latest_parameters(each.product, each.weights) for each in (last.total, step.total)}
        return graph.depends(step.node, last.node) and len(makers) == 1

    def _routes(self, layer: Layer) -> bool:
        """Whether `layer` really routes. A single softmax over the inputs is usually just attention pooling."""
        graph, first = self.graph, layer.steps[0]
        assert first.roles is not None and first.total is not None
        if graph.nodes[first.total.node].name in ops.PRODUCTS and len(layer.steps) == 1:
            return False  # a lone product that is added to something is a gated residual
        as_capsules = not graph.is_data(first.node) or has_own_weights(graph, first.total, first.roles.inputs)
        path = shares.path_to(graph.nodes, first.node)
        by_softmax = first.normaliser and any(graph.nodes[x].name in shares.EXPONENTIALS for x in path)
        if by_softmax or graph.nodes[first.node].name == "constant" or (first.masked and first.is_sound):
            return "outputs" in first.roles.normalised or len(layer.steps) > 1 or as_capsules
        # Other kinds of weights are everywhere, so they must do more to count as links.
        loops = len(layer.steps) > 1 and graph.depends(layer.steps[-1].node, first.total.node)
        own_votes = first.total.votes_differ and has_own_weights(graph, first.total, first.roles.outputs)
        return (loops and (first.total.votes_differ or first.is_sound)) or (
            own_votes and (as_capsules or first.is_sound)
        )

    def _complete(self, layer: Layer) -> None:
        positions = layer.layout.shape[1:-2]
        for step in layer.steps:
            if step.layout.shape[1:-2] != positions:
                step.layout = step.layout.at_positions(positions)
        if total := layer.steps[-1].total:
            layer.squash = squash_of(self.graph, self.squashes, total.node)
        if not layer.marked and (plain := unweighted_step(self.graph, layer.steps[0])):
            layer.steps.insert(0, plain)

    def _refuse_loops_over_examples(self) -> None:
        """Set aside layers that run once for each example. Otherwise, a layer without a batch axis routes one graph."""
        size = self.graph.batch_size
        lone = [layer for layer in self.layers if layer.layout.shape[0] != size and not layer.marked]
        for earlier, later in pairwise(lone):
            again = earlier.owner == later.owner and not self.graph.depends(later.start, earlier.steps[-1].node)
            if again and sum(each.owner == later.owner for each in lone) % size == 0:
                self.problems[earlier.weighted[0].node] = ONE_BY_ONE
                self.layers = [each for each in self.layers if each.owner != later.owner]

    def _name_all(self) -> None:
        seen: Counter[str] = Counter()
        for each in self.found:
            name = each.name or each.owner or "layer"
            seen[name] += 1
            each.name = name if seen[name] == 1 else f"{name}#{seen[name]}"

    def _look_for_lost_loops(self) -> None:
        """Note in `problems` any loop that looks like routing, but whose links or sum were not recognised."""
        graph = self.graph
        for earlier, later in self._repeated([(index, index) for index in self.left_out]):
            if not graph.is_data(earlier):
                self.problems[later] = "they are made in a loop, but no sum weighted by them was recognised"
        totals = [step.total for layer in self.layers for step in layer.steps if step.total]
        links = {step.node for layer in self.layers for step in layer.steps} | {total.weights for total in totals}
        lines = {(graph.nodes[total.product].site, graph.nodes[total.product].name) for total in totals}
        for node in graph.nodes if lines and not self._skipped else ():
            sources = (each for operand in node.operands for each in shares.path_to(graph.nodes, operand))
            if (node.site, node.name) in lines and links.isdisjoint(sources):
                weights = graph.original(min(node.operands, key=graph.size))
                self.problems[weights] = "they weigh votes as those of other steps do, but were not recognised"
        known = {squash_of(graph, self.squashes, total.node) for total in totals}
        known |= {each for each in self.squashes if each.output in links}  # an L1 norm may make the links
        whole = not self._skipped and not any(factor.is_looped for total in totals for factor in total.factors)
        unknown = [(each.norm, each.vectors) for each in self.squashes if each not in known and whole]
        for earlier, later in self._repeated(unknown):
            if graph.latest_parameters(earlier) and graph.latest_parameters(earlier) == graph.latest_parameters(
                later
            ):  # no new weights in between
                self.problems[later] = SQUASHED

    def _repeated(self, calls: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Among (call, subject) pairs, find lines that run again on their own result, and yield both subjects."""
        latest: dict[Site, int] = {}
        for call, subject in calls:
            earlier = latest.get(site := self.graph.nodes[call].site)
            if earlier is not None and self.graph.depends(subject, earlier):
                yield earlier, subject
            latest[site] = subject
