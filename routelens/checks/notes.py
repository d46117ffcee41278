"""What `check` says of a layer apart from its faults."""

from collections.abc import Iterator

from routelens.analyses.measures import DEAD
from routelens.capture.discover.advice import problems
from routelens.capture.discover.layer import Layer
from routelens.checks.activity import dead_count, is_uniform
from routelens.checks.finding import Finding
from routelens.checks.isolation import is_one_graph, shares_capacity
from routelens.checks.prober import ProbedPass, Prober, vote_nodes


def describe_layer(run: ProbedPass, name: str) -> str:
    layer = run.trace[name]
    steps, (_, *positions, inputs, outputs) = layer.iterations, layer.links[-1].shape
    if layer.kind == "experts":
        return (
            f"{name}: {inputs} tokens, {outputs} experts, at most {layer.links[0].count_nonzero(-1).max()} for "
            "each token"
        )
    at = f" at {'×'.join(map(str, positions))} positions" if positions else ""
    sides = f"{inputs} tokens, {outputs} slots" if layer.kind == "slots" else f"{inputs} inputs, {outputs} outputs"
    return f"{name}: {sides}{at}, {steps} iteration{'s' * (steps > 1)}"


def notes(prober: Prober, findings: list[Finding]) -> Iterator[str]:
    run = prober.plain
    yield from (f"A layer was not checked: {problem}." for problem in problems(run.search))
    for layer in run.layers.values():
        yield from _of_code(run, layer)
    idle = {each.layer for each in findings if each.kind == "no-routing"}
    for name, recorded in run.trace.items():
        if name not in idle and is_uniform(
            recorded.links if recorded.probabilities is None else [recorded.probabilities]
        ):
            yield f"With these weights {name} treats all its outputs alike, though other weights could change that."
        if count := dead_count(run, name):
            outputs = recorded.links[-1].shape[-1]
            yield (
                f"{count} of the {outputs} capsules of {name} have a mean activation of {DEAD} or less here. That is "
                "common before training."
            )
        real = slice(None) if recorded.padding is None else ~recorded.padding
        if name in run.gates and (dropped := float((~recorded.links[0].any(-1))[real].float().mean())):
            yield f"{name} gives {dropped:.0%} of the tokens to no expert: they are masked, or over capacity."
        if name in run.gates and run.gates[name].chooses_tokens:
            yield f"In {name} the experts choose among the tokens, so its weights may be normalised over either."
        if is_one_graph(run, name):
            yield f"The rows of the input act on each other in {name}, as a graph's nodes do; that is not a batch leak."
    if gate := shares_capacity(prober):
        yield (
            f"In {gate}, which experts a token gets depends on the rest of its batch, as it does when experts have a "
            "limited capacity."
        )
    if lines := dict.fromkeys(str(run.search.graph.nodes[index].site) for index in run.search.left_out):
        yield f"Softmaxes that were left out, as they do not route: {', '.join(lines)}."


def _of_code(run: ProbedPass, layer: Layer) -> Iterator[str]:
    name, last = layer.name, layer.steps[-1]
    if layer.graph.is_learned(layer.start):
        yield f"{name} starts from a learned prior, the same for every example."
    if layer.steps[0].unweighted:
        yield f"{name} starts with a plain sum of its votes, which counts as a step with uniform links."
    if last.total and last.total.changed:
        yield (
            f"{name} scales or shifts its links before they weigh the sum, as by a bias, an activation or a mean "
            "over the inputs. The links are recorded before that."
        )
    if last.layout.repeats:
        yield f"{name} repeats each link along the pose; each is counted once."
    if not vote_nodes(run, layer):
        yield f"The votes of {name} were not found, so only its links were checked."
