"""The tutorials run in a real Jupyter kernel, and print what their pages show."""

import nbformat
import pytest
from tutorials import CELL, PAGES, TOLERANCE, is_like, notebook_of, run

WIDER = {"compositionality": 0.12}  # its control model ranks images whose scores all but tie


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_tutorial_prints_and_draws_what_its_page_shows(page, tmp_path):
    text, notebook = page.read_text(encoding="utf-8"), nbformat.read(page.with_suffix(".ipynb"), as_version=4)
    advice = f"run `python tests/tutorials.py {page.stem}`, and see that the text still fits the output"
    assert notebook == notebook_of(text), advice
    for cell, (printed, drawn) in zip(CELL.finditer(text), run(notebook, tmp_path), strict=True):
        assert is_like(printed, cell["printed"] or "", WIDER.get(page.stem, TOLERANCE)), f"{advice}:\n{printed}"
        assert bool(drawn) == bool(cell["figure"])


def test_stale_output_is_noticed():
    shown = "uniform  3  0.78  -0.00"
    assert is_like("uniform 3 0.8 0.01", shown)
    for stale in ["uniform 3 0.68 0.00", "frozen 3 0.78 0.00", "uniform 4 0.78 0.00", "uniform 3 0.78 NaN", ""]:
        assert not is_like(stale, shown)
