"""Which tensors may be links, judged call by call while the model runs.

A tensor holds SHARES if it comes from an operation that makes weights, such as a softmax, a sigmoid or a top-k choice,
and has only been rearranged, masked or rescaled since. It is NORMALISED if one of those steps made it sum to 1.
A product of shares and something at least as large that comes from the input is WEIGHED: a weighted sum starts there.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from routelens.capture.discover import operations as ops
from routelens.capture.discover.operations import (
    CONTINUOUS,
    DATA,
    DISCRETE,
    NORMALISED,
    SHARES,
    WEIGHED,
    WEIGHTS,
    WHOLE,
    Node,
)

Nodes = Sequence[Node]

POSITIVE = ops.SIGMOIDS | {"exp", "relu", "softplus", "clamp", "clamp_min"}
EXPONENTIALS = ops.SOFTMAXES | {"exp"}
PICKS = frozenset({"topk", "sort", "max", "gather", "take_along_dim"})
NORMALISERS = ops.SOFTMAXES | {"mark", "constant"}
MULTIPLYING = ops.PRODUCTS | ops.MATMULS | {"einsum", "tensordot", "linalg_vecdot"}
# An operation that is in neither set makes no shares and passes none on.
SOURCES = POSITIVE | PICKS | NORMALISERS | ops.DIVISIONS | ops.MASKINGS | {"normalize", "getitem"}
_KEEP_SUMS = ops.RESHAPES | ops.COPIES | ops.ADDITIONS | ops.CLAMPS | {"sub", "getitem"}
_PASSING = ops.MOVES | ops.ELEMENTWISE | ops.GATHERS | ops.SCATTERS | ops.REDUCTIONS | SOURCES | {"pad", "log_softmax"}


def flags_of(nodes: Nodes, name: str, tensor: Tensor, fields: tuple[Any, ...]) -> int:
    """The flags of a new node. `fields` are its operands and the further fields of `Node`."""
    flags = 0
    for operand in fields[0]:
        flags |= nodes[operand].flags
    if not tensor.is_floating_point():
        return flags & (DATA | WEIGHTS) | DISCRETE | WHOLE
    inherited = flags & (SHARES | NORMALISED)
    flags &= DATA | WEIGHTS | CONTINUOUS | DISCRETE
    if flags & (DATA | CONTINUOUS) == DATA and _looks_up(nodes, name, fields[0]):
        flags |= CONTINUOUS
    if inherited or name in SOURCES:
        flags |= _share_flags(nodes, Node(name, tensor.shape, 0, *fields), inherited)
    return flags


def _looks_up(nodes: Nodes, name: str, operands: tuple[int, ...]) -> bool:
    """Whether an operation turns tokens or pixels into learned vectors."""
    table = nodes[operands[0]]
    by_rows = name in ("getitem", "index_select") and table.flags & WEIGHTS and len(table.shape) > 1
    learned = any(nodes[each].flags & (DATA | WEIGHTS) == WEIGHTS for each in operands)
    return learned and bool(by_rows or name in ops.CONTRACTIONS or name.startswith("embedding"))


def _share_flags(nodes: Nodes, node: Node, inherited: int) -> int:
    """The SHARES, NORMALISED and WEIGHED flags of a node. `inherited` has the first two from its operands."""
    name = node.name
    if name in NORMALISERS or divisor_of(nodes, node):
        return SHARES | NORMALISED
    if not inherited:
        if name in ops.CLAMPS and _is_squared_length(nodes, nodes[node.operands[0]]):
            return 0  # It only guards a square root, as in x.square().sum(-1).clamp_min(eps).sqrt().
        by_indices = name == "getitem" and len(node.operands) > 2  # scores[rows, chosen]
        by_rank = name in ops.MASKINGS and any(nodes[x].is_mask and nodes[x].flags & WEIGHTS for x in node.operands)
        return SHARES if name in POSITIVE or name in PICKS or by_indices or by_rank else 0
    if len(node.operands) == 1 or name in ops.MOVES:
        return inherited if name in _PASSING else 0
    own = weights_of(nodes, node)
    others = [nodes[each] for each in node.operands if each != own and nodes[each].flags & CONTINUOUS]
    if name in MULTIPLYING and name not in ops.PRODUCTS:
        masked = all(nodes[each].is_mask for each in node.operands if each != own)
        return WEIGHED if others else inherited if masked and name == "einsum" else 0
    if name in ops.PRODUCTS and others and others[0].size != nodes[own].size:
        if others[0].flags & SHARES and nodes[own].name in ops.RECIPROCALS:
            return inherited  # they are divided by their own sums
        if others[0].size < nodes[own].size:  # the inputs' activations, which may be all that a last layer routes
            return inherited | WEIGHED * bool(nodes[own].flags & NORMALISED)
        # Of two sets of normalised shares, the smaller may be a gate's weights or the activations of links.
        return WEIGHED | (inherited if others[0].flags & NORMALISED and others[0].size == node.size else 0)
    divided = name in ops.DIVISIONS and own == node.operands[0]
    if (
        name in ops.ELEMENTWISE
        and not divided
        and any(x.size >= nodes[own].size and not x.flags & SHARES for x in others)
    ):
        # A sigmoid times something of its own size is the activation function of a layer.
        return WEIGHED if name in ops.PRODUCTS and inherited & NORMALISED else 0
    return inherited if name in _PASSING else 0


def weights_of(nodes: Nodes, product: Node) -> int:
    """The operand that weighs the others: normalised shares before other shares, then the smallest."""
    shares = [each for each in product.operands if nodes[each].flags & SHARES]
    return shares[0] if len(shares) == 1 else min(shares, key=lambda x: (~nodes[x].flags & NORMALISED, nodes[x].size))


def divisor_of(nodes: Nodes, node: Node) -> Node | None:
    """If a node divides values by their own sum or range, the node that computes it. A length does not count."""
    if node.name == "normalize":
        return node if (node.kwargs or {}).get("p") == 1 else None
    if node.name not in ops.DIVISIONS or len(node.operands) != 2:
        return None
    values, total = node.operands[0], nodes[node.operands[1]]
    while total.operands and not total.reduces and (total.name in _KEEP_SUMS or total.name == "max"):
        total = nodes[total.operands[0]]
    if not total.reduces or total.name not in ("sum", "max", "amax"):
        return None
    terms = nodes[total.operands[0]]
    is_length = squared(terms) is not None and squared(nodes[values]) is None
    if terms.size != node.size or total.size >= node.size or terms.flags & (WEIGHED | SHARES) == WEIGHED or is_length:
        return None
    # In exp(b) / exp(b).sum() the two are different nodes, with a common source.
    return total if set(path_to(nodes, total.operands[0], 4)) & set(path_to(nodes, values, 4)) else None


def squared(node: Node) -> int | None:
    """What this node is the square of."""
    if node.name == "square" or (node.name == "pow" and node.args[1:] == (2,) and len(node.operands) == 1):
        return node.operands[0]
    twice = node.name in ops.PRODUCTS and len(node.operands) == 2 and len(set(node.operands)) == 1
    return node.operands[0] if twice else None


def _is_squared_length(nodes: Nodes, node: Node) -> bool:
    return node.reduces and squared(nodes[node.operands[0]]) is not None


def source_of(nodes: Nodes, index: int) -> int | None:
    """The operand that a node's values come from, element by element. That is never a mask or a divisor."""
    node = nodes[index]
    if node.name not in _PASSING or node.name in ("mean", "constant") or not node.operands:
        return None
    if node.name in ops.ELEMENTWISE or node.name in ops.SCATTERS or node.name in ops.JOINS:
        shares = [each for each in node.operands if nodes[each].flags & SHARES] if node.flags & SHARES else []
        scores = [each for each in node.operands if nodes[each].flags & CONTINUOUS]
        if node.name in ops.DIVISIONS and (shares or scores)[:1] == [node.operands[0]]:
            return node.operands[0]
        if not shares and node.name not in ops.ELEMENTWISE and len(scores) != 1:
            return None
        normalised = node.flags & NORMALISED
        return max(shares or scores or node.operands, key=lambda x: (nodes[x].size, nodes[x].flags & normalised))
    return node.operands[0] if node.flags & SHARES or not (node.reduces or node.name in ops.GATHERS) else None


def path_to(nodes: Nodes, index: int, limit: int | None = None) -> list[int]:
    """The nodes that some weights went through, from the scores that they started as, or the last `limit` of them."""
    path = [index]
    while len(path) != limit:
        node = nodes[path[-1]]
        by_einsum = node.name == "einsum" and node.flags & SHARES
        source = weights_of(nodes, node) if by_einsum else source_of(nodes, path[-1])
        if source is None or (node.name == "getitem" and len(node.operands) > 1 and not node.flags & SHARES):
            break
        path.append(source)
    return path[::-1]


def origin_of(nodes: Nodes, path: list[int]) -> int:
    """Where along a path its weights begin: at the last softmax or exp, or else with the first shares."""
    shares = [each for each in path if nodes[each].flags & SHARES]
    return next((each for each in shares[::-1] if nodes[each].name in EXPONENTIALS), shares[0])


def weighed_paths(nodes: Nodes) -> dict[int, list[int]]:
    """For each weighed product, the nodes that its weights went through."""
    products = (index for index, node in enumerate(nodes) if node.flags & WEIGHED and node.size)
    return {index: path_to(nodes, weights_of(nodes, nodes[index])) for index in products}
