from functools import partial

import click

from routelens.cli.analysis_command import analysis_command

threshold = partial(click.option, type=click.FloatRange(0))

command = analysis_command(
    "measures",
    active=threshold("--active", help="A capsule counts as active from this activation up.", show_default="0.1"),
    dead=threshold(
        "--dead", help="A capsule is dead if its activation's mean and spread are at most this.", show_default="0.01"
    ),
    steady=threshold(
        "--steady", help="A link is steady if the last iteration changed it by at most this.", show_default="0.001"
    ),
    per_link=click.option("--per-link", is_flag=True, default=None, help="Also write a row for every link."),
)
