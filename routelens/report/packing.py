"""Figures, tables and numbers as text that a page can hold."""

import gzip
import io
from base64 import b64encode
from typing import Any

from routelens.drawing import figure_style

PICTURE_DPI = 150  # of the photographs inside a vector figure


def packed(data: bytes) -> str:
    """Compressed, for the page's script to unpack when it is needed."""
    return b64encode(gzip.compress(data, 6, mtime=0)).decode()


def svg_address(figure: Any) -> str:
    """Its text stays text, so it can be searched and edited, and the reader's own fonts supply any script."""
    file = io.BytesIO()
    with figure_style({"svg.fonttype": "none", "svg.hashsalt": "routelens"}):
        figure.savefig(file, format="svg", dpi=PICTURE_DPI, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(file.getvalue()).decode()}"
