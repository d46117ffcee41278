import re
from pathlib import Path
from typing import Any

import click

from routelens.cli import options
from routelens.cli.output import Output
from routelens.errors import InputError


@click.command("over-training")
@click.argument("checkpoints", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--model", help="FILE.py:Class, if the CHECKPOINTS are weights of your own model.")
@click.option(
    "--analysis", "analyses", multiple=True, help="An analysis to run in place of the usual ones. May be repeated."
)
@options.together(options.foreign_options, options.plugin_option, options.data_options, options.output_options)
def command(
    checkpoints: tuple[Path, ...],
    model: str | None,
    weights: Path | None,
    analyses: tuple[str, ...],
    out: Path,
    as_json: bool,
    overwrite: bool,
    **inputs: Any,
) -> None:
    """Draw how routing changed over training, from the checkpoints of one run or a folder of them.

    Each checkpoint is measured on the same 128 examples, unless --limit says otherwise. Its step is the one that
    `train` saved in it, or else the last number in its file name.
    """
    from routelens.cli.subject import open_model, open_subject, without_data_options
    from routelens.training.checkpoints import files_in, monitor_of
    from routelens.training.monitor import EXAMPLES

    files = list(dict.fromkeys(file for each in filter(None, [*checkpoints, weights]) for file in files_in(each)))
    output = Output.claimed(out, as_json, overwrite)

    def named(file: Path) -> dict[str, Any]:
        return inputs | {"model": model or str(file), "weights": file if model else None}

    batches = open_subject(**named(files[-1]), usual_limit=EXAMPLES).images
    opened = ((file, open_model(**without_data_options(named(file)))) for file in files)
    models = ((_step_in_name(file, each), each) for file, each in opened)
    monitor = monitor_of(models, batches, analyses=analyses, examples=None, seed=inputs["seed"])
    output.written += monitor.save(
        out, model=", ".join(filter(None, [model, *map(str, checkpoints[:3])])), overwrite=overwrite
    )
    output.show(monitor.table)
    output.done()


def _step_in_name(file: Path, model: Any) -> int | None:
    if getattr(model, "info", {}).get("history"):
        return None
    if not (numbers := re.findall(r"(?<![\d.])\d+(?!\.?\d)", file.stem)):
        raise InputError(f"the name of {file} does not give its step; name it as in step100.pt")
    return int(numbers[-1])
