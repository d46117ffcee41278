from pathlib import Path

import click

from routelens.cli.options import device_option, out_option, seed_option
from routelens.cli.output import Output

SETTINGS = {"arch": "capsnet-small", "data": "sample", "epochs": 10}


@click.command("demo")
@out_option("routelens-demo")
@click.option("--overwrite", is_flag=True, help="Replace a checkpoint that is already in --out.")
@device_option
@seed_option
def command(out: Path, overwrite: bool, device: str, seed: int) -> None:
    """Train a small CapsNet on the bundled sample, and report on its routing."""
    from routelens.cli.reporting import open_report, publish
    from routelens.report.page import Report
    from routelens.training.train import train

    checkpoint, output = out / "ckpt.pt", Output.claimed(out, overwrite=overwrite)
    train(checkpoint, device=device, overwrite=overwrite, seed=seed, **SETTINGS)  # type: ignore[arg-type]
    output.say(f"Wrote {checkpoint}\n")
    publish(Report({checkpoint.stem: open_report(model=str(checkpoint), device=device, seed=seed)}), output)
