from pathlib import Path
from typing import Any

import click

from routelens.cli.options import analysis_options, iters_option
from routelens.cli.output import Output

USUAL_LIMIT = 1000


@click.command("capture")
@analysis_options
@iters_option()
@click.option("--poses", is_flag=True, help="Save each layer's output poses too.")
@click.option("--votes", is_flag=True, help="Save each layer's votes too. They are many times the size of the links.")
def command(
    out: Path, as_json: bool, overwrite: bool, iters: list[int] | None, poses: bool, votes: bool, **inputs: Any
) -> None:
    """Save the links of every iteration to trace.npz.

    The analyses take that file as --model, and then need neither the model nor the data. The command reads 1,000
    examples unless --limit says otherwise.
    """
    from itertools import islice

    import pandas as pd

    from routelens.capture.opening import record
    from routelens.cli.subject import open_subject

    subject = open_subject(**inputs, usual_limit=USUAL_LIMIT)
    output = Output.claimed(out, as_json, overwrite)
    with output.saving("trace") as folder:
        saved = record(
            subject.model, subject.images, folder / "trace.npz", iters, poses=poses, votes=votes, seed=inputs["seed"]
        )
        layers = pd.DataFrame(
            {
                "layer": name,
                "iterations": layer.iterations,
                "positions": layer.links[-1].shape[1:-2].numel(),
                "inputs": layer.links[-1].shape[-2],
                "outputs": layer.links[-1].shape[-1],
            }
            for each in islice(saved, len(saved.counts) or 1)
            for name, layer in each.trace.items()
        )
    output.show(layers.sort_values("iterations", kind="stable") if iters else layers, saved.index["caption"])
    output.done()
