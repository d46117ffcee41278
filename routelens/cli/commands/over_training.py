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
    """Draw routing over training, from the checkpoints of one run or a folder of them.

    Each is measured on the same 128 examples, unless --limit says otherwise. The step is the one that `train` saved,
    or else the last number in the file's name.
    """
    from routelens.cli.subject import open_subject
    from routelens.training.checkpoints import files_in, monitor_of
    from routelens.training.monitor import EXAMPLES

    files = list(dict.fromkeys(file for each in filter(None, [*checkpoints, weights]) for file in files_in(each)))
    output = Output.claimed(out, as_json, overwrite)

    def opened(file: Path) -> Any:
        return open_subject(model or str(file), weights=file if model else None, usual_limit=EXAMPLES, **inputs)

    models = ((_step_in_name(file, each), each) for file in files for each in [opened(file).model])
    given = {"analyses": analyses or None, "examples": None, "seed": inputs["seed"]}
    monitor = monitor_of(models, opened(files[-1]).images, **given)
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
