"""Torch's operations by kind, and what each does to axes, written as einsum subscripts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from routelens.capture.discover.source import Site


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SOFTMAXES = _names("softmax special_softmax softmin gumbel_softmax")
# These keep the elements in their order.
RESHAPES = _names(
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze contiguous clone detach data "
    "to type type_as float double half bfloat16 cpu cuda requires_grad alias written mark constant"
)
PERMUTES = _names("permute transpose t T mT movedim moveaxis swapaxes swapdims")
JOINS = _names("cat concat concatenate stack")
TILES = JOINS - {"stack"} | {"repeat", "tile"}
COPIES = _names("expand expand_as broadcast_to repeat tile repeat_interleave")
SLICES = _names("getitem narrow select chunk split split_with_sizes tensor_split unbind")
MOVES = RESHAPES | PERMUTES | TILES | COPIES | SLICES | JOINS
# These make indices from scores, those read by indices, and the last write by them.
CHOICES = _names("topk sort max argmax argsort multinomial")
GATHERS = _names("gather take_along_dim index_select masked_select")
SCATTERS = _names("scatter setitem index_put index_copy")
PRODUCTS = _names("mul rmul multiply")
DIVISIONS = _names("div divide truediv true_divide")
RECIPROCALS = _names("rdiv rtruediv reciprocal")
SCALINGS = PRODUCTS | DIVISIONS | RECIPROCALS | {"normalize"}
ADDITIONS = _names("add radd")
CLAMPS = _names("clamp clamp_min clamp_max clip maximum minimum nan_to_num")
SIGMOIDS = _names("sigmoid special_expit hardsigmoid")
MASKINGS = _names("where masked_fill threshold")
ELEMENTWISE = (SCALINGS | ADDITIONS | CLAMPS | SIGMOIDS | MASKINGS) | _names(
    "sub rsub neg pow square sqrt rsqrt abs exp expm1 log log1p log_sigmoid softplus tanh relu dropout"
)
SUMS = _names("sum mean nansum")
NORMS = _names("norm linalg_norm linalg_vector_norm")
REDUCTIONS = SUMS | NORMS | _names("amax amin max min logsumexp var std")
MATMULS = _names("matmul rmatmul linalg_matmul mm bmm mv addmm baddbmm")
DOTS = _names("linalg_vecdot cosine_similarity")
CONTRACTIONS = MATMULS | DOTS | _names("einsum tensordot linear conv1d conv2d conv3d")
# These take only a shape or a type from their tensors, or from all but the first.
FILLS = _names(
    "zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty zero"
)
LIKES = _names("view_as reshape_as expand_as type_as to")

# A node's flags. The first four say what it was made from.
DATA, WEIGHTS = 1, 2  # the model's inputs; its parameters
CONTINUOUS, DISCRETE = 4, 8  # real numbers that depend on the inputs; truth values or whole numbers
WHOLE = 16  # it holds truth values or whole numbers itself
SHARES, NORMALISED, WEIGHED = 32, 64, 128  # see `shares`

Letters = tuple[Hashable, ...]  # a name for each axis of a tensor


class NodeRef(int):
    """The number of a node. In a recorded call's arguments, it stands for the tensor that the node made."""


class Node(NamedTuple):
    """One tensor of a forward pass, and the call that made it. It holds no values."""

    name: str
    shape: torch.Size
    flags: int
    operands: tuple[int, ...] = ()
    func: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    site: Site = Site()
    part: int | None = None  # which of several results it is
    owner: str | None = None  # the module that made the call; known only where links may begin

    def argument(self, position: int, default: Any = None) -> Any:
        """The axis argument, however it was passed."""
        named = self.kwargs or {}
        return self.args[position] if len(self.args) > position else named.get("dim", named.get("axis", default))

    def rerun(self, tensor_of: Callable[[int], torch.Tensor]) -> torch.Tensor:
        """The same call on other tensors. It may write to the first of them."""

        def filled(value: Any) -> Any:
            if isinstance(value, NodeRef):
                return tensor_of(value)
            return type(value)(map(filled, value)) if type(value) in (list, tuple) else value

        args = filled(self.args)
        result = self.func(*args, **{key: filled(value) for key, value in (self.kwargs or {}).items()})
        return args[0] if result is None else result if self.part is None else result[self.part]

    @property
    def size(self) -> int:
        return self.shape.numel()

    @property
    def reduces(self) -> bool:
        return self.name in REDUCTIONS and len(self.operands) == 1  # max(a, b) is elementwise

    @property
    def adds_rows(self) -> bool:
        """Whether it adds the rows of its last operand to those that its indices name, as along a graph's edges."""
        if self.name == "index_put":
            return len(self.operands) == 3 and any((*self.args[3:], (self.kwargs or {}).get("accumulate")))
        return self.name in ("index_add", "scatter_add", "scatter_reduce", "index_reduce") and len(self.operands) == 3

    @property
    def is_mask(self) -> bool:
        """Whether it was made from truth values and whole numbers alone."""
        return self.flags & (CONTINUOUS | DISCRETE) == DISCRETE


@lru_cache(maxsize=4096)
def described(func: Any) -> tuple[str | None, bool]:
    """A function's name without underscores, or None if it makes no tensor; and whether it works in place."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property
        name = getattr(func.__self__, "__name__", "")
        return name if name in ("T", "mT", "H", "mH", "data", "real", "imag") else None, False
    if name in ("size", "dim", "numel", "__len__", "__bool__", "item", "is_floating_point", "is_contiguous"):
        return None, False
    if name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"):
        return name[3:-2], True
    in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return name.strip("_"), in_place


def axis_of(node: Node, rank: int) -> int | None:
    """The axis along which a softmax, a choice or a gather runs, in its operand of that rank."""
    if node.name in ("gumbel_softmax", "multinomial"):
        axis = (node.kwargs or {}).get("dim", -1)
    elif node.name in ("topk", "take_along_dim"):
        axis = node.argument(2, -1)
    else:
        axis = node.argument(1, -1 if node.name in ("sort", "argsort") else None)
    if axis is None and "softm" in node.name:  # torch's old rule for a missing dim
        return 0 if rank in (0, 1, 3) else 1
    return axis % max(rank, 1) if type(axis) is int else None


def reduced_axes(node: Node, rank: int) -> list[int]:
    axes = node.argument(2 if node.name in NORMS | {"normalize"} else 1)
    every = axes is None or isinstance(axes, bool) or axes in ((), [])
    return list(range(rank)) if every else sorted(axis % max(rank, 1) for axis in _several(axes))


def subscripts(node: Node, ranks: list[int]) -> tuple[list[Letters], Letters]:
    """Einsum-like letters for the axes of each operand and of the result. A letter that the result lacks is used up."""
    name, rank = node.name, len(node.shape)
    plain = tuple(range(rank))
    if name in CONTRACTIONS and len(ranks) > (name != "einsum"):
        return _contraction(node, ranks)
    if node.reduces:
        gone = reduced_axes(node, ranks[0])
        kept = [("one", axis) if axis in gone else axis for axis in range(ranks[0])]
        return [tuple(range(ranks[0]))], tuple(x for x in kept if rank == ranks[0] or isinstance(x, int))
    if name in PERMUTES:
        # Run it on a tensor whose sizes name its axes.
        moved = node.rerun(lambda _: torch.empty(()).expand(tuple(range(2, rank + 2))))
        return [plain], tuple(size - 2 for size in moved.shape)
    if name == "stack":
        return [tuple(axis for axis in plain if axis != node.argument(1, 0) % rank)] * len(ranks), plain
    if name in ("select", "unbind"):
        every_axis = tuple(range(ranks[0]))
        return [every_axis], tuple(axis for axis in every_axis if axis != node.argument(1, 0) % ranks[0])
    if name == "getitem":
        return _indexing(node, ranks)
    if node.adds_rows or name == "index_select":
        indexed = 0 if name == "index_put" else node.argument(1) % max(rank, 1)
        rows = tuple("rows" if axis == indexed else axis for axis in plain)
        return ([rows, ("index",)] if name == "index_select" else [plain, ("index",) * ranks[1], rows]), plain
    if name in ELEMENTWISE or name in MOVES:
        return [tuple(range(rank - count, rank)) for count in ranks], plain
    # Pooling, padding, norm layers, recurrent cells: leading axes stay where they are.
    return [tuple(range(count)) for count in ranks], plain


def _several(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value]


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
    if node.name in DOTS:
        full = _spelled("...", max(ranks))
        gone = full[node.argument(2, 1 if node.name == "cosine_similarity" else -1)]
        return [_spelled("...", count) for count in ranks], tuple(letter for letter in full if letter != gone)
    if node.name == "tensordot":
        axes = (node.kwargs or {}).get("dims", node.argument(2, 2))
        pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
        letters: list[list[Hashable]] = [[(which, axis) for axis in range(ranks[which])] for which in (0, 1)]
        for number, (left, right) in enumerate(zip(*pairs, strict=True)):
            letters[0][left] = letters[1][right] = number
        return list(map(tuple, letters)), tuple(x for x in letters[0] + letters[1] if isinstance(x, tuple))
    *added, left, right = ranks  # addmm and baddbmm add their first operand
    row, column = "i" * (left > 1), "j" * (right > 1)
    product = _spelled(f"...{row}{column}", rank)
    factors = [_spelled(f"...{row}k", left), _spelled(f"...k{column}", right)]
    return [*(product[rank - count :] for count in added), *factors], product


def _spelled(term: str, rank: int) -> Letters:
    before, _, after = term.partition("...")
    return (*before, *range(len(before) + len(after) - rank, 0), *after)


def _indexing(node: Node, ranks: list[int]) -> tuple[list[Letters], Letters]:
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    named = sum(item is not None and item is not ... for item in index)
    others = [tuple(("index", axis) for axis in range(count)) for count in ranks[1:]]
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
        elif isinstance(item, NodeRef) and len(others) == 1 and len(node.shape) == ranks[0] - 1 + ranks[1]:
            result += others[0]  # one tensor of indices puts its axes in the place of one
            axis += 1
        else:  # what follows other kinds of indices is not traced
            break
    result += [None] * (len(node.shape) - len(result))
    return [tuple(range(ranks[0])), *others], tuple(result[: len(node.shape)])
