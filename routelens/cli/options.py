"""Options that several commands share."""

import tomllib
from ast import literal_eval
from collections.abc import Callable
from contextlib import closing, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click

from routelens.iterations import parse_counts
from routelens.user_code import run_plugins

Decorator = Callable[[Any], Any]
PLUGIN_HELP = "Run this Python file first, so that it can register a router or an analysis."
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
ANY_FOLDER = click.Path(file_okay=False, path_type=Path)  # it need not exist yet


def together(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def name_value_pairs(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Repeated NAME=VALUE as a dict. Values are Python or TOML literals, and a bare word is text."""
    values = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise click.BadParameter(f"write {pair!r} as NAME=VALUE")
        values[name.replace("-", "_")] = _value(text)
    return values


def _value(text: str) -> Any:
    for read in (literal_eval, lambda text: tomllib.loads(f"value = {text}")["value"]):
        with suppress(ValueError, SyntaxError):
            return read(text)
    return text


def iters_option(default: str | None = None, shown: str = "the model's own") -> Decorator:
    return click.option(
        "--iters",
        "--iterations",
        "iters",
        default=default,
        callback=lambda context, option, text: None if text is None else parse_counts(text),
        show_default=True if default else shown,
        help="The routing iteration counts to run at, such as 3, 1..10 or 2,3,5,10.",
    )


plugin_option = click.option(
    "--plugin",
    type=FILE,
    multiple=True,
    expose_value=False,
    callback=lambda context, option, paths: run_plugins(paths),
    help=PLUGIN_HELP,
)
data_dir_option = click.option(
    "--data-dir",
    type=ANY_FOLDER,
    envvar="ROUTELENS_DATA",
    show_envvar=True,
    help="Where named data sets are kept.",
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    show_default=True,
    help="Seed of every random choice.",
)
limit_option = click.option(
    "--limit", type=click.IntRange(1), help="Use only this many examples: images, scenes or passages of text."
)
batch_size_option = click.option(
    "--batch-size",
    type=click.IntRange(1),
    callback=lambda context, option, size: size or (8 if str(context.params.get("model")).startswith("hf:") else 64),
    show_default="64; 8 for hf:NAME",
    help="How many examples to run at a time.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the table as JSON.")


def device_option(command: Callable[..., Any]) -> Any:
    @wraps(command)
    def run(device: str, **given: Any) -> Any:
        from routelens.devices import or_on_cpu

        def attempt(name: str) -> Any:
            with closing(click.get_current_context()):  # a second attempt claims the output folder again
                return command(device=name, **given)

        return or_on_cpu(attempt, device)

    return click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, cuda:N or mps.")(run)


def out_option(default: str = "results", help: str = "Folder to write to.") -> Decorator:
    return click.option("--out", type=ANY_FOLDER, default=default, show_default=True, help=help)


by_option = click.option(
    "--by",
    help="Give results for each group. Group by label, correct, example, file (for texts), or a key of dict batches.",
)
output_options = together(
    out_option(),
    click.option(
        "--overwrite",
        is_flag=True,
        help="Delete the earlier results in --out. By default they move to its folder earlier/.",
    ),
    json_option,
)
foreign_options = together(
    click.option(
        "--weights", type=click.Path(path_type=Path), help="The weights of your own model, as a saved state dict."
    ),
    click.option(
        "--model-arg",
        "model_args",
        multiple=True,
        metavar="NAME=VALUE",
        callback=name_value_pairs,
        help="An argument of your model's constructor. May be repeated.",
    ),
    click.option(
        "--input-size", type=click.IntRange(1, 4096), help="Resize images to this many pixels a side for your model."
    ),
    click.option(
        "--input-mean",
        type=float,
        multiple=True,
        help="Subtract this from the pixels. Give it once, or once for each channel.",
    ),
    click.option(
        "--input-std",
        type=click.FloatRange(0, min_open=True),
        multiple=True,
        help="Then divide the pixels by this. Give it once, or once for each channel.",
    ),
    click.option(
        "--prepare",
        metavar="FILE.py:function",
        help="A function that then turns a batch of images into your model's input.",
    ),
    click.option(
        "--scores", help="Where the class scores are in your model's output: an index, a key, or FILE.py:function."
    ),
    click.option(
        "--iters-attr", help="The attribute that holds your model's iteration count.", show_default="found by trial"
    ),
)
model_options = together(
    click.option(
        "--model",
        required=True,
        help="A checkpoint, your own model as FILE.py:Class, a Hugging Face model as hf:NAME, or a saved trace.",
    ),
    foreign_options,
    plugin_option,
)
data_options = together(
    click.option(
        "--data",
        help="A data set's name or path. For a language model, a text file or a folder of them.",
        show_default="the checkpoint's",
    ),
    click.option("--context", type=click.IntRange(2), help="Tokens in a passage of text.", show_default="256"),
    data_dir_option,
    click.option(
        "--split",
        type=click.Choice(["test", "train", "validation"]),
        default="test",
        show_default=True,
        help="The part of the data to use. validation is what `train --validation` held out.",
    ),
    click.option(
        "--rotate",
        type=click.FloatRange(0, 180),
        help="Rotate each image by up to this many degrees.",
        show_default="as the data set does",
    ),
    click.option(
        "--shift",
        type=click.IntRange(0),
        help="Shift each image by up to this many pixels.",
        show_default="as the data set does",
    ),
    limit_option,
    batch_size_option,
    device_option,
    seed_option,
)
analysis_options = together(model_options, data_options, output_options)
swapped_options = together(
    click.option("--swapped", type=FOLDER, required=True, help="The --out folder of swap-faces or swap-parts."),
    click.option("--data", type=FOLDER, help="The folder that the models trained on.", show_default="the checkpoint's"),
    click.option("--all-faces", is_flag=True, help="Also score the images that the model trained on."),
)
