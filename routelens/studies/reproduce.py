"""Doing the runs that plans still need."""

import logging
from pathlib import Path

from routelens.files import write_text
from routelens.studies.execution import Job
from routelens.studies.executors import Executor
from routelens.studies.runs import Run, Runs

log = logging.getLogger("routelens")
ATTEMPTS = 3  # for a run whose worker was lost. One that failed by itself is not tried again.


def run_missing(runs: Runs, execute: Executor, threads: int, plugins: tuple[Path, ...] = ()) -> list[Run]:
    """Returns the runs that failed."""
    todo = [run for run in runs.by_key.values() if not run.finished]
    trained = sum(run.checkpoint.exists() for run in todo)
    log.info("%d runs: %d to train, and %d only to measure", len(runs.by_key), len(todo) - trained, trained)
    for run in todo:
        run.folder.mkdir(parents=True, exist_ok=True)
        run.failure.unlink(missing_ok=True)
    ended, lost = 0, todo
    for _ in range(ATTEMPTS):
        jobs, lost = [Job(run, threads, plugins) for run in lost], []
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
