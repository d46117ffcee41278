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


@click.command("demo")
@out_option("routelens-demo")
@click.option("--overwrite", is_flag=True, help="Replace checkpoints that are already in --out.")
@device_option
@seed_option
def command(out: Path, overwrite: bool, device: str, seed: int) -> None:
    """Train a small CapsNet on bundled images and a model of scenes, and compare their routing."""
    from routelens.cli.reporting import open_report, publish
    from routelens.report.page import Report
    from routelens.training.train import train

    output, reports = Output.claimed(out, overwrite=overwrite), {}
    for name, settings in MODELS.items():
        train(checkpoint := out / f"{name}.pt", device=device, overwrite=overwrite, seed=seed, **settings)
        output.say(f"Wrote {checkpoint}\n")
        reports[settings["arch"]] = open_report(model=str(checkpoint), device=device, seed=seed)
    publish(Report(reports, folders=("", "scenes")), output)
