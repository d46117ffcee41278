from pathlib import Path

import click

from routelens.cli.options import out_option
from routelens.errors import InputError


@click.command("figures")
@out_option("figures", "Folder of saved results. The drawings are written beside them.")
def command(out: Path) -> None:
    """Redraw every table and figure from the saved results in --out, without training."""
    from routelens.studies.redraw import draw
    from routelens.studies.results import ABOUT

    folders = sorted(path.parent for path in out.rglob(ABOUT))
    if not folders:
        raise InputError(f"{out} holds no {ABOUT}, which marks saved results; `routelens reproduce` writes them")
    problems = []
    for folder in folders:
        try:
            click.echo(f"Wrote {folder}: {', '.join(path.name for path in draw(folder))}")
        except InputError as error:  # one damaged folder stops no other
            problems.append(str(error))
    if problems:
        raise InputError("; ".join(problems))
