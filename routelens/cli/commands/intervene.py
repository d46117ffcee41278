import click

from routelens.cli.analysis_command import analysis_command

KINDS = (
    "What replaces the links: uniform, matched, random, frozen, shuffled or hardened. The kind removed leaves out "
    "each expert in turn. May be repeated."
)

command = analysis_command(
    "intervene",
    kinds=click.option("--kind", "kinds", multiple=True, help=KINDS, show_default="all but removed"),
    experts=click.option(
        "--expert", "experts", type=click.IntRange(0), multiple=True, help="Remove this expert. May be repeated."
    ),
    layers=click.option(
        "--layer",
        "layers",
        multiple=True,
        help="A routed layer whose links are replaced. May be repeated.",
        show_default="all",
    ),
)
