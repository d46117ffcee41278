from functools import partial
from pathlib import Path
from typing import Any

import click

from routelens.cli import options
from routelens.cli.output import Output
from routelens.studies.study import SCALES, bundled_studies


@click.command("reproduce", epilog=f"\b\nBundled studies:\n  {f'{chr(10)}  '.join(bundled_studies())}")
@click.argument("names", nargs=-1, metavar="[STUDY]...")
@click.option("--scale", type=click.Choice(SCALES), default="quick", show_default=True, help="How much to train.")
@click.option("--data", help="A data set's name or path, in place of each study's own.")
@click.option("--dry-run", is_flag=True, help="List the runs and estimate their time.")
@click.option(
    "--runs", type=options.ANY_FOLDER, default="runs", show_default=True, help="Where checkpoints are kept and shared."
)
@click.option("--workers", type=click.IntRange(1), help="Runs at a time.", show_default="one a GPU, or one a core")
@click.option("--threads", type=click.IntRange(1), default=1, show_default=True, help="CPU threads of each run.")
@click.option("--slurm", is_flag=True, help="Submit the runs to Slurm.")
@click.option(
    "--slurm-option",
    multiple=True,
    callback=options.name_value_pairs,
    help="NAME=VALUE, such as partition=gpu, gpus_per_node=1 or time=600 (minutes). May be repeated.",
)
@click.option("--plugin", "plugins", type=options.FILE, multiple=True, help=options.PLUGIN_HELP)
@options.together(options.data_dir_option, options.device_option, options.out_option("figures"))
def command(names: tuple[str, ...], dry_run: bool, slurm: bool, slurm_option: dict[str, Any], **given: Any) -> None:
    """Train what a study needs, and set its numbers beside the published ones.

    A STUDY is a bundled one's name or a TOML file. With none, all bundled studies run.
    """
    from routelens.studies.reproduce import reproduce

    if dry_run:
        return _estimate(names, slurm or bool(slurm_option), **given)
    output = Output(given["out"])
    try:
        reproduce(*names, slurm=slurm_option or slurm, show=partial(_show, output=output), **given)
    finally:
        if output.written:
            output.done()


def _show(folder: Path, output: Output) -> None:
    from routelens.studies.results import load_results
    from routelens.studies.tables import as_words, differences_as_words, footnotes

    output.written.append(folder)
    if (results := load_results(folder)).runs is None:
        return
    output.show(as_words(results.summary, results.about), "\n{title}\n{caption}".format_map(results.about))
    output.say("\n".join(footnotes(results.summary)))
    if results.differences is not None:
        output.show(*differences_as_words(results.differences, results.about))


def _estimate(
    names: tuple[str, ...], slurm: bool, device: str, workers: int | None, threads: int, out: Path, **planning: Any
) -> None:
    import torch

    from routelens.devices import find_device
    from routelens.studies.estimate import list_runs
    from routelens.studies.executors import local_devices
    from routelens.studies.reproduce import plan_studies, warn_of_missing_data

    devices = local_devices("auto" if slurm else device, workers, threads)
    _, plans = plan_studies(names, **planning, dry=True)
    warn_of_missing_data(plans)
    torch.set_num_threads(threads)
    table = list_runs(plans, find_device(devices[0]))
    click.echo(table.to_string(index=False, float_format="{:.1f}".format))
    hours = table.minutes.sum() / 60
    click.echo(
        f"{(table.state != 'finished').sum()} of {len(table)} runs are unfinished: about {hours:.2f} hours of "
        f"training on one worker, or {hours / len(devices):.2f} on the {len(devices)} here. Testing comes on top."
    )
