"""CSV files that are safe to open in a spreadsheet, and that can be read again after one has saved them."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from routelens.errors import InputError, first_line
from routelens.files import replacing

if TYPE_CHECKING:
    import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that spreadsheets save
SEPARATORS = ",;\t|"
TITLE_LINES = 20  # that may stand above the header
# Layers are named in lower case, so one that is called "mean" does not match.
TOTAL_LABEL = re.compile(r"(Grand [Tt]otal|Totals?|Sum|Average|Mean|TOTALS?|SUM|AVERAGE|MEAN):?")


def as_text(cell: object) -> object:
    """A cell that a spreadsheet shows as text and never runs as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def csv_bytes(table: pd.DataFrame) -> bytes:
    text_columns = table.select_dtypes(exclude=["number", "bool"]).columns
    safe = table.assign(**{name: table[name].map(as_text) for name in text_columns})
    return safe.rename(columns=as_text).to_csv(index=False, lineterminator="\n").encode(errors="backslashreplace")


def write_csv(table: pd.DataFrame, path: Path) -> Path:
    with replacing(path) as file:
        file.write(csv_bytes(table))
    return path


def read_csv(
    path: Path,
    text: Sequence[str] = (),
    numbers: Sequence[str] | None = (),
    maybe_text: Sequence[str] = (),
    other_text: bool = True,
) -> pd.DataFrame:
    """A table with the columns `text` and `numbers`, as we or a spreadsheet saved it. Names such as 0.4 stay names.

    Unless `other_text` is set, a column that is not named as text must hold numbers, or true and false.
    With `numbers=None`, every cell stays text.
    """
    import pandas as pd

    table = _cells(path, [*text, *(numbers or ())])
    if numbers is not None:
        _refuse_a_total(table, path)
    for name in table.columns.difference([*text, *maybe_text]) if numbers is not None else ():
        values = pd.to_numeric(table[name], errors="coerce")
        if (odd := table[name][values.isna() & (table[name] != "")]).empty:
            table[name] = values
        elif name not in (numbers or ()) and table[name].str.lower().isin(["true", "false"]).all():
            table[name] = table[name].str.lower() == "true"
        elif name in (numbers or ()) or not other_text:
            raise InputError(f"the column {name} of {path} holds {odd.iloc[0]!r}; write numbers like 1234.5")
    return table


def _refuse_a_total(cells: pd.DataFrame, path: Path) -> None:
    """A row of totals that someone added at the end would be drawn as one more layer or model."""
    if len(cells) < 2:
        return
    above, last = cells.iloc[:-1], cells.iloc[-1]
    is_labelled = any(TOTAL_LABEL.fullmatch(cell) and cell not in set(above[name]) for name, cell in last.items())
    # Under any other label, it is known by its numbers: each is the sum of its column.
    sums = {name: above[name].map(as_number).sum() for name, cell in last.items() if math.isfinite(as_number(cell))}
    adds_up = all(math.isclose(as_number(last[name]), total, rel_tol=1e-3) for name, total in sums.items())
    if is_labelled or (adds_up and len(above) > 2 and any(sums.values())):
        raise InputError(f"the last row of {path} looks like a total of the rows above it; delete that row")


def as_number(cell: str) -> float:
    """NaN unless the cell is one number. It may have a decimal comma, but 1,234 could be either and is none."""
    with suppress(ValueError):
        return float(cell if re.search(r",\d{3}$", cell) else cell.replace(",", ".").replace("−", "-"))
    return math.nan


def _cells(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    """The header is the first line near the top that names the `wanted` columns, and it shows the separator."""
    import pandas as pd
    from charset_normalizer import from_bytes

    if not (decoded := from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=1).best()):
        raise InputError(f"cannot read {path} as text; save it as CSV in UTF-8")
    lines = io.StringIO(str(decoded), newline=None).readlines() or ["\n"]
    try:
        headers = [
            (start, separator, [name.strip().lower() for name in next(csv.reader([line], delimiter=separator))])
            for start, line in enumerate(lines[:TITLE_LINES])
            for separator in SEPARATORS
        ]
        start, separator, names = max(
            headers, key=lambda header: (len(set(wanted) & set(header[2])), sum(map(bool, header[2])))
        )
        if missing := [name for name in wanted if name not in names]:
            raise InputError(f"the header of {path} does not name the columns {', '.join(missing)}")
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{path} has two columns named {twice[0]}")
        reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
        rows = [[_as_written(cell) for cell in row] for row in reader]
    except csv.Error as error:
        raise InputError(f"cannot read {path} ({first_line(error)}); save it as CSV in UTF-8") from None
    if long := next((row for row in rows if any(row[len(names) :])), None):
        raise InputError(f"the row of {path} that begins with {long[0]!r} has more cells than the header")
    rows = [(row + [""] * len(names))[: len(names)] for row in rows if any(row)]
    return pd.DataFrame(rows, columns=names, dtype=str).drop(columns="", errors="ignore")


def _as_written(cell: str) -> str:
    return (cell[1:] if as_text(cell[1:]) == cell else cell).strip()
