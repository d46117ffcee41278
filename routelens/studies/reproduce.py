"""From the names of studies to their results: plan, do the runs that are missing, and publish."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from routelens.errors import InputError, JobError, unknown
from routelens.files import sole_writer, write_text
from routelens.studies.execution import Job
from routelens.studies.executors import Executor, local_devices, run_locally, run_on_slurm
from routelens.studies.gathering import save_study
from routelens.studies.planning import Plan, Planner
from routelens.studies.results import StudyResults, load_results
from routelens.studies.runs import Run, Runs
from routelens.studies.study import SCALES, bundled_studies, read_study
from routelens.user_code import run_plugins

log = logging.getLogger("routelens")
ATTEMPTS = 3  # for a run whose worker was lost. One that failed by itself is not tried again.


def reproduce(
    *studies: str | Path,
    scale: str = "quick",
    data: str | Path | None = None,
    out: str | Path = "figures",
    runs: str | Path = "runs",
    plugins: Iterable[str | Path] | str | Path = (),
    data_dir: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    threads: int = 1,
    slurm: bool | Mapping[str, Any] = False,
    show: Callable[[Path], None] | None = None,
) -> dict[str, StudyResults]:
    """Run studies: train and measure whatever they still lack, and write their tables and figures.

    - `studies`: names of bundled studies, or paths of TOML files. With none, all the bundled studies run.
    - `scale`: how much to train: `"smoke"`, `"quick"` or `"paper"`.
    - `data`: a data set's name or path, in place of each study's own.
    - `out`: the folder in which each study gets a folder of results.
    - `runs`: the folder of checkpoints, which studies share.
    - `plugins`: Python files that register your routers and analyses. Runs take place in other processes, which know
      only these.
    - `data_dir`: where named data sets are kept.
    - `device`, `workers`, `threads`: where to train, how many runs at a time, and the CPU threads of each.
    - `slurm`: true to submit the runs to Slurm, or a dict of Slurm's options.
    - `show`: a function that is called with each folder of results once it is written.

    Returns a dict of each study's results by its name, as `load_results` gives them.
    """
    devices = local_devices("auto" if slurm else device, workers, threads)
    known, plans = plan_studies(studies, scale, data, runs, plugins, data_dir)
    out = Path(out)
    if all(plan.missing for plan in plans):
        for plan in plans:
            save_study(plan, out)
        raise InputError(f"{plans[0].study.name} cannot run: {plans[0].missing}")
    warn_of_missing_data(plans)
    options = dict(slurm) if isinstance(slurm, Mapping) else {}
    on_slurm = partial(run_on_slurm, logs=Path(runs) / "slurm", options=options, device=device)
    results = {}
    with ExitStack() as claims:
        for plan in plans:  # a folder that is taken, or cannot be written, is better found before the training
            claims.enter_context(sole_writer(out / plan.folder_name))
        failed = run_missing(known, on_slurm if slurm else partial(run_locally, devices=devices), threads)
        for plan in plans:
            results[plan.study.name] = load_results(folder := save_study(plan, out))
            if show:
                show(folder)
    if failed:
        raise JobError(f"{len(failed)} of {len(known.by_key)} runs failed; see {failed[0].failure}")
    return results


def plan_studies(
    names: Iterable[str | Path],
    scale: str,
    data: str | Path | None,
    runs: str | Path,
    plugins: Iterable[str | Path] | str | Path,
    data_dir: str | Path | None,
    dry: bool = False,
) -> tuple[Runs, list[Plan]]:
    if scale not in SCALES:
        raise unknown("scale", scale, SCALES)
    files = tuple(Path(each).absolute() for each in ([plugins] if isinstance(plugins, str | Path) else plugins))
    run_plugins(files)
    studies = [read_study(name) for name in dict.fromkeys(names or bundled_studies())]
    if len({study.name for study in studies}) < len(studies):
        raise InputError("two of the studies have the same name, and would share a folder of results")
    known = Runs(Path(runs), files)
    planner = Planner(known, scale, str(data) if data else None, Path(data_dir) if data_dir else None, dry)
    return known, [planner.plan(study) for study in studies]


def warn_of_missing_data(plans: list[Plan]) -> None:
    for plan in plans:
        if plan.missing:
            log.warning("%s cannot run: %s", plan.study.name, plan.missing)


def run_missing(runs: Runs, execute: Executor, threads: int) -> list[Run]:
    """Returns the runs that failed."""
    # Seed by seed, so that a study that is cut short has every row.
    todo = sorted((run for run in runs.by_key.values() if not run.finished), key=lambda run: run.settings.seed)
    trained = sum(run.checkpoint.exists() for run in todo)
    log.info("%d runs: %d to train, and %d only to measure", len(runs.by_key), len(todo) - trained, trained)
    for run in todo:
        run.folder.mkdir(parents=True, exist_ok=True)
        run.failure.unlink(missing_ok=True)
    ended, lost = 0, todo
    for _ in range(ATTEMPTS):
        jobs, lost = [Job(run, threads, runs.plugins) for run in lost], []
        for job in execute(jobs) if jobs else ():
            run = job.run
            if run.finished or run.failure.exists():
                ended += 1
                log.info("[%d/%d] %s: %s", ended, len(todo), _described(run), "done" if run.finished else reason(run))
            else:
                lost.append(run)
                log.warning("%s lost its worker", _described(run))
    for run in lost:
        write_text(run.failure, f"its worker was lost {ATTEMPTS} times; it may be out of memory")
    return [run for run in todo if not run.finished]


def reason(run: Run) -> str:
    return "failed: " + run.failure.read_text(encoding="utf-8").partition("\n")[0]


def _described(run: Run) -> str:
    return f"{run.folder.name} ({run.label}, seed {run.settings.seed})"
