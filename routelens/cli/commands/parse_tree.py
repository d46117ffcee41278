from pathlib import Path
from typing import Any

import click

from routelens.cli.analysis_command import Request, shared_options
from routelens.errors import InputError

MEAN_TREE_IMAGES = 256
MOST_IMAGES = 4


@click.command("parse-tree")
@shared_options
@click.option("--image", "files", type=Path, multiple=True, help="An image file. Repeat it to draw trees side by side.")
@click.option("--index", "rows", type=click.IntRange(0), multiple=True, help="An image of --split, by its number.")
@click.option(
    "--class", "label", help="The class at the root of the tree.", show_default="the first image's predicted class"
)
@click.option(
    "--width", type=click.IntRange(1, 32), default=6, show_default=True, help="The most children to draw in a level."
)
@click.option(
    "--mean/--no-mean", default=True, help=f"Also draw the mean tree of {MEAN_TREE_IMAGES} images, or of --limit."
)
def command(
    files: tuple[Path, ...], rows: tuple[int, ...], label: str | None, width: int, mean: bool, **values: Any
) -> None:
    """Draw the parse tree of an image: which capsules, and which regions, support its class.

    Beside it stands the mean tree of the data, to show what is usual.
    """
    from routelens.analyses.parse_tree import plot_parse_trees

    if len(files) + len(rows) > MOST_IMAGES:
        raise InputError(f"at most {MOST_IMAGES} trees fit side by side, not {len(files) + len(rows)}")
    request = Request.of(**values, usual_limit=MEAN_TREE_IMAGES if mean or values["by"] else 2)
    if request.by:
        if files or rows:
            raise InputError("--by draws the tree of the first image of each group, so leave out --image and --index")
        return request.output.publish(request.analyze(["parse-tree"], label=label, width=width))
    images = request.subject.chosen_images(files, rows)
    names = ["parse-tree", "mean-tree"][: 1 + mean]
    trees, *means = request.analyze(names, images=images, label=label, width=width, one_class=True).values()
    with request.output.saving("parse_tree") as folder:
        [derived] = trees.parts.values()
        trees.write(folder, plot_parse_trees(derived.trees, means[0].table if mean else None, trees.caption))  # type: ignore[attr-defined]
        for each in means:
            each.write(folder)
    request.output.conclude(trees, show=request.output.as_json or len(trees.table) > 0)
    request.output.done()
