from functools import partial

import click

from routelens.cli.analysis_command import analysis_command

threshold = partial(click.option, type=click.FloatRange(0))

command = analysis_command(
    "measures",
    active=threshold("--active", help="Least activation of an active capsule.", show_default="0.1"),
    dead=threshold("--dead", help="Greatest mean and spread of a dead capsule.", show_default="0.01"),
    steady=threshold("--steady", help="Greatest residual of a steady link.", show_default="0.001"),
    per_link=click.option("--per-link", is_flag=True, default=None, help="Also write a row for every link."),
)
