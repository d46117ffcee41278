"""What a command prints and writes."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import click

from routelens.csv_files import write_csv
from routelens.files import sole_writer, write_text

if TYPE_CHECKING:
    import pandas as pd

    from routelens.analyses.parse_tree import ParseTree
    from routelens.plots.style import AnyFigure


@dataclass
class Output:
    folder: Path
    as_json: bool = False
    written: list[Path] = field(default_factory=list)

    @classmethod
    def claimed(cls, folder: Path, as_json: bool = False) -> Output:
        """Now, so that a bad folder costs no work. The same command from elsewhere would mix its files with ours."""
        context = click.get_current_context()
        context.with_resource(sole_writer(folder / str(context.command.name)))
        return cls(folder, as_json)

    def table(self, name: str, table: pd.DataFrame) -> None:
        self.written.append(write_csv(table, self.folder / f"{name}.csv"))

    def figure(self, name: str, figure: AnyFigure) -> None:
        from routelens.plots.style import save_figure

        self.written += save_figure(figure, self.folder / name)

    def trees(self, trees: list[ParseTree]) -> None:
        text = json.dumps([tree.as_dict() for tree in trees], indent=1)
        self.written.append(write_text(self.folder / "parse_tree.json", text))

    def show(self, summary: pd.DataFrame, title: str = "") -> None:
        if self.as_json:
            click.echo(summary.to_json(orient="records", indent=2))
        else:
            self.say(title)
            click.echo(summary.to_string(index=False, float_format="{:.4f}".format, na_rep="-"))

    def say(self, text: str) -> None:
        """Prose. With --json it goes to standard error, so that standard output stays JSON."""
        if text:
            click.echo(text, err=self.as_json)

    def done(self) -> None:
        self.say(f"Wrote {', '.join(map(str, self.written))}")
        self.written.clear()
