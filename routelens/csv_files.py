"""CSV files that are safe to open in a spreadsheet, and that can be read again after one has saved them."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from routelens.errors import InputError, first_line
from routelens.files import replacing

if TYPE_CHECKING:
    import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(cell: object) -> object:
    """A cell that a spreadsheet shows as text and never runs as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def write_csv(table: pd.DataFrame, path: Path) -> Path:
    text_columns = table.select_dtypes(exclude=["number", "bool"]).columns
    safe = table.assign(**{name: table[name].map(as_text) for name in text_columns})
    with replacing(path) as file:
        safe.rename(columns=as_text).to_csv(file, index=False, lineterminator="\n", errors="backslashreplace")
    return path


def read_csv(
    path: Path,
    text: Sequence[str] = (),
    numbers: Sequence[str] = (),
    maybe_text: Sequence[str] = (),
    other_text: bool = True,
) -> pd.DataFrame:
    """A table that `write_csv` wrote, with the columns `text` and `numbers`. Names such as 0.4 and NA stay names.

    Unless `other_text` is set, a column that is not named as text must hold numbers, or true and false.
    """
    import pandas as pd

    try:
        cells = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, keep_default_na=False)
    except (ValueError, csv.Error) as error:
        raise InputError(f"cannot read {path} ({first_line(error)}); save it as CSV in UTF-8") from None
    cells = cells.rename(columns=lambda name: name.strip().lower()).fillna("").map(_as_written)
    if missing := [name for name in (*text, *numbers) if name not in cells]:
        raise InputError(f"the first line of {path} does not name the columns {', '.join(missing)}")
    table = cells[(cells != "").any(axis=1)].reset_index(drop=True)
    for name in table.columns.difference([*text, *maybe_text]):
        values = pd.to_numeric(table[name], errors="coerce")
        if (odd := table[name][values.isna() & (table[name] != "")]).empty:
            table[name] = values
        elif name not in numbers and table[name].str.lower().isin(["true", "false"]).all():
            table[name] = table[name].str.lower() == "true"
        elif name in numbers or not other_text:
            raise InputError(f"the column {name} of {path} holds {odd.iloc[0]!r}; write numbers like 1234.5")
    return table


def _as_written(cell: str) -> str:
    return (cell[1:] if as_text(cell[1:]) == cell else cell).strip()
