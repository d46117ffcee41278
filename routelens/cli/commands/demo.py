import logging
from functools import partial
from pathlib import Path
from typing import Any

import click

from routelens.cli.options import device_option, out_option, seed_option
from routelens.cli.output import Output

# By the name of each checkpoint. The first hardly uses its routing, and the second cannot do without.
MODELS: dict[str, dict[str, Any]] = {
    "ckpt": {"arch": "capsnet-small", "data": "sample", "epochs": 10},
    "scenes": {"arch": "scene-caps", "data": "scenes", "router": "leave-one-out", "epochs": 1},
}
PLAN = (
    "This demo trains two capsule networks, and tests each on examples that it was not trained on. To see whether one "
    "needs its routing, it is tested again with routing switched off: each child then sends the same share to every "
    "parent. The network is not trained again for that test."
)
TASKS = {
    "ckpt": "to name the piece of clothing in a picture, on 2,400 Fashion-MNIST images.",
    "scenes": "to say which of 8 kinds of object are in a scene, on 64,000 generated scenes. An answer is right only "
    "if it names every kind that is there, and no other. A scene is not a picture, but a list of 16 parts, each with "
    "a kind, a place and a direction. Four parts in the right arrangement make an object. "
    "Each part is a child, and its object is its true parent. Some parts are decoys: they do not fit together, "
    "so they have no true parent. The model is never told the true parents.",
}


def _is_for_a_newcomer(record: logging.LogRecord) -> bool:
    """Each epoch's numbers are in the saved history, and the analyses' notes are on the page. Warnings remain."""
    return record.levelno > logging.INFO and record.funcName != "note"


@click.command("demo")
@out_option("routelens-demo")
@click.option("--overwrite", is_flag=True, help="Replace checkpoints that are already in --out.")
@device_option
@seed_option
def command(out: Path, overwrite: bool, device: str, seed: int) -> None:
    """Train a small CapsNet on bundled images and a model of scenes, and compare their routing."""
    from routelens.cli.reporting import open_report, publish, wrapped
    from routelens.devices import or_on_cpu
    from routelens.report.answers import INTRODUCTIONS
    from routelens.report.page import ModelReport, Report
    from routelens.training.train import train

    def report_of(checkpoint: Path, device: str) -> ModelReport:
        return open_report(model=str(checkpoint), device=device, seed=seed)

    output, reports = Output.claimed(out, overwrite=overwrite), {}
    log = logging.getLogger("routelens")
    log.addFilter(_is_for_a_newcomer)
    click.get_current_context().call_on_close(partial(log.removeFilter, _is_for_a_newcomer))
    output.say(f"{wrapped(INTRODUCTIONS['capsules'])}\n\n{wrapped(PLAN)}\n")
    for name, settings in MODELS.items():
        output.say(wrapped(f"Training {settings['arch']} {TASKS[name]}", others="  "))
        train(checkpoint := out / f"{name}.pt", device=device, overwrite=overwrite, seed=seed, **settings)
        output.say(f"Wrote {checkpoint}")
        reports[settings["arch"]] = or_on_cpu(partial(report_of, checkpoint), device)
    publish(Report(reports, folders=("", "scenes")), output, brief=True)
    output.say("Open it in a browser to see the evidence, and to explore the routing of single examples.")
