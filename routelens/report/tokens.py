"""A few passages with each token's experts, for the report to colour."""

import colorsys
from typing import Any

import pandas as pd

from routelens.analyses.analysis import Analysis
from routelens.capture.adapter import LINKS
from routelens.capture.captured import CapturedBatch
from routelens.data.text import FILE
from routelens.drawing import COLOURS
from routelens.errors import NotApplicable

MOST_PASSAGES, MOST_TOKENS = 4, 256
# Okabe and Ito's yellow stands in for their black, under which no text could be read.
FIRST_COLOURS = [each.replace("#000000", "#F0E442") for each in COLOURS]


class TokenExperts(Analysis):
    """The text, coloured by expert.

    Each token has the colour of the expert with the largest weight. Point at a token to see all of its experts.
    """

    name = file_name = "tokens"
    title = "Tokens and their experts"
    needs = frozenset([LINKS])
    keys = ("layer", "passage", "position", "expert")
    one_count = True

    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer
        self.passages: dict[str, pd.DataFrame] = {}

    def blank(self) -> Any:
        return self  # there is one count and one group, and a tokenizer is slow to copy

    def update(self, batch: CapturedBatch) -> None:
        fields, texts = batch.data.fields, batch.data.texts
        tokenizer = texts.tokenizer if self.tokenizer is None and texts else self.tokenizer
        ids = fields.get("input_ids", batch.data.tensor)
        gates = {
            name: layer.links[-1]
            for name, layer in batch.trace.items()
            if layer.kind == "experts" and ids is not None and layer.links[-1].shape[:-1] == ids.shape
            if layer.padding is None or layer.token_axis  # not a decoder with tokens of its own
        }
        if tokenizer is None or ids is None or not gates:
            raise NotApplicable("it needs batches of input_ids, and their tokenizer=")
        for row, example in enumerate(batch.examples):
            title = str(fields[FILE][row]) if FILE in fields else f"example {example}"  # each file's first passage
            if title not in self.passages and len(self.passages) < MOST_PASSAGES:
                pieces = _pieces(tokenizer, ids[row, :MOST_TOKENS].tolist())
                self.passages[title] = pd.DataFrame(
                    {"layer": name, "passage": title, "position": place, "token": piece, **_chosen(weights)}
                    for name, links in gates.items()
                    for place, (piece, weights) in enumerate(zip(pieces, links[row].tolist(), strict=False))
                )

    def table(self) -> pd.DataFrame:
        return pd.concat(self.passages.values())


def expert_colour(expert: int) -> str:
    """Half transparent, so that text stays readable on it. Beyond the palette, hues are a golden angle apart."""
    if expert < len(FIRST_COLOURS):
        return f"{FIRST_COLOURS[expert]}77"
    colour = colorsys.hls_to_rgb(expert * 0.382 % 1, (0.4, 0.55, 0.7)[expert % 3], 0.8)
    return f"#{bytes(round(255 * each) for each in colour).hex()}77"


def _chosen(weights: list[float]) -> dict[str, Any]:
    """A dropped token has the expert -1."""
    ranked = sorted((n for n, weight in enumerate(weights) if weight), key=lambda n: -abs(weights[n]))
    return {"expert": ranked[0] if ranked else -1, "weights": ", ".join(f"{n}: {weights[n]:.2f}" for n in ranked[:8])}


def _pieces(tokenizer: Any, ids: list[int]) -> list[str]:
    """What each token adds to the text. Alone, a token may lose its space, or be a part of a character."""
    pieces, done = [], 0
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text = text.rstrip("\ufffd") if end < len(ids) else text
        pieces.append(text[done:])
        done = max(done, len(text))
    return pieces
