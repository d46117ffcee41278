"""The wording of summaries. They are written for capsules, and reworded for experts and slots."""

import re

from routelens.capture.trace import Trace

_TOKENS = {"child": "token", "children": "tokens"}
WORDS = {
    "experts": _TOKENS
    | {"a parent": "an expert", "parent": "expert", "parents": "experts", "input-parent": "token-expert"}
    | {"an image": "a token", "image": "token", "images": "tokens", "capsules": "experts", "Capsules": "Experts"}
    | {"an example": "a token", "example": "token", "examples": "tokens", "coupling coefficients": "gate weights"},
    "slots": _TOKENS
    | {"parent": "slot", "parents": "slots", "input-parent": "token-slot", "capsules": "slots", "Capsules": "Slots"}
    | {"a parent": "a slot", "coupling coefficients": "attention weights"},
}


def kind_of(trace: Trace) -> str:
    """What the layers route to: "capsules", "experts" or "slots". A model that mixes them counts as "capsules"."""
    kinds = {layer.kind for layer in trace.values()}
    return kinds.pop() if len(kinds) == 1 else "capsules"


def counted(number: float, noun: str) -> str:
    """A number with its noun, such as "1 iteration" or "1,000 examples"."""
    return f"{number:,.0f} {noun}{'s' * int(number != 1)}"


def worded(text: str, kind: str) -> str:
    """`text` in the words for that `kind` of layer. Put users' names in afterwards, or they would be reworded too."""
    words = WORDS.get(kind)
    return re.sub(rf"\b({'|'.join(words)})\b", lambda found: words[found[0]], text) if words else text
