"""Our sentences are written for capsules. For gates and slots, they say tokens, experts and slots instead."""

import re

from routelens.capture.trace import Trace

_TOKENS = {"child": "token", "children": "tokens"}
WORDS = {
    "experts": _TOKENS
    | {"a parent": "an expert", "parent": "expert", "parents": "experts", "input-parent": "token-expert"}
    | {"an image": "a token", "image": "token", "images": "tokens", "capsules": "experts", "Capsules": "Experts"},
    "slots": _TOKENS
    | {"parent": "slot", "parents": "slots", "input-parent": "token-slot", "capsules": "slots", "Capsules": "Slots"},
}


def kind_of(trace: Trace) -> str:
    """What all of its layers route to. A mixed model is spoken of as capsules are."""
    kinds = {layer.kind for layer in trace.values()}
    return kinds.pop() if len(kinds) == 1 else "capsules"


def worded(text: str, kind: str) -> str:
    """`text` must hold no name of a user's, which would be changed too."""
    words = WORDS.get(kind)
    return re.sub(rf"\b({'|'.join(words)})\b", lambda found: words[found[0]], text) if words else text
