"""Checks that an example's routing depends neither on the other examples in its batch nor on earlier calls."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from routelens.capture import LayerTrace
from routelens.capture.discover import operations as ops
from routelens.capture.discover.graph import OpGraph, place, span_of
from routelens.capture.discover.layer import Layer
from routelens.capture.discover.values import storage_of
from routelens.capture.state import preserved
from routelens.checks.finding import Finding
from routelens.checks.patches import not_in_place
from routelens.checks.prober import ProbedPass, Prober
from routelens.models.wrapping import named_modules

TOLERANCE = 1e-4  # a share of the largest link; float32 rounds at 1e-7
HALF_TOLERANCE = 5e-2  # for weights of 16 bits, which round at 4e-3 in every layer
SCALED = ", once the votes are scaled up"


def batch_leak(prober: Prober) -> Iterator[Finding]:
    """Find layers in which one example depends on others. A layer that only inherits a leak is not named."""
    loud = _changes(prober, prober.loud, prober.in_other_batch, slice(1))
    loud = {name: change for name, change in loud.items() if not is_one_graph(prober.plain, name)}
    if not loud or shares_capacity(prober):
        return
    plain = _changes(prober, prober.plain, prober.run(prober.mixed), slice(1))
    blamed: set[int] = set()
    for number, name in enumerate(loud):
        if (pooling := _pooling(prober.plain, name, blamed)) or not number:
            fix = (
                "Leave out this step across the batch. If the logits start with one row for all examples, give them "
                "one for each, and do not copy the links along the batch."
            )
            if pooling and "batch_norm" in pooling.name:
                fix = "Let the batch norm use running statistics in evaluation mode, or use a layer norm."
            elif pooling and pooling.name in ops.SOFTMAXES:
                fix = "Take this softmax over the outputs or experts, and not over the axis that holds the batch."
            yield Finding(
                "batch-leak",
                name,
                pooling.site if pooling else prober.site(name),
                "An example's routing depends on the other examples in its batch.",
                "When the rest of the batch is replaced, the first example's "
                f"{plain.get(name) or loud[name] + SCALED}.",
                fix,
            )


def is_one_graph(run: ProbedPass, name: str) -> bool:
    """Whether the rows of the input are the nodes of a graph, or the tokens of one text, and not examples."""
    graph = run.search.graph
    if (found := run.layers.get(name) or run.gates.get(name)) is None:
        return False
    end = found.steps[-1].node if isinstance(found, Layer) else found.scores
    reads = ((n, *x.operands) for n, x in enumerate(graph.nodes[:end]) if x.name in ("getitem", "index_select"))
    by_edges = (
        index
        for index, rows, edges in (each for each in reads if len(each) == 3)
        if graph.nodes[rows].flags & ops.CONTINUOUS and not graph.nodes[edges].flags & ops.WEIGHTS
        if graph.ends_in(index, {rows: span_of(graph.nodes[rows].shape, 0)})
    )
    size = graph.batch_size
    given = [node.shape for node in graph.nodes if node.name == "input"]
    by_matrix = found.layout.shape[-2] == size and (size, size) in given
    return by_matrix or found.layout.shape[0] != size or any(graph.depends(end, index) for index in by_edges)


def shares_capacity(prober: Prober) -> str | None:
    """The gate whose experts have a capacity that the examples share, if that is how they first affect each other."""
    for name, before in prober.loud.trace.items():
        after = prober.in_other_batch.trace.get(name, before)
        if _change(prober, before, after, slice(1)):
            return None
        if name in prober.plain.gates and not torch.equal(before.links[0][:1] != 0, after.links[0][:1] != 0):
            return name
    return None


def _pooling(run: ProbedPass, name: str, blamed: set[int]) -> ops.Node | None:
    """The first operation across the batch that reaches this layer and was not `blamed` for an earlier one."""
    graph, layer = run.search.graph, run.layers.get(name)
    if layer:
        end = layer.squash.output if layer.squash else layer.steps[-1].node
    elif name in run.gates:
        end = run.gates[name].path[-1]
    else:
        return None
    found = [x for x in range(end + 1) if x not in blamed and graph.depends(end, x) and _mixes_examples(graph, x)]
    blamed.update(found)
    # Subtracting the largest logit of the whole batch changes no softmax.
    return min((graph.nodes[each] for each in found), key=lambda node: "max" in node.name, default=None)


def _mixes_examples(graph: OpGraph, index: int) -> bool:
    node = graph.nodes[index]
    if graph.batch.keys().isdisjoint(node.operands):
        return False
    if node.name in ops.SOFTMAXES:
        return (place(graph.batch[index], node.shape) or [None])[0] == ops.axis_of(node, len(node.shape))
    if node.name == "batch_norm":
        return bool((node.kwargs or {}).get("training"))
    return (node.reduces or node.name in ops.CONTRACTIONS) and index not in graph.batch


def carried_state(prober: Prober) -> Iterator[Finding]:
    """Find routing that depends on earlier calls. Only the first such layer is named, since the rest inherit it."""
    if not (loud := _changes(prober, prober.loud, prober.again)):
        return
    prober.everything = True
    with preserved(prober.model):
        first = prober.run_without_restoring(prober.inputs)
        held = _attributes(prober.model)
        before = {key: value.clone() if isinstance(value, Tensor) else value for key, value in held.items()}
        second = prober.run_without_restoring(prober.inputs)
        prober.run_without_restoring(prober.noise, prober.louder())
        after = _attributes(prober.model)
        changed = [key for key, value in after.items() if key not in before or not _same(value, before[key])]
    name = next(iter(loud))
    change = _changes(prober, first, second).get(name) or loud[name] + SCALED
    cause = _touches_state(second, [held.get(key) for key in changed])
    yield Finding(
        "carried-state",
        name,
        cause.site if cause else prober.site(name),
        "Routing depends on the calls that came before.",
        f"In a later call with the same examples and random numbers, the {change}."
        + (f" Changed by each call: {', '.join(changed[:3])}." if changed else ""),
        "Start the logits afresh in every forward pass, in a local variable. If they start from a stored tensor, "
        "write b = b + ... and not b += ...",
        not_in_place(cause) if cause else None,
    )


def _touches_state(run: ProbedPass, state: list[object]) -> ops.Node | None:
    """The call that writes to one of these tensors, or else the first that reads one."""
    graph, tensors = run.search.graph, [each for each in state if isinstance(each, Tensor)]
    storages = set(map(storage_of, tensors))
    same = [index for index, value in run.values.items() if storage_of(value) in storages]
    writes = [x for x in same if graph.nodes[x].operands and graph.nodes[x].name not in ops.MOVES]
    reads = [user for x in same if not graph.nodes[x].operands for user in graph.users[x]]
    return next((graph.nodes[each] for each in (*sorted(writes), *sorted(reads))), None)


def _changes(prober: Prober, a: ProbedPass, b: ProbedPass, images: slice = slice(None)) -> dict[str, str]:
    found = {name: _change(prober, layer, b.trace[name], images) for name, layer in a.trace.items() if name in b.trace}
    return {name: change for name, change in found.items() if change}


def _change(prober: Prober, a: LayerTrace, b: LayerTrace, images: slice) -> str | None:
    """The largest difference in the last links that differ, or else in the activations, in words."""
    pairs = [(f"links of step {step}", x, y) for step, (x, y) in enumerate(zip(a.links, b.links, strict=False), 1)][
        ::-1
    ]
    if a.probabilities is not None and b.probabilities is not None:  # rounding alone may tip a choice between experts
        same_choice = torch.equal(a.links[0][images] != 0, b.links[0][images] != 0)
        pairs = [("scores of the experts", a.probabilities, b.probabilities)]
        pairs += [("weights of the experts", a.links[0], b.links[0])] * same_choice
    halved = any(each.dtype.itemsize < 4 for each in prober.model.parameters())
    if a.activations is not None and b.activations is not None:
        pairs.append(("activations", a.activations, b.activations))
    for what, before, after in pairs:
        if before.shape != after.shape:
            continue
        before, after = before[images].flatten(), after[images].flatten()
        gap = (before - after).abs().nan_to_num()
        if gap.max() > (HALF_TOLERANCE if halved else TOLERANCE) * before.nan_to_num().abs().max():
            at = (gap >= gap.max() * (1 - 1e-3)).nonzero()[0, 0]
            return f"{what} differ: one is {after[at]:.4g} where it was {before[at]:.4g}"
    return None


def _attributes(model: nn.Module) -> dict[str, Tensor | float]:
    found: dict[str, Tensor | float] = {}
    for name, module in named_modules(model):
        for key, value in {**vars(module), **module._buffers, **module._parameters}.items():
            if isinstance(value, Tensor | int | float):
                found[f"{name}.{key}".lstrip(".")] = value.detach() if isinstance(value, Tensor) else value
    return found


def _same(a: Tensor | float, b: Tensor | float) -> bool:
    return torch.equal(torch.as_tensor(a), torch.as_tensor(b))
