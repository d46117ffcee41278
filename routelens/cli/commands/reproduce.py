from functools import partial
from pathlib import Path
from typing import Any

import click

from routelens.cli import options
from routelens.cli.output import Output
from routelens.errors import InputError, JobError
from routelens.files import sole_writer
from routelens.plugins import run_plugins
from routelens.studies.study import SCALES, bundled_studies, read_study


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
def command(
    names: tuple[str, ...],
    scale: str,
    data: str | None,
    dry_run: bool,
    runs: Path,
    workers: int | None,
    threads: int,
    slurm: bool,
    slurm_option: dict[str, Any],
    plugins: tuple[Path, ...],
    data_dir: Path | None,
    device: str,
    out: Path,
) -> None:
    """Train what a study needs, and set its numbers beside the published ones.

    A STUDY is a bundled one's name or a TOML file. With none, all bundled studies run.
    """
    studies = [read_study(name) for name in dict.fromkeys(names or bundled_studies())]
    if len({study.name for study in studies}) < len(studies):
        raise InputError("two of the studies have the same name, and would share a folder of results")

    from routelens.studies.executors import local_devices, run_locally, run_on_slurm
    from routelens.studies.gathering import publish
    from routelens.studies.planning import Planner
    from routelens.studies.reproduce import run_missing
    from routelens.studies.runs import Runs

    plugins = tuple(path.absolute() for path in plugins)
    run_plugins(plugins)
    slurm = slurm or bool(slurm_option)
    devices = local_devices("auto" if slurm else device, workers, threads)
    known = Runs(runs, plugins)
    plans = [Planner(known, scale, data, data_dir, dry_run).plan(study) for study in studies]
    if all(plan.missing for plan in plans) and not dry_run:
        for plan in plans:
            publish(plan, out)
        raise InputError(f"{plans[0].study.name} cannot run: {plans[0].missing}")
    for plan in plans:
        if plan.missing:
            click.echo(f"{plan.study.name} cannot run: {plan.missing}", err=True)
    if dry_run:
        return _estimate(plans, devices, threads)

    for plan in plans:  # a folder that is taken, or cannot be written, is better found before the training than after
        click.get_current_context().with_resource(sole_writer(out / plan.folder_name))
    output = Output(out)
    on_slurm = partial(run_on_slurm, logs=runs / "slurm", options=slurm_option, device=device)
    failed = run_missing(known, on_slurm if slurm else partial(run_locally, devices=devices), threads, plugins)
    for plan in plans:
        folder = publish(plan, out)
        output.written.append(folder)
        if not plan.missing:
            _show(folder, output)
    output.done()
    if failed:
        raise JobError(f"{len(failed)} of {len(known.by_key)} runs failed; see {failed[0].failure}")


def _show(folder: Path, output: Output) -> None:
    from routelens.results.folder import load_results
    from routelens.results.tables import as_words, differences_as_words, footnotes

    results = load_results(folder)
    output.show(as_words(results.summary, results.about), "\n{title}\n{caption}".format_map(results.about))
    output.say("\n".join(footnotes(results.summary)))
    if results.differences is not None:
        output.show(*differences_as_words(results.differences, results.about))


def _estimate(plans: list[Any], devices: list[str], threads: int) -> None:
    import torch

    from routelens.studies.estimate import list_runs

    torch.set_num_threads(threads)
    table = list_runs(plans, torch.device(devices[0]))
    click.echo(table.to_string(index=False, float_format="{:.1f}".format))
    hours = table.minutes.sum() / 60
    click.echo(
        f"{(table.state != 'finished').sum()} of {len(table)} runs are unfinished: about {hours:.2f} hours of "
        f"training on one worker, or {hours / len(devices):.2f} on the {len(devices)} here. Testing comes on top."
    )
