"""The one command for a borrowed GPU. It needs no network, and routelens need not be installed.

python benchmarks/on_gpu.py pack PHOTOS   at home: copy the photos, and swap the parts of their held-out faces
python benchmarks/on_gpu.py tests         the tests that use a GPU; further arguments go to pytest
python benchmarks/on_gpu.py speed         the tables of speed.py; further arguments go to it
python benchmarks/on_gpu.py faces         the face study at its quick scale, one whole seed after another

Each of the last three writes as it goes, and stops at its time limit. The exit status is 1 unless it finished.
"""

import argparse
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # this checkout's routelens is imported late, inside the time limit

PACK_MEGABYTES = 35  # with the checkout, under 50
GPU_TESTS = [
    "tests/training/test_runs.py::test_training_on_a_gpu",
    "tests/test_other_machines.py::test_commands_run_on_a_gpu",
    "tests/kernels",
]
# Compiling takes minutes, so all that needs none comes first.
SPEED_JOBS = {"uncompiled": ["--no-compile"], "routing": ["routing"], "steps": ["steps"]}
PROGRESS = "faces.zip"
GRACE_SECONDS = 8


def pack(photos: Path, folder: Path, study: str) -> None:
    """Swapping needs dlib, which GPU images lack."""
    from routelens.data.sources import find_data
    from routelens.errors import InputError
    from routelens.studies.faces import swap_held_out_faces
    from routelens.studies.study import read_study
    from routelens.training.setup import completed

    def refuse_if_large(path: Path) -> None:
        files = (Path(place, name) for place, _, names in os.walk(path, followlinks=True) for name in names)
        if (megabytes := sum(file.stat().st_size for file in files) / 1e6) > PACK_MEGABYTES:
            raise InputError(f"{megabytes:.0f} MB is over a pack's limit of {PACK_MEGABYTES} MB; give fewer photos")

    if folder.exists() or photos.resolve() in folder.resolve().parents:
        raise InputError(f"{folder} exists or lies among the photos; delete it, or choose another --pack")
    if not photos.is_dir() or (data := find_data(photos)).format != "folder":
        raise InputError(f"{photos} is not a folder of faces and other images")
    refuse_if_large(photos)
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch, "pack")
        settings = completed(read_study(study).cells("quick")[0].settings, data)
        swapped = swap_held_out_faces(data, settings, Path(scratch))
        shutil.copytree(photos, made / "data" / photos.resolve().name)
        shutil.copytree(swapped, made / "swapped")
        refuse_if_large(made)
        shutil.copytree(made, folder)
    print(f"Wrote {folder}")


def faces(options: argparse.Namespace) -> bool:
    """After each seed, faces.zip gets the study's results so far, and what a bare machine needs to go on from there."""
    from routelens.files import replacing
    from routelens.studies.executors import local_devices, run_locally
    from routelens.studies.gathering import save_study
    from routelens.studies.planning import Planner
    from routelens.studies.reproduce import run_missing
    from routelens.studies.runs import Runs
    from routelens.studies.study import read_study

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("routelens").setLevel(logging.INFO)
    runs, pack = Runs(options.runs), options.pack.absolute()
    for earlier in filter(Path.exists, [pack / PROGRESS, options.out / PROGRESS]):
        with ZipFile(earlier) as archive:
            archive.extractall(runs.folder)
    photos = next(filter(Path.is_dir, (pack / "data").iterdir()))
    plan = Planner(runs, "quick", str(photos), swapped=pack / "swapped").plan(read_study(options.study))
    execute = partial(run_locally, devices=local_devices(options.device, options.workers, 1))
    seeds = sorted({run.settings.seed for _, run, _ in plan.rows})
    # Starting again at the first seed would write less than an earlier call has.
    unfinished = min((run.settings.seed for _, run, _ in plan.rows if not run.finished), default=seeds[-1] + 1)
    for seed in (each for each in seeds if each >= unfinished - 1):
        rows = [row for row in plan.rows if row[1].settings.seed <= seed]
        runs.by_key = {run.folder.name: run for _, run, _ in rows}
        if failed := run_missing(runs, execute, 1):
            print(failed[0].failure.read_text(encoding="utf-8"))
            return False
        results = save_study(replace(plan, rows=rows), runs.folder / "results")
        with replacing(options.out / PROGRESS) as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
            for path in [*results.iterdir(), *(run.result_path(measurement) for _, run, measurement in rows)]:
                archive.write(path, path.relative_to(runs.folder))
        print(f"Seed {seed} is whole.\n\n{(results / 'table.md').read_text(encoding='utf-8')}")
    return True


def run_until(deadline: float, arguments: list[str], log: Path) -> bool:
    """Run Python with its output added to `log`. At the deadline it is ended, with all that it started."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with log.open("a", encoding="utf-8") as file:
        child = subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=file, env=env, process_group=0)
        try:
            return child.wait(max(0, deadline - time.monotonic())) == 0
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGINT)  # on which pytest prints the failures so far
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)
            print("\nStopped at the time limit.", file=file)
            return False
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def jobs_of(options: argparse.Namespace, more: list[str], given: list[str]) -> list[list[str]]:
    if options.part == "faces":
        return [[__file__, *given, "--unlimited"]]
    if options.part == "tests":
        tests = [str(ROOT / each) for each in GPU_TESTS]
        return [["-m", "pytest", "-v", "--tb=short", "-n", str(options.workers), *tests, *more]]
    speed = [str(ROOT / "benchmarks/speed.py"), "--device", options.device]
    chosen = {"chosen": more} if more else SPEED_JOBS
    return [[*speed, *each, "--out", str(options.out / f"speed-{name}.csv")] for name, each in chosen.items()]


def run_part(options: argparse.Namespace, jobs: list[list[str]]) -> bool:
    """Each job has an equal share of the time that is left."""
    deadline = time.monotonic() + 60 * options.minutes

    from harness import hardware

    from routelens.devices import find_device

    about, log = hardware(find_device(options.device)), options.out / f"{options.part}.log"
    options.out.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8") as file:
        print(about, file=file)
    finished = [
        run_until(time.monotonic() + (deadline - time.monotonic()) / (len(jobs) - done), job, log)
        for done, job in enumerate(jobs)
    ]
    print(*log.read_text(encoding="utf-8", errors="replace").splitlines()[-80:], sep="\n")
    print(f"{'Finished' if all(finished) else 'Not finished'}. The results are in {options.out}")
    return all(finished)


def main(given: list[str]) -> int:
    from routelens.errors import InputError

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("part", choices=["pack", "tests", "speed", "faces"])
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or "gpu-results", help="$OUT, or %(default)s")
    parser.add_argument("--minutes", type=float, default=8.5, help="the time limit; %(default)s")
    parser.add_argument("--device", default="cuda", help="%(default)s")
    parser.add_argument("--pack", type=Path, default="gpu-pack", help="what pack writes and faces reads; %(default)s")
    parser.add_argument("--study", default="faces", help="or a TOML file like it")
    parser.add_argument("--runs", type=Path, default="runs", help="where faces keeps its checkpoints; %(default)s")
    parser.add_argument("--workers", type=int, default=4, help="tests, or runs of faces, at a time; %(default)s")
    parser.add_argument("--unlimited", action="store_true", help="run faces in this process, with no time limit")
    options, more = parser.parse_known_args(given)
    if options.part in ("pack", "faces") and len(more) != (options.part == "pack"):
        parser.error("pack takes one folder of photos, and faces takes none")
    if options.part == "faces" and not (options.pack / "data").is_dir():
        parser.error(f"there is no pack at {options.pack}; make it at home with: pack PHOTOS")
    try:
        if options.part == "pack":
            pack(Path(more[0]), options.pack, options.study)
            return 0
        if options.part == "faces" and options.unlimited:
            return int(not faces(options))
        return int(not run_part(options, jobs_of(options, more, given)))
    except InputError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
