"""Runs the tutorials in a Jupyter kernel. `python tests/tutorials.py [NAME ...]` writes their output and figures anew.

A tutorial's page is its one source. Each `python` block is a cell. It is followed by a `text` block if it prints, and
then by an image if it draws. The notebook beside the page has the same text and cells.
"""

import base64
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

PAGES = sorted((Path(__file__).parents[1] / "docs/tutorials").glob("*.md"))
CELL = re.compile(
    r"```python\n(?P<code>.*?)\n```\n(?:\n```text\n(?P<printed>.*?)\n```\n)?(?P<image>\n!\[[^\n]*\]\((?P<figure>\S+)\)\n)?",
    re.DOTALL,
)
DECIMAL = re.compile(r"-?\d+\.\d+")
# Training magnifies the differences in rounding between processors. The tutorials print shares, from 0 to 1.
TOLERANCE = 0.05
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebook_of(text):
    """A page as a notebook that has not run."""
    prose = CELL.split(text)[:: CELL.groups + 1]
    cells = [new_markdown_cell(prose[0].strip())]
    for cell, after in zip(CELL.finditer(text), prose[1:], strict=True):
        cells += [new_code_cell(cell["code"]), new_markdown_cell(after.strip())]
    cells = [cell for cell in cells if cell.source]
    for number, cell in enumerate(cells):
        cell.id = str(number)
    return new_notebook(cells=cells, metadata={"kernelspec": KERNEL})


def run(notebook, folder):
    """For each code cell, what it printed and the PNG that it drew. Either may be empty."""
    one_core = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    NotebookClient(notebook, timeout=600).execute(cwd=folder, env=one_core)
    results = []
    for cell in notebook.cells:
        if cell.cell_type == "code":
            printed = "".join(output.get("text", "") for output in cell.outputs)
            drawn = "".join(output.get("data", {}).get("image/png", "") for output in cell.outputs)
            results.append(("\n".join(map(str.rstrip, printed.rstrip().splitlines())), base64.b64decode(drawn)))
    return results


def is_like(printed, shown, tolerance=TOLERANCE):
    """The words and whole numbers are the same, and each decimal is close."""
    words, shown_words = (DECIMAL.sub("#", text).split() for text in (printed, shown))
    numbers, shown_numbers = ([*map(float, DECIMAL.findall(text))] for text in (printed, shown))
    return words == shown_words and numbers == pytest.approx(shown_numbers, abs=tolerance)


def refresh(page):
    text = page.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        results = iter(run(notebook_of(text), folder))

    def with_output(cell):
        printed, drawn = next(results)
        if drawn:
            (page.parent / cell["figure"]).write_bytes(drawn)
        return (
            f"```python\n{cell['code']}\n```\n" + f"\n```text\n{printed}\n```\n" * bool(printed) + (cell["image"] or "")
        )

    page.write_text(CELL.sub(with_output, text), encoding="utf-8")
    nbformat.write(notebook_of(text), page.with_suffix(".ipynb"))


if __name__ == "__main__":
    for page in PAGES:
        if page.stem in sys.argv[1:] or not sys.argv[1:]:
            refresh(page)
