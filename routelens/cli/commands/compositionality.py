from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from routelens.cli import options
from routelens.cli.output import Output
from routelens.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

HELD_OUT = {
    "yes": "held-out images",
    "no": "images, some of which it trained on",
    "unknown": "images, which it may have trained on",
}


@click.command("compositionality")
@click.option(
    "--model",
    "models",
    multiple=True,
    required=True,
    help="One checkpoint or several, CNNs included, or your own model as FILE.py:Class.",
)
@click.argument("more_models", nargs=-1, metavar="[MORE CHECKPOINTS]")
@options.foreign_options
@options.swapped_options
@click.option(
    "--face-class",
    help="The name or number of the class that stands for faces.",
    show_default="the class that holds these faces",
)
@options.together(
    options.limit_option,
    options.batch_size_option,
    options.device_option,
    options.seed_option,
    options.plugin_option,
    options.output_options,
)
def command(
    models: tuple[str, ...],
    more_models: tuple[str, ...],
    swapped: Path,
    device: str,
    seed: int,
    out: Path,
    as_json: bool,
    overwrite: bool,
    **foreign: Any,
) -> None:
    """Does a model's face score fall when the parts of a face are swapped? (Venkataraman et al.)

    Swapped faces are compared with intact ones, and with controls that have the same edits but no swap.
    """
    import pandas as pd

    from routelens.analyses.compositionality import (
        against_baselines,
        plot_compositionality,
        score_faces,
        summarise,
        summarise_by_pair,
    )
    from routelens.cli.several import open_models
    from routelens.csv_files import write_csv
    from routelens.devices import find_device
    from routelens.drawing import save_figure

    scoring = {name: foreign.pop(name) for name in ("face_class", "data", "all_faces", "limit", "batch_size")}
    networks = open_models(models + more_models, "cpu", seed, foreign)
    output = Output.claimed(out, as_json, overwrite)
    scored = {}
    for name, network in networks.items():
        try:
            scored[name] = score_faces(network.to(find_device(device)), swapped, size=foreign["input_size"], **scoring)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        network.cpu()

    def stacked(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)

    runs = _runs(networks)
    table = stacked({name: summarise(faces, seed) for name, faces in scored.items()}).merge(runs, on="model")
    by_pair = stacked({name: summarise_by_pair(faces, seed) for name, faces in scored.items()})
    caption = _caption(table)
    with output.saving("compositionality") as folder:
        write_csv(table, folder / "compositionality.csv")
        for name, more in {"pairs": by_pair, "faces": stacked(scored)}.items():
            write_csv(more.merge(runs[["model", "data"]], on="model"), folder / f"compositionality_{name}.csv")
        save_figure(plot_compositionality(table, caption), folder / "compositionality")
    if as_json:
        output.show(table)
    else:
        _print(table, caption, output)
    for name, rows in table.groupby("model", sort=False):
        output.say(f"{name}, against the in_place control: {against_baselines(rows)}")
    for name in runs.model[runs.collapsed]:
        output.say(f"{name} is a collapsed run: it is hardly better than guessing, so its fall means nothing.")
    output.done()


def _runs(networks: dict[str, nn.Module]) -> pd.DataFrame:
    """What the checkpoints say of their training. Runs that differ only in seed form a group."""
    import pandas as pd

    infos = {name: getattr(network, "info", {}) for name, network in networks.items()}
    runs = pd.DataFrame(
        {
            "model": name,
            "data": info.get("data_name") or Path(info.get("data_path", "unknown data")).name,
            "accuracy": (info.get("history") or [{}])[-1].get("accuracy", float("nan")),
            "collapsed": info.get("collapsed", False),
            "group": repr(info["settings"] | {"seed": 0}) if "settings" in info else name,
        }
        for name, info in infos.items()
    )
    return runs.assign(group=runs.groupby("group").model.transform(", ".join))


def _caption(table: pd.DataFrame) -> str:
    intact = table[table.control == "intact"]
    lines = (
        f"Trained on {row.data}; class {row.face_class!r} on {row.faces:,} {HELD_OUT[row.held_out]}"
        for row in intact.itertuples()
    )
    return ". ".join(dict.fromkeys(lines))


def _print(table: pd.DataFrame, caption: str, output: Output) -> None:
    import pandas as pd

    def with_interval(name: str, form: str) -> pd.Series:
        value, low, high = (table[name + end].map(form.format) for end in ("", "_low", "_high"))
        return value + (" [" + low + ", " + high + "]").where(table[f"{name}_low"].notna(), "")

    aurocs = {name: with_interval(name, "{:.2f}") for name in ("auroc", "template_auroc", "patches_auroc")}
    table = table.assign(fall=with_interval("fall", "{:.1%}"), **aurocs)
    intact = table[table.control == "intact"].rename(columns={"control_mean": "intact", "swapped_mean": "swapped"})
    output.show(intact[["model", "entropy", "measure", "intact", "swapped", "fall"]], caption)
    scores = table[table.measure == "score"]
    rows = [scores[["model", "control", "auroc"]]]
    for name in ("template", "patches") if (table.people > 1).all() else ():
        # Models that were scored on different faces have different baselines.
        shared = scores.groupby("control")[f"{name}_auroc"].nunique().max() == 1
        rows += [scores.assign(model=name if shared else f"{name}, for " + scores.model, auroc=scores[f"{name}_auroc"])]
    wide = pd.concat(rows).pivot_table("auroc", "model", "control", aggfunc="first", sort=False)
    output.show(
        wide.rename_axis(columns=None).reset_index(),
        "\nAUROC of the score: the chance that a control outscores a swapped face. Brackets are 95% intervals.",
    )
    if (table.people == 1).any():
        output.say("There are no intervals, because all the faces are of one person.")
