"""`capture` and `editing`: hooks on our own capsule layers, and a watch on everything else."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from routelens.capture.discover.advice import nothing_found, problems
from routelens.capture.discover.reading import continued, read_layers
from routelens.capture.discover.recorder import OpRecorder
from routelens.capture.discover.search import LayerSearch
from routelens.capture.discover.watch import Edit, ForwardWatcher, Reader, cache_of, watching
from routelens.capture.recording import Recording
from routelens.capture.trace import LayerTrace, Trace
from routelens.capture.wrappers import require_module, uncompiled
from routelens.errors import InputError
from routelens.kernels.switch import kernels
from routelens.models import CapsuleLayer, Network, rerouted
from routelens.models.wrapping import named_modules, unwrapped
from routelens.routing import RoutingResult
from routelens.routing.plan import LinkEdit


@dataclass(frozen=True)
class _Lent:
    """A function that a model holds for one block. A copy of the model outlives the block, so gets `in_copies`."""

    function: Callable[..., Any]
    in_copies: Callable[..., Any] | None

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.in_copies, memo)


def _ignore(*args: Any) -> None:
    pass


def own_layers(model: nn.Module) -> dict[str, CapsuleLayer]:
    return {name or "layer": module for name, module in named_modules(model) if isinstance(module, CapsuleLayer)}


def is_foreign(model: nn.Module) -> bool:
    """Whether it may route in code that is not ours."""
    return not isinstance(unwrapped(model), Network | CapsuleLayer)


@contextmanager
def capture(
    model: nn.Module, *, vote_sums: bool = False, required: bool = True, last_steps: int | None = None
) -> Iterator[Trace]:
    """Record every routed layer's links at every iteration. The trace holds the latest forward pass.

    A pass in which no routing is found raises InputError, unless `required` is false.
    """
    trace: Trace = {}
    order: dict[str, int] = {}  # how far the watched pass had come when each layer ran

    def record(name: str, layer: nn.Module, inputs: object, result: RoutingResult) -> None:
        trace[name] = LayerTrace.of(result, vote_sums)
        if watch is not None and watch.recorder is not None:
            order[name] = len(watch.recorder.nodes)

    def read(search: LayerSearch, recorder: OpRecorder) -> None:
        assert watch is not None
        layers = {name: trace[name] for name in order}
        for name, start, layer in read_layers(search, recorder, vote_sums):
            layers[name], order[name] = continued(trace.get(name), layer) if watch.continues else layer, start
        trace.clear()
        trace.update({name: layers[name] for name in sorted(order, key=order.__getitem__)})
        order.clear()
        if required and not trace:
            raise nothing_found(model, search)
        for problem in problems(search) if required else ():
            cache_of(model).warn_once(f"a layer was not captured: {problem}")

    with ExitStack() as stack:
        watch = _watch(model, stack)
        if watch is not None:
            watch.readers.append(reader := Reader(read, votes=vote_sums, last_steps=last_steps))
            stack.callback(watch.readers.remove, reader)
        elif required and not own_layers(model):
            raise InputError(f"{type(unwrapped(model)).__name__} has no routed layer to capture")
        for name, layer in own_layers(model).items():
            stack.enter_context(layer.register_forward_hook(_Lent(partial(record, name), _ignore)))
        yield trace
    if required and watch is not None and not trace and not watch.passes:
        raise InputError("nothing was captured: call the model inside the block, or capture the part that you call")


@contextmanager
def editing(model: nn.Module, edit: Edit) -> Iterator[None]:
    """Replace the links [batch, *positions, inputs, outputs] of every step by `edit(layer_name, step, links)`."""

    def edited(name: str, earlier: LinkEdit | None, links: Tensor, step: int) -> Tensor:
        return edit(name, step, links if earlier is None else earlier(links, step))

    with ExitStack() as stack:
        if watch := _watch(model, stack):
            watch.edits.append(edit)
            stack.callback(watch.edits.pop)
        for name, layer in own_layers(model).items():
            earlier = layer.routing.edit
            stack.enter_context(rerouted(layer, edit=_Lent(partial(edited, name, earlier), earlier)))
        yield


def _watch(model: nn.Module, stack: ExitStack) -> ForwardWatcher | None:
    require_module(model)
    if isinstance(model, Recording):
        raise model.cannot_run()
    if any(isinstance(each, nn.DataParallel) and len(each.device_ids) > 1 for each in model.modules()):
        raise InputError("DataParallel runs copies of the model in other threads; give its .module instead")
    stack.enter_context(uncompiled())
    if not is_foreign(model):
        return None
    if not own_layers(model):  # if it calls `route` itself, a fused kernel would hide the links
        stack.enter_context(kernels(False))
    return stack.enter_context(watching(model))
