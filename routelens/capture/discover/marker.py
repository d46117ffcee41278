"""The one line that names a model's links where they cannot be found from its softmax."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from routelens.errors import InputError


def mark(
    links: Tensor,
    *,
    inputs: int | Sequence[int] = -2,
    outputs: int | Sequence[int] = -1,
    batch: int | None = 0,
    name: str | None = None,
) -> Tensor:
    """Point out a model's links, where routelens cannot find them itself.

    Write `c = routelens.mark(c)` in the routing loop, just before each iteration's coupling coefficients are used.
    Outside `capture` and the analyses, it does nothing.

    - `links`: the coupling coefficients of one iteration.
    - `inputs`, `outputs`: the axis or axes of `links` that run over the children, and over the parents.
    - `batch`: the axis that runs over the examples, or None if there is none. All other axes count as positions.
    - `name`: the layer's name; by default, that of its module.

    Returns the links, or their replacement during an intervention. The model must go on with what it returns.
    """
    if not isinstance(links, Tensor):
        raise InputError(f"mark takes a tensor of links, not {type(links).__name__}")
    if not has_torch_function_unary(links):  # nothing is watching
        return links
    groups = [
        [axes] if isinstance(axes, int) else list(axes) for axes in (inputs, outputs, () if batch is None else batch)
    ]
    given = [axis for group in groups for axis in group]
    in_range = all(-links.ndim <= axis < links.ndim for axis in given)
    if not groups[1] or not in_range or len({axis % links.ndim for axis in given}) < len(given):
        raise InputError(
            f"mark needs different axes of the shape {list(links.shape)}, not batch={batch}, inputs={inputs}, "
            f"outputs={outputs}; write batch=None or inputs=() for an axis that the links lack"
        )
    rows, columns, first = (tuple(axis % links.ndim for axis in group) for group in groups)
    named: dict[str, Any] = {"inputs": rows, "outputs": columns, "batch": first[0] if first else None, "name": name}
    return handle_torch_function(mark, (links,), links, **named)
