import click

from routelens.cli.analysis_command import analysis_command

KINDS = "uniform, matched, random, frozen, shuffled or hardened. May be repeated."

command = analysis_command(
    "intervene",
    kinds=click.option("--kind", "kinds", multiple=True, help=KINDS, show_default="all"),
    layers=click.option(
        "--layer", "layers", multiple=True, help="A routed layer. May be repeated.", show_default="all"
    ),
)
