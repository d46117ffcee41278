"""A study's tables as a paper needs them."""

import re

import pandas as pd

from routelens.studies.summary import differences, summarise
from routelens.studies.tables import ROWS_ON_A_PAGE, differences_as_words, latex


def table_of(values, tests=("",)):
    """`values` gives each model's accuracy, Brier score and information. The second test halves them."""
    metrics = {"accuracy": "accuracy (%)", "recovery.brier": "Brier score", "information": "information"}
    runs = pd.DataFrame(
        {"model": model, "variant": "", "test": test, "seed": seed, "status": "done"}
        | {metric: (value + 1e-6 * seed * value) / (1 + place) for metric, value in zip(metrics, each, strict=True)}
        for model, each in values.items()
        for place, test in enumerate(tests)
        for seed in (0, 1)
    )
    rows = runs[["model", "variant", "test"]].drop_duplicates().values.tolist()
    about = {"title": "T", "caption": "C.", "metrics": metrics, "rows": rows, "published": [], "baseline": "a"}
    return latex(summarise(runs, about), about, differences(runs, about), "my study_1")


def test_the_best_is_bold_under_each_test_and_small_numbers_keep_their_digits():
    text = table_of({"a": (90, 0.2, 0.00010), "b": (80, 0.1, 0.00042)}, tests=("upright", "turned"))
    assert re.findall(r"\\textbf\{(\S+)", text) == ["90.00", "45.00", "0.100", "0.050"]
    assert "0.00042 $" in text and "+0.0003 {[}" in text and "$-$10.00 {[}$-$10.00" in text and "e-0" not in text
    assert re.findall(r"\\label\{(.*)\}", text) == ["tab:my-study-1", "tab:my-study-1-differences"]


def test_an_interval_that_excludes_zero_is_printed_so():
    row = {"model": "a", "variant": "", "test": "", "metric": "m", "seeds": 3}
    rows = pd.DataFrame([row | {"difference": -3e-4, "low": -5e-4, "high": -2.6e-5}])
    table, _ = differences_as_words(rows, {"metrics": {"m": "entropy"}, "baseline": "b"})
    assert table.entropy[0] == "-0.00030 [-0.00050, -0.00003]"
    table, _ = differences_as_words(rows.assign(high=-2e-8), {"metrics": {"m": "entropy"}, "baseline": "b"})
    assert table.entropy[0].endswith(", -2e-08]")


def test_a_long_table_goes_on_in_further_ones():
    text = table_of(dict.fromkeys(["a", *(f"m{number}" for number in range(69))], (50, 0.1, 0.1)))
    lengths = [body.count("\\\\") for body in re.findall(r"\\midrule(.*?)\\bottomrule", text, re.DOTALL)]
    assert sum(lengths) == 70 + 69 and max(lengths) <= ROWS_ON_A_PAGE
    assert len(set(re.findall(r"\\label\{(.*)\}", text))) == len(lengths) and "textbf" not in text
