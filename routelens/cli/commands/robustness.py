import click

from routelens.cli.analysis_command import analysis_command

CHANGES = (
    "How to change the input: rotation, shift, scale, shear, affine, noise, occlusion, fgsm or pgd. May be repeated."
)

command = analysis_command(
    "robustness",
    changes=click.option("--change", "changes", multiple=True, help=CHANGES, show_default="all"),
    strengths=click.option(
        "--strength",
        "strengths",
        type=click.FloatRange(0),
        multiple=True,
        help="A strength of that change. May be repeated.",
        show_default="four for each change",
    ),
)
