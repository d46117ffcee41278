"""Where jobs run: in processes on this machine, or on Slurm through submitit. Each yields jobs as they end."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from routelens.devices import find_device
from routelens.errors import InputError, JobError, first_line
from routelens.processes import end_with_parent, without_main_script
from routelens.studies.execution import Job

Executor = Callable[[list[Job]], Iterator[Job]]
SQUEUE = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
SLURM_MEMORY = "8G"  # many clusters give a job that asks for none too little to import torch
POLL_SECONDS = 10


def local_devices(device: str, workers: int | None, threads: int) -> list[str]:
    """One entry for each worker: the GPUs in turn, or the CPU as often as it has cores for."""
    found = find_device(device)
    if found.type == "cpu":
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return ["cpu"] * (workers or max(1, cores // threads))
    if found.type != "cuda":  # there is only one, and "auto" lets a run leave it for the CPU
        return [device] * (workers or 1)
    gpus = [str(found)] if ":" in device else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [gpus[index % len(gpus)] for index in range(workers or len(gpus))]


def run_locally(jobs: list[Job], devices: list[str]) -> Iterator[Job]:
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    # Forked from a process that has done the slow imports, a worker starts in milliseconds.
    multiprocessing.set_forkserver_preload(["routelens.studies.execution", "torch._dynamo", "scipy.stats"])
    free: SimpleQueue[str] = SimpleQueue()
    for device in devices:
        free.put(device)

    def in_own_process(job: Job) -> Job:
        """A shared pool would fail every job when one worker dies."""
        device = free.get()
        try:
            with suppress(BrokenExecutor), ProcessPoolExecutor(1, context, end_with_parent) as process:
                with without_main_script():
                    running = process.submit(replace(job, device=device))
                running.result()
        finally:
            free.put(device)
        return job

    threads = ThreadPoolExecutor(len(devices))
    try:
        for future in as_completed([threads.submit(in_own_process, job) for job in jobs]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)


def run_on_slurm(jobs: list[Job], logs: Path, options: dict[str, Any], device: str) -> Iterator[Job]:
    """`options` are submitit's Slurm parameters, such as partition, time and gpus_per_node."""
    import submitit

    # Slurm reads % and \ in a log's path as patterns, and a line break would end the #SBATCH line that holds it.
    if odd := re.search(r"[%\\\n\r]", str(logs.absolute())):
        raise InputError(f"Slurm cannot use a path with {odd[0]!r} in it; choose another --runs")
    if not isinstance(options.get("time", 0), int):  # submitit does sums with it, but only once a job is pre-empted
        raise InputError(f"give Slurm's time in whole minutes, such as time=600, not {options['time']}")
    jobs = [replace(job, device=device) for job in jobs]
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=20)
        usual: dict[str, Any] = {"job_name": "routelens", "time": 240, "cpus_per_task": jobs[0].threads}
        usual |= {} if any(key.startswith("mem") for key in options) else {"mem": SLURM_MEMORY}
        executor.update_parameters(**usual | options)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"cannot use Slurm: {first_line(error)}") from error
    submitted: dict[Any, Job] = {}
    try:
        # Slurm's default MaxArraySize is 1,001.
        for part in (jobs[start : start + 1000] for start in range(0, len(jobs), 1000)):
            submitted |= dict(zip(executor.submit_array(part), part, strict=True))
        while submitted:
            time.sleep(POLL_SECONDS)
            # submitit's own wait asks sacct, and so never sees a killed job on a cluster without accounting.
            queue = subprocess.run(SQUEUE, capture_output=True, text=True, check=False)
            for ended in [
                each for each in submitted if not queue.returncode and each.job_id not in queue.stdout.split()
            ]:
                yield submitted.pop(ended)
    except submitit.core.utils.FailedJobError as error:
        raise JobError(f"Slurm did not take the jobs: {first_line(error)}") from error
    finally:
        for unfinished in submitted:
            unfinished.cancel(check=False)
