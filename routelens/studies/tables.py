"""A study's summary as text: for the terminal, in Markdown and in LaTeX."""

import math
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from routelens.studies.summary import COUNTS, ROW

LATEX_SIGNS = {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "±": r"$\pm$", "°": r"$^\circ$"}
LATEX_SIGNS |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", "λ": r"$\lambda$"}
LATEX_SIGNS |= {sign: f"\\{sign}" for sign in "&%$#_{}"}
LATEX_SIGNS |= {sign: f"$\\{unicodedata.name(sign).split()[-1].lower()}$" for sign in "αβγδεζηθικμνξπρστυφχψω"}
ROWS_ON_A_PAGE = 32  # with a caption of several lines, at 11 points
BETTER = dict.fromkeys(["accuracy", "best_accuracy", "auroc", "parent_accuracy", "ari", "stability"], 1) | {"brier": -1}
MOST_DIGITS = 6


def as_words(summary: pd.DataFrame, about: dict[str, Any]) -> pd.DataFrame:
    """One line for each row, all text."""
    table = summary.drop_duplicates(ROW)[ROW + COUNTS].reset_index(drop=True).astype(str)
    for metric, label in about["metrics"].items():
        lines = list(summary[summary.metric == metric].itertuples())
        table[label] = [_ours(line, _digits(label, summary[summary.metric == metric]["mean"])) for line in lines]
        if any(line.published for line in lines):
            table[f"published {label}"] = [
                " ± ".join(filter(None, (line.published, line.published_std))) + "†" * bool(line.note) for line in lines
            ]
    return _without_blank_names(table).drop(columns=[] if summary.failed.sum() else ["failed"])


def differences_as_words(differences: pd.DataFrame, about: dict[str, Any]) -> tuple[pd.DataFrame, str]:
    """One line for each row, and what the numbers are."""
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for line in differences.itertuples():
        label, names = about["metrics"][line.metric], {name: getattr(line, name) for name in ROW}
        # An interval that excludes 0 gets the digits that its nearer end needs to show that.
        nearer = [min(abs(line.low), abs(line.high))] * bool(line.low * line.high > 0)
        form = f"+z.{_digits(label, pd.Series(nearer), 1)}f"
        value, low, high = (format(number, form) for number in (line.difference, line.low, line.high))
        if nearer and (float(low) == 0) != (float(high) == 0):  # that end is too small even for the most digits
            low, high = (text if float(text) else f"{end:+.0e}" for text, end in [(low, line.low), (high, line.high)])
        rows.setdefault(tuple(names.values()), names)[label] = f"{value} [{low}, {high}]" if line.seeds > 1 else value
    legend = f"Each row less {about['baseline']}: the mean over seeds, with its 95% interval if there are several."
    return _without_blank_names(pd.DataFrame(rows.values()).fillna("-")), legend


def _without_blank_names(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=[name for name in ROW if not table[name].any()])


def _digits(label: str, values: pd.Series, significant: int = 2) -> int:
    """After the point: the usual, or more where the largest of the `values` would not show that many figures."""
    usual, largest = 2 if "%" in label else 3, values.astype(float).abs().max()
    needed = significant - 1 - math.floor(math.log10(largest)) if 10**-MOST_DIGITS < largest < math.inf else 0
    return min(max(usual, needed), MOST_DIGITS)


def _ours(line: Any, digits: int) -> str:
    if not line.seeds:
        return "failed" if line.failed else "not run"
    return " ± ".join(f"{value:z.{digits}f}" for value in (line.mean, line.std) if pd.notna(value)) or "-"


def footnotes(summary: pd.DataFrame) -> list[str]:
    return [
        f"† {'; '.join(dict.fromkeys(' '.join(filter(None, row)) for row in rows[ROW].values))}: {note}."
        for note, rows in summary[summary.note != ""].groupby("note", sort=False)
    ]


def _legend(about: dict[str, Any]) -> str:
    return f"{about['caption']} Values are the mean ± the standard deviation over seeds, collapsed runs included."


def markdown(summary: pd.DataFrame, about: dict[str, Any], differences: pd.DataFrame | None = None) -> str:
    def text(words: str) -> str:
        return re.sub(r"([\\`*_<>|\[\]&$~])", r"\\\1", " ".join(words.split()))

    def grid(table: pd.DataFrame) -> str:
        lines = [table.columns, ["---"] * table.shape[1], *table.values]
        return "\n".join(f"| {' | '.join(map(text, line))} |" for line in lines)

    parts = [f"# {text(about['title'])}", text(_legend(about)), grid(as_words(summary, about))]
    parts += map(text, footnotes(summary))
    if differences is not None:
        table, legend = differences_as_words(differences, about)
        parts += [text(legend), grid(table)]
    return "\n\n".join(parts) + "\n"


def latex(summary: pd.DataFrame, about: dict[str, Any], differences: pd.DataFrame | None, name: str) -> str:
    """Needs the booktabs and adjustbox packages. The tables are labelled tab:NAME and tab:NAME-differences."""
    label, table = f"tab:{re.sub('[^A-Za-z0-9]+', '-', name)}", as_words(summary, about).map(_in_latex)
    best = _best_cells(summary, about)
    for row, column in best:
        table.loc[row, column] = f"\\textbf{{{table.loc[row, column]}}}"
    bold = ["The best mean under each test is in bold."] * bool(best)
    text = _floats(table, " ".join([f"{about['title']}.", _legend(about), *bold, *footnotes(summary)]), label)
    if differences is not None:
        table, legend = differences_as_words(differences, about)
        text += "\n" + _floats(table.map(_in_latex), f"{about['caption']} {legend}", f"{label}-differences")
    return text


def _best_cells(summary: pd.DataFrame, about: dict[str, Any]) -> list[tuple[int, str]]:
    """Only for measures that have a better direction. Means that print alike share it, unless all do."""
    cells = []
    for metric, label in about["metrics"].items():
        lines = summary[summary.metric == metric].reset_index(drop=True)
        direction = BETTER.get(metric.rpartition(".")[2].partition("/")[0], 0)
        merit = (direction * lines["mean"].round(_digits(label, lines["mean"]))).groupby(lines.test)
        is_best = (merit.rank("min", ascending=False) == 1) & (merit.transform("nunique") > 1)
        cells += [(row, label) for row in lines.index[is_best]]
    return cells


def _floats(table: pd.DataFrame, caption: str, label: str) -> str:
    """As many tables of equal length as it takes for each to fit a page."""
    pages, floats = np.array_split(table.index, math.ceil(len(table) / ROWS_ON_A_PAGE)), []
    for number, rows in enumerate(pages, 1):
        alignment = "".join("l" if name in ROW else "r" for name in table)
        tabular = table.loc[rows].rename(columns=_in_latex).style.hide().to_latex(hrules=True, column_format=alignment)
        words, name = (
            (_in_latex(caption), label) if number == 1 else (f"Table~\\ref{{{label}}}, continued.", f"{label}-{number}")
        )
        floats.append(
            f"\\begin{{table}}\n\\centering\n\\caption{{{words}}}\n\\label{{{name}}}\n"
            f"\\adjustbox{{max width=\\linewidth}}{{%\n{tabular}}}\n\\end{{table}}\n"
        )
    return "\n".join(floats)


def _in_latex(words: str) -> str:
    text = " ".join(words.split()).translate(str.maketrans(LATEX_SIGNS))
    return re.sub(r"(^| |\{\[\})-(?=\d+\.\d)", r"\1$-$", text)
