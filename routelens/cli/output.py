"""What a command prints and writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import click

from routelens.files import sole_writer
from routelens.saving import Saving

if TYPE_CHECKING:
    import pandas as pd

    from routelens.analyses.result import Result, Results

MOST_ROWS = 120  # A longer table of single examples is printed in part. The file has all of it.


@dataclass
class Output:
    folder: Path
    as_json: bool = False
    overwrite: bool = False
    written: list[Path] = field(default_factory=list)

    @classmethod
    def claimed(cls, folder: Path, as_json: bool = False, overwrite: bool = False) -> Output:
        """Lock the folder before any work, so that a bad folder is found early and two commands cannot mix files."""
        context = click.get_current_context()
        context.with_resource(sole_writer(folder / str(context.command.name)))
        return cls(folder, as_json, overwrite)

    @contextmanager
    def saving(self, name: str) -> Iterator[Path]:
        """A folder to write to. Its files then take the place of those last saved under `name`."""
        with Saving(self.folder, name, self.overwrite) as saving:
            yield saving.staging
        self.written += saving.written

    def publish(self, results: Results) -> None:
        for result in results.values():
            self.written += result.save(self.folder, overwrite=self.overwrite)
        if self.as_json and len(results) > 1:  # one object, so that the output is still JSON
            tables = (f'"{name}": {_json(each.analysis.overview(each.table))}' for name, each in results.items())
            click.echo(f"{{{', '.join(tables)}}}")
        for result in results.values():
            self.conclude(result, show=not self.as_json or len(results) == 1)
        self.done()

    def conclude(self, result: Result, show: bool = True) -> None:
        if show:
            self.show(result.analysis.overview(result.table) if self.as_json else result.overview, result.caption)
        self.say(result.summary)

    def show(self, summary: pd.DataFrame, title: str = "") -> None:
        if self.as_json:
            click.echo(_json(summary))
        else:
            self.say(title)
            most = 20 if "example" in summary and len(summary) > MOST_ROWS else None
            click.echo(summary.to_string(index=False, float_format="{:.4f}".format, na_rep="-", max_rows=most))

    def say(self, text: str) -> None:
        """Prose. With --json it goes to standard error, so that standard output stays JSON."""
        if text:
            click.echo(text, err=self.as_json)

    def done(self) -> None:
        self.say(f"Wrote {', '.join(map(str, self.written))}")
        self.written.clear()


def _json(table: pd.DataFrame) -> str:
    return table.to_json(orient="records", indent=2)
