"""What torch operations do to axes, written as einsum subscripts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SOFTMAXES = _names("softmax special_softmax")
# These keep the elements in their order.
RESHAPES = _names(
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze contiguous clone detach data "
    "to type type_as float double half bfloat16 cpu cuda requires_grad alias mark constant"
)
PERMUTES = _names("permute transpose t T mT movedim moveaxis swapaxes swapdims")
TILES = _names("cat concat concatenate repeat tile")
PICKS = _names("getitem narrow select chunk split unbind")
MOVES = RESHAPES | PERMUTES | TILES | PICKS | _names("expand expand_as broadcast_to stack repeat_interleave")
PRODUCTS = _names("mul rmul multiply")
SCALINGS = PRODUCTS | _names("div divide truediv rdiv rtruediv true_divide normalize")
ELEMENTWISE = SCALINGS | _names(
    "add radd sub rsub neg pow square sqrt rsqrt reciprocal abs exp expm1 log log1p tanh sigmoid relu "
    "clamp clamp_min clamp_max clip maximum minimum where masked_fill nan_to_num dropout"
)
SUMS = _names("sum mean nansum")
NORMS = _names("norm linalg_norm linalg_vector_norm")
REDUCTIONS = SUMS | NORMS | _names("amax amin max min logsumexp var std")
CONTRACTIONS = _names("matmul mm bmm mv einsum linear conv1d conv2d conv3d")
# These take only a shape or a type from their tensors, or from all but the first.
FILLS = _names(
    "zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty zero"
)
LIKES = _names("view_as reshape_as expand_as type_as to")

Shape = tuple[int, ...]
Letters = tuple[Hashable, ...]  # a name for each axis of a tensor
Site = tuple[str, int]  # file and line


class Slot(int):
    """Stands in an operation's arguments for the tensor that this node made."""


class Node(NamedTuple):
    """One tensor of a forward pass, and the call that made it. It holds no values."""

    name: str
    shape: Shape
    flags: int
    operands: tuple[int, ...] = ()
    func: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    site: Site = ("", 0)
    part: int | None = None  # which of several results it is
    owner: str | None = None  # the module that made the call; known only where links may begin

    def argument(self, position: int, default: Any = None) -> Any:
        """The axis argument, however it was passed."""
        named = self.kwargs or {}
        return self.args[position] if len(self.args) > position else named.get("dim", named.get("axis", default))

    def rerun(self, tensor_of: Callable[[int], torch.Tensor]) -> torch.Tensor:
        def filled(value: Any) -> Any:
            if isinstance(value, Slot):
                return tensor_of(value)
            return type(value)(map(filled, value)) if type(value) in (list, tuple) else value

        result = self.func(*filled(self.args), **{key: filled(value) for key, value in (self.kwargs or {}).items()})
        return result if self.part is None else result[self.part]

    @property
    def reduces(self) -> bool:
        return self.name in REDUCTIONS and len(self.operands) == 1  # max(a, b) is elementwise


def softmax_axis(node: Node) -> int:
    axis, rank = node.argument(1), len(node.shape)
    if axis is None:  # torch's old rule for a missing dim
        return 0 if rank in (0, 1, 3) else 1
    return axis % max(rank, 1)


def subscripts(node: Node, shapes: list[Shape]) -> tuple[list[Letters], Letters]:
    """Letters for the operands and for the result. An axis whose letter the result lacks ends here."""
    name, rank, ranks = node.name, len(node.shape), [len(shape) for shape in shapes]
    plain = tuple(range(rank))
    if name in CONTRACTIONS and len(shapes) > (name != "einsum"):
        return _contraction(node, ranks)
    if node.reduces:
        axes = node.argument(2 if name in NORMS else 1)
        every = axes is None or isinstance(axes, bool) or axes in ((), [])
        gone = range(ranks[0]) if every else [axis % max(ranks[0], 1) for axis in _several(axes)]
        kept = [("one", axis) if axis in gone else axis for axis in range(ranks[0])]
        return [tuple(range(ranks[0]))], tuple(x for x in kept if rank == ranks[0] or isinstance(x, int))
    if name in PERMUTES:
        # Run it on a tensor whose sizes name its axes.
        moved = node.rerun(lambda _: torch.empty(()).expand(tuple(range(2, rank + 2))))
        return [plain], tuple(size - 2 for size in moved.shape)
    if name == "stack":
        return [tuple(axis for axis in plain if axis != node.argument(1, 0) % rank)] * len(shapes), plain
    if name in ("select", "unbind"):
        every_axis = tuple(range(ranks[0]))
        return [every_axis], tuple(axis for axis in every_axis if axis != node.argument(1, 0) % ranks[0])
    if name == "getitem":
        return _indexing(node, ranks)
    if name in ELEMENTWISE or name in MOVES:
        return [_from_right(count, rank) for count in ranks], plain
    # Pooling, padding, norm layers, recurrent cells: leading axes stay where they are.
    return [tuple(range(count)) for count in ranks], plain


def _several(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _from_right(count: int, rank: int) -> Letters:
    return tuple(range(rank - count, rank))


def _contraction(node: Node, ranks: list[int]) -> tuple[list[Letters], Letters]:
    rank = len(node.shape)
    if node.name == "einsum":
        if not isinstance(node.args[0], str):
            return [tuple((which, axis) for axis in range(count)) for which, count in enumerate(ranks)], (None,) * rank
        given, arrow, result = node.args[0].replace(" ", "").partition("->")
        if not arrow:
            result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
        terms = zip(given.split(","), ranks, strict=True)
        return [_spelled(term, count) for term, count in terms], _spelled(result, rank)
    if node.name == "linear":
        weights: list[Letters] = [("out", "in")[-ranks[1] :], ("out",)]
        return [(*_spelled("...", ranks[0] - 1), "in"), *weights][: len(ranks)], (*_spelled("...", rank - 1), "out")
    if node.name.startswith("conv"):
        window, grid = tuple(("window", axis) for axis in range(2, rank)), tuple(range(2, rank))
        return [("batch", "in", *grid), ("out", "in", *window), ("out",)][: len(ranks)], ("batch", "out", *grid)
    row, column = "i" * (ranks[0] > 1), "j" * (ranks[1] > 1)
    return [_spelled(f"...{row}k", ranks[0]), _spelled(f"...k{column}", ranks[1])], _spelled(f"...{row}{column}", rank)


def _spelled(term: str, rank: int) -> Letters:
    before, _, after = term.partition("...")
    return (*before, *range(len(before) + len(after) - rank, 0), *after)


def _indexing(node: Node, ranks: list[int]) -> tuple[list[Letters], Letters]:
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    named = sum(item is not None and item is not ... for item in index)
    result: list[Hashable] = []
    axis = 0
    for item in (*index, *[...] * (... not in index)):
        if item is None:
            result.append(None)
        elif item is ... or isinstance(item, slice):
            count = ranks[0] - named if item is ... else 1
            result += range(axis, axis + count)
            axis += count
        elif type(item) is int:
            axis += 1
        else:  # what follows a list or a tensor of indices is not traced
            break
    result += [None] * (len(node.shape) - len(result))
    others = [tuple(("index", axis) for axis in range(count)) for count in ranks[1:]]
    return [tuple(range(ranks[0])), *others], tuple(result)
