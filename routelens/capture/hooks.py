"""`capture` and `editing`: hooks on our own capsule layers, and a watch on everything else."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor, nn

from routelens.capture.discover.advice import nothing_found, problems
from routelens.capture.discover.reading import continued, read_layers
from routelens.capture.discover.recorder import OpRecorder
from routelens.capture.discover.search import LayerSearch
from routelens.capture.discover.watch import Edit, ForwardWatcher, Reader, cache_of, watching
from routelens.capture.padding import blank_padding, named_arguments
from routelens.capture.recording import Recording, cannot_run
from routelens.capture.trace import LayerTrace, Trace
from routelens.capture.wrappers import require_module, uncompiled
from routelens.errors import InputError
from routelens.kernels.switch import routing_by_loop
from routelens.models import CapsuleLayer, Network, rerouted
from routelens.models.wrapping import named_modules, unwrapped
from routelens.routing import RoutingResult
from routelens.routing.history import keeping_last_steps
from routelens.routing.plan import LinkEdit

SHORT_RUN = 10  # iterations


@dataclass(frozen=True)
class _ForThisBlock:
    """A function that a model holds inside one `with` block. A copy of the model gets `in_copies` in its place."""

    function: Callable[..., Any]
    in_copies: Callable[..., Any] | None

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.in_copies, memo)


def _ignore(*args: Any) -> None:
    pass


def _numbered(name: str, taken: Container[str]) -> str:
    """The name of a layer's next call within one pass: `name`, then `name#2` and so on."""
    return next(each for number in count(1) if (each := name if number == 1 else f"{name}#{number}") not in taken)


def own_layers(model: nn.Module) -> dict[str, CapsuleLayer]:
    return {name or "layer": module for name, module in named_modules(model) if isinstance(module, CapsuleLayer)}


def is_foreign(model: nn.Module) -> bool:
    """Whether the model may route in code that is not ours."""
    return not isinstance(unwrapped(model), Network | CapsuleLayer)


@contextmanager
def capture(
    model: nn.Module,
    *,
    poses: bool = False,
    votes: bool = False,
    vote_sums: bool = False,
    required: bool = True,
    last_steps: int | None = None,
) -> Iterator[Trace]:
    """Record the links (coupling coefficients) of every routed layer, at every iteration.

        with routelens.capture(model) as trace:
            model(images)

    - `model`: a built-in model or your own, unedited.
    - `poses`, `votes`, `vote_sums`: also record each layer's outputs, its votes, or their plain sums.
    - `required`: if true, a forward pass in which no routing is found raises `InputError`.
    - `last_steps`: keep the links of only this many final iterations, to save memory. Earlier ones are NaN.

    Yields the trace, a dict that has a `LayerTrace` under each layer's name. It holds the latest forward pass.
    """
    trace: Trace = {}
    order: dict[str, int] = {}  # how far the watched pass had come when each layer ran

    def record(name: str, layer: nn.Module, inputs: object, result: RoutingResult) -> None:
        if watch and watch.rehearsing:
            return
        name = _numbered(name, order)
        trace[name] = LayerTrace.of(result, vote_sums)
        trace[name].poses = result.outputs.detach() if poses else None
        trace[name].votes = result.votes.tensor.detach() if votes else None
        if watch is not None and watch.recorder is not None:
            order[name] = len(watch.recorder.nodes)

    def read(search: LayerSearch, recorder: OpRecorder) -> None:
        assert watch is not None
        layers = {name: trace[name] for name in order}
        for name, start, layer in read_layers(search, recorder, vote_sums):
            layers[name], order[name] = continued(trace.get(name), layer) if watch.continues else layer, start
        for each in search.layers:
            layers[each.name].poses = each.poses(recorder.values) if poses else None
            layers[each.name].votes = each.votes(recorder.values) if votes else None
        trace.clear()
        trace.update({name: layers[name] for name in sorted(order, key=order.__getitem__)})
        order.clear()
        if required and not trace:
            raise nothing_found(model, search)
        for problem in problems(search) if required else ():
            cache_of(model).warn_once(f"a layer was not captured: {problem}")

    with ExitStack() as stack:
        watch = _watch(model, stack)
        # Someone's own model may read the earlier steps of our layers, so a short run keeps them.
        is_long = any(layer.routing.iterations > SHORT_RUN for layer in own_layers(model).values())
        stack.enter_context(keeping_last_steps(last_steps if watch is None or is_long else None))
        if watch is not None:
            watch.readers.append(reader := Reader(read, votes=vote_sums or poses or votes, last_steps=last_steps))
            stack.callback(watch.readers.remove, reader)
            padded = _ForThisBlock(lambda *call: blank_padding(trace, named_arguments(*call[:3])), _ignore)
            stack.enter_context(unwrapped(model).register_forward_hook(padded, with_kwargs=True))
        elif required and not own_layers(model):
            raise InputError(f"{type(unwrapped(model)).__name__} has no routed layer to capture")
        for name, layer in own_layers(model).items():
            stack.enter_context(layer.register_forward_hook(_ForThisBlock(partial(record, name), _ignore)))
        yield trace
    if required and watch is not None and not trace and not watch.passes:
        raise InputError("nothing was captured: call the model inside the block, or capture the part that you call")


@contextmanager
def editing(model: nn.Module, edit: Edit, *, first: bool = False) -> Iterator[None]:
    """Replace the model's links (coupling coefficients) in every forward pass inside a `with` block.

    - `model`: a built-in model or your own, unedited.
    - `edit`: a function `edit(layer_name, step, links)`. It is given the links `[batch, *positions, inputs, outputs]`
      of each iteration, counted from 0, and returns a tensor of the same shape to use in their place.
    - `first`: apply this edit before those of enclosing blocks. By default, it comes after them.
    """

    calls: dict[str, list[str]] = {}  # for each of our layers, the names of its calls in the latest pass
    latest_pass = 0

    def edited(name: str, earlier: LinkEdit | None, links: Tensor, step: int) -> Tensor:
        nonlocal latest_pass
        if watch and watch.rehearsing:
            return links
        if watch and step == 0:
            if latest_pass != watch.passes:
                calls.clear()
            latest_pass = watch.passes
            calls.setdefault(name, []).append(_numbered(name, calls[name]))
        if earlier is None or first:
            links = edit(calls.get(name, [name])[-1], step, links)
            return links if earlier is None else earlier(links, step)
        return edit(calls.get(name, [name])[-1], step, earlier(links, step))

    with ExitStack() as stack:
        if watch := _watch(model, stack):
            watch.edits.insert(place := 0 if first else len(watch.edits), edit)
            stack.callback(watch.edits.pop, place)
        for name, layer in own_layers(model).items():
            earlier = layer.routing.edit
            stack.enter_context(rerouted(layer, edit=_ForThisBlock(partial(edited, name, earlier), earlier)))
        yield


def _watch(model: nn.Module, stack: ExitStack) -> ForwardWatcher | None:
    require_module(model)
    if isinstance(model, Recording):
        raise cannot_run(model.path)
    if any(isinstance(each, nn.DataParallel) and len(each.device_ids) > 1 for each in model.modules()):
        raise InputError("DataParallel runs copies of the model in other threads; give its .module instead")
    stack.enter_context(uncompiled())
    if not is_foreign(model):
        return None
    stack.enter_context(routing_by_loop())  # if it calls `route` itself, a fused kernel would hide the links
    return stack.enter_context(watching(model))
