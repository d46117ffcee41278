"""Figures must not make a tiny difference look large, nor a large one look small."""

import io
import warnings
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.axes import Axes

import routelens
from routelens import drawing
from routelens.studies.figure import plot_study


def test_groups_that_hardly_differ_look_alike():
    table = pd.DataFrame({"layer": "a", "label": [0, 0, 1, 1], "iterations": [1, 2] * 2})
    figure = routelens.plot_entropy(table.assign(entropy=[1, 0.9997, 1, 0.9999], information=[0, 2e-4, 0, 1e-4]))
    (low, high), (bottom, top) = (axes.get_ylim() for axes in figure.axes)
    assert low < 0.91 and high < 1.02 and bottom > -0.01 and top >= 0.05


def test_a_studys_ticks_do_not_collide_or_magnify():
    results = routelens.load_results(Path(__file__).parents[1] / "formats/version1/results")
    rows = results.summary.drop_duplicates(["model", "variant", "test"]).assign(std=0.0, published="")
    rows["mean"] = torch.linspace(0.9997, 1, len(rows)).tolist()
    metrics = {name: name for name in ("entropy", "mine.a", "mine.b", "mine.c")}
    vars(results).update(summary=pd.concat(rows.assign(metric=name) for name in metrics))
    results.about["metrics"] = metrics
    (figure := plot_study(results)).savefig(io.BytesIO(), dpi=100)
    for axes in figure.axes:
        boxes = [each.get_window_extent() for each in axes.get_xticklabels()]
        assert axes.get_xlim()[0] < 0.96 and all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_compared_interventions_share_an_axis_on_which_small_effects_stay_apart():
    def table(model, largest):
        kinds = {"intervention": ["identity", "uniform", "shuffled"], "change": [0, -0.01, largest]}
        return pd.DataFrame({"model": model, "layer": "a", **kinds, "flipped": 0.02, "not_finite": 0.0})

    figure = routelens.plot_interventions(pd.concat([table("one", -0.02), table("two", -0.95)]))
    first, _, second, _ = dict.fromkeys(figure.findobj(Axes))
    assert first.get_xlim() == second.get_xlim() and first.get_xlim()[0] < -95
    zero, one_point = (first.transData + first.transAxes.inverted()).transform([(0, 0), (-1, 0)])[:, 0]
    assert zero - one_point > 0.15


def test_a_mean_tree_of_weak_links_is_nearly_blank():
    table = pd.DataFrame({"layer": "a", "iterations": 3, "input": 0, "output": [0, 1], "mean": [0.51, 0.49]})
    [image] = routelens.plot_mean_tree(table.assign(std=0.01, activation=0.5)).axes[0].images
    assert image.norm(image.get_array().max()) == pytest.approx(0.02)


def test_a_name_that_no_font_has_gets_one_plain_line(tmp_path, caplog):
    drawing._say_that_a_font_is_missing.cache_clear()
    table = pd.DataFrame({"layer": ["胶囊", "层\x00"], "iterations": 1, "entropy": 0.5, "information": 0.1})
    with warnings.catch_warnings(action="error"), routelens.figure_style({"font.family": "DejaVu Sans"}):
        routelens.save_figure(routelens.plot_entropy(table.assign(entropy_sum=1.0), "模型"), tmp_path / "a")
    assert caplog.text.count("Install a font") == 1
