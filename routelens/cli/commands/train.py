from collections.abc import Callable
from dataclasses import Field
from pathlib import Path
from typing import Any, get_origin

import click
from click.core import ParameterSource

from routelens.cli import options
from routelens.cli.output import Output
from routelens.settings import FIELDS, value_type


def _flag(spec: Field[Any]) -> Callable[[Any], Any]:
    """The flag of one setting."""
    name, kind, rules = spec.name.replace("_", "-"), value_type(spec), spec.metadata
    if kind is bool:
        return click.option(f"--{name}/--no-{name}", help=rules["help"])
    if kind is dict:
        return click.option(f"--{name}", multiple=True, callback=options.name_value_pairs, help=rules["help"])
    if get_origin(spec.type) is list:

        def items(text: str) -> list[Any]:
            return [kind(item) for item in text.split(",") if item.strip()]

        return click.option(f"--{name}", type=items, metavar="A,B,...", help=rules["help"])
    flag_type = click.Choice(rules["choices"]) if rules["choices"] else kind
    flags = ["--iters", "--iterations", "iters"] if name == "iters" else [f"--{name}"]
    return click.option(*flags, type=flag_type, default=spec.default, show_default=True, help=rules["help"])


@click.command("train")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="ckpt.pt",
    show_default=True,
    help="Checkpoint to write.",
)
@click.option("--overwrite", is_flag=True, help="Replace --out, once the new run has finished.")
@click.option(
    "--preset",
    multiple=True,
    help="A named group of settings, such as p2 (Paik et al.) or p1-fashion-caps1 (Venkataraman et al.). May "
    "be repeated.",
)
@click.option("--config", type=options.FILE, help="A TOML file of settings, named as these flags are.")
@options.together(options.device_option, options.data_dir_option, options.plugin_option, *map(_flag, FIELDS.values()))
@click.pass_context
def command(context: click.Context, /, out: Path, **values: Any) -> None:
    """Train a model. If a run is interrupted, the same command resumes it.

    Settings are taken from the first of these that has them: the flags, --config, --preset, the data set's defaults,
    the architecture's defaults, and the defaults shown here.
    """
    import pandas as pd

    from routelens.drawing import save_figure
    from routelens.training.figure import plot_training
    from routelens.training.run_files import RunFiles
    from routelens.training.train import train

    typed = {name for name in values if context.get_parameter_source(name) is not ParameterSource.DEFAULT}
    model = train(out, **{name: values[name] for name in typed})
    if "collapsed" not in model.info:  # under torchrun, only the first process has the results
        return
    history = pd.DataFrame(model.info["history"])
    output = Output(out.parent, written=[out, RunFiles(out).history])
    output.written += save_figure(plot_training(history), RunFiles(out).beside("history"))
    output.written += [RunFiles(out).steps] * model.info["settings"]["keep_checkpoints"]
    if model.info["settings"]["record_agreement"]:
        from routelens.analyses.agreement import plot_agreement_history

        output.written += save_figure(plot_agreement_history(history), RunFiles(out).beside("agreement"))
    last = history.tail(1).filter(["step", "train_loss", "loss", "accuracy", "entropy_sum"])
    output.show(last.assign(best_accuracy=history.accuracy.max(), collapsed=model.info["collapsed"]))
    output.done()
