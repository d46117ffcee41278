"""What `check` says of a layer apart from its faults."""

from collections.abc import Iterator

from routelens.analyses.measures import DEAD
from routelens.capture.discover.search import where
from routelens.checks.activity import dead_count
from routelens.checks.prober import ProbedPass, vote_nodes


def describe(run: ProbedPass, name: str) -> str:
    steps, (_, *positions, inputs, outputs) = run.trace[name].iterations, run.trace[name].links[-1].shape
    at = f" at {'×'.join(map(str, positions))} positions" if positions else ""
    return f"{name}: {inputs} inputs, {outputs} outputs{at}, {steps} iteration{'s' * (steps > 1)}"


def notes(run: ProbedPass) -> Iterator[str]:
    yield from (f"A layer was not checked: {problem}." for problem in run.survey.problems)
    for name, layer in run.layers.items():
        if layer.flow.is_learned(layer.steps[0].node):
            yield f"{name} starts from a learned prior, the same for every image."
        if any(step.total and step.total.shifted for step in layer.steps):
            yield f"{name} adds a learned term to its softmax; its links are the softmax, without that term."
        if layer.steps[-1].layout.repeats:
            yield f"{name} repeats each link along the pose; each is counted once."
        if not vote_nodes(layer) and layer.kind != "gate":
            yield f"The votes of {name} were not found, so only its links were checked."
    for name, recorded in run.trace.items():
        if count := dead_count(run, name):
            outputs = recorded.links[-1].shape[-1]
            yield f"{count} of the {outputs} capsules of {name} average {DEAD} or less here; untrained ones often do."
    if lines := dict.fromkeys(where(run.survey.flow.nodes[index].site) for index in run.survey.left_out):
        yield f"Softmaxes that were left out, as they do not route: {', '.join(lines)}."
