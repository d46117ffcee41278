import io
from pathlib import Path

import pandas as pd
import pytest
from matplotlib import cycler
from matplotlib.figure import Figure
from matplotlib.text import Text

import routelens

RESULTS = Path(__file__).parents[1] / "formats/version1/results"


@pytest.fixture(scope="module")
def drawn_from(checkpoint):
    model = routelens.load(checkpoint)
    images, labels = batch = next(iter(routelens.Batches(routelens.load_data("sample"), 8)))
    return {
        "polarization": routelens.polarization(model, batch, "1..3"),
        "entropy": routelens.entropy(model, batch, "1..3"),
        "agreement": routelens.agreement(model, batch, "1..3"),
        "measures": routelens.measures(model, batch, "1..3"),
        "interventions": routelens.intervene(model, (images, labels)),
        "study": routelens.load_results(RESULTS),
    }


@pytest.mark.parametrize("name", ["polarization", "entropy", "agreement", "measures", "interventions", "study"])
def test_a_plot_takes_the_users_style_and_panel(name, drawn_from):
    page = Figure(figsize=(12, 8))
    left, right = page.subfigures(1, 2)
    with routelens.figure_style({"font.size": 14, "font.family": "serif", "axes.prop_cycle": cycler(color="mk")}):
        assert getattr(routelens, f"plot_{name}")(drawn_from[name], figure=right) is right
        page.savefig(io.BytesIO(), dpi=20)
    texts = [text for text in right.findobj(Text) if text.get_text()]
    assert {text.get_fontfamily()[0] for text in texts} == {"serif"} and min(map(Text.get_fontsize, texts)) > 9
    colours = {
        line.get_color() for axes in right.findobj(lambda x: hasattr(x, "get_lines")) for line in axes.get_lines()
    }
    assert "m" in colours and "#0072B2" not in colours
    assert not left.get_children()[1:]


def test_the_style_ends_with_its_block_and_a_misspelt_setting_is_named(drawn_from):
    with routelens.figure_style({"font.size": 14}):
        pass
    assert routelens.plot_entropy(drawn_from["entropy"]).axes[0].xaxis.label.get_fontsize() == 8
    with (
        pytest.raises(routelens.InputError, match=r"did you mean 'font\.size'"),
        routelens.figure_style({"fontsize": 9}),
    ):
        pass


def test_a_pdf_has_no_type_3_font_and_names_stay_text(tmp_path):
    names = [r"$\nosuch$", "_hidden", "caf\udce9"]
    table = pd.DataFrame({"layer": pd.Series(names * 2, dtype=object), "iterations": [1] * 3 + [2] * 3})
    figure = routelens.plot_entropy(table.assign(entropy=0.5, information=0.1), "$a^$ b")
    [path] = routelens.save_figure(figure, tmp_path / "a.pdf")
    assert b"/Type3" not in path.read_bytes()
    assert len(figure.legends[0].get_texts()) == 3
