"""A study's summary as text: for the terminal, in Markdown and in LaTeX."""

import re
import unicodedata
from typing import Any

import pandas as pd

from routelens.studies.summary import COUNTS, ROW

LATEX_SIGNS = {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "±": r"$\pm$", "°": r"$^\circ$"}
LATEX_SIGNS |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", "λ": r"$\lambda$"}
LATEX_SIGNS |= {sign: f"\\{sign}" for sign in "&%$#_{}"}
LATEX_SIGNS |= {sign: f"$\\{unicodedata.name(sign).split()[-1].lower()}$" for sign in "αβγδεζηθικμνξπρστυφχψω"}


def as_words(summary: pd.DataFrame, about: dict[str, Any]) -> pd.DataFrame:
    """One line for each row, all text."""
    table = summary.drop_duplicates(ROW)[ROW + COUNTS].reset_index(drop=True).astype(str)
    for metric, label in about["metrics"].items():
        lines = list(summary[summary.metric == metric].itertuples())
        table[label] = [_ours(line, _digits(label)) for line in lines]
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
        rounds_away = 1e-6 < abs(line.difference) < 10 ** -_digits(label) and line.low * line.high > 0
        form = "+.1e" if rounds_away else f"+z.{_digits(label)}f"
        value, low, high = (format(number, form) for number in (line.difference, line.low, line.high))
        rows.setdefault(tuple(names.values()), names)[label] = f"{value} [{low}, {high}]" if line.seeds > 1 else value
    legend = f"Each row less {about['baseline']}: the mean over seeds, with its 95% interval if there are several."
    return _without_blank_names(pd.DataFrame(rows.values()).fillna("-")), legend


def _without_blank_names(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=[name for name in ROW if not table[name].any()])


def _digits(label: str) -> int:
    return 2 if "%" in label else 3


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


def latex(summary: pd.DataFrame, about: dict[str, Any], differences: pd.DataFrame | None = None) -> str:
    """Needs the booktabs and adjustbox packages."""

    def text(words: str) -> str:
        return " ".join(words.split()).translate(str.maketrans(LATEX_SIGNS))

    def floating(table: pd.DataFrame, caption: str) -> str:
        tabular = table.map(text).rename(columns=text).style.hide().to_latex(hrules=True)
        fitted = f"\\adjustbox{{max width=\\linewidth}}{{%\n{tabular}}}"
        return f"\\begin{{table}}\n\\caption{{{text(caption)}}}\n{fitted}\n\\end{{table}}\n"

    tables = [(as_words(summary, about), " ".join([f"{about['title']}.", _legend(about), *footnotes(summary)]))]
    if differences is not None:
        table, legend = differences_as_words(differences, about)
        tables.append((table, f"{about['caption']} {legend}"))
    return "\n".join(floating(*each) for each in tables)
