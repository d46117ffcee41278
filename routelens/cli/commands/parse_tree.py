from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from routelens.cli.options import analysis_options
from routelens.cli.output import Output
from routelens.errors import InputError

if TYPE_CHECKING:
    from routelens.analyses.parse_tree import ParseTree

MEAN_TREE_IMAGES = 256
MOST_IMAGES = 4


@click.command("parse-tree")
@analysis_options
@click.option("--image", "files", type=Path, multiple=True, help="An image file. Repeat it to draw trees side by side.")
@click.option("--index", "rows", type=click.IntRange(0), multiple=True, help="An image of --split, by its number.")
@click.option("--class", "label", help="The class to derive.", show_default="the first image's predicted class")
@click.option("--width", type=click.IntRange(1, 32), default=6, show_default=True, help="Most children in a level.")
@click.option("--mean/--no-mean", default=True, help=f"Draw the mean tree of --limit images, or {MEAN_TREE_IMAGES}.")
def command(
    out: Path,
    as_json: bool,
    files: tuple[Path, ...],
    rows: tuple[int, ...],
    label: str | None,
    width: int,
    mean: bool,
    **inputs: Any,
) -> None:
    """The AND/OR derivation of an image, beside the mean tree of the data."""
    import pandas as pd

    from routelens import wording
    from routelens.analyses.measures import mean_tree
    from routelens.analyses.parse_tree import parse_tree
    from routelens.cli.images import chosen_images
    from routelens.cli.subject import open_subject
    from routelens.plots.parse_tree import plot_parse_trees

    if len(files) + len(rows) > MOST_IMAGES:
        raise InputError(f"at most {MOST_IMAGES} trees fit side by side, not {len(files) + len(rows)}")
    inputs["limit"] = inputs["limit"] or MEAN_TREE_IMAGES
    subject = open_subject(**inputs, must_run=True)
    output = Output.claimed(out, as_json)
    trees: list[ParseTree] = []
    for title, image in chosen_images(subject, files, rows).items():
        trees.append(
            parse_tree(subject.model, image, label=trees[0].label if trees else label, width=width, title=title)
        )
    means = mean_tree(subject.model, subject.batches) if mean else None
    table = pd.concat([tree.table().assign(image=tree.title) for tree in trees])[["image", *trees[0].table()]]
    output.table("parse_tree", table)
    output.trees(trees)
    if means is not None:
        output.table("mean_tree", means)
    output.figure("parse_tree", plot_parse_trees(trees, means, subject.caption))
    if as_json or len(table):
        output.show(table if as_json else table[table.depth == 1].drop(columns=["depth", "position"]))
    for tree in trees:
        output.say(wording.parse_tree(tree))
    output.done()
