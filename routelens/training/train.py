"""`routelens.train`."""

import logging
import platform
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from routelens import __version__
from routelens.data.batches import TrainingBatches
from routelens.data.sources import FoundData, remember_place
from routelens.devices import or_on_cpu, true_float32
from routelens.kernels.memory import keep_freed_memory
from routelens.models import Network
from routelens.models.checkpoint import read_checkpoint
from routelens.presets import requested
from routelens.settings import Settings
from routelens.training import setup
from routelens.training.history import has_collapsed
from routelens.training.loop import Loop, MoreColumns
from routelens.training.process_group import ProcessGroup, process_group
from routelens.training.run_files import RunFiles
from routelens.training.schedules import Schedule
from routelens.training.step import Stepper
from routelens.user_code import files_of, names_code, short_name, source_digest

log = logging.getLogger("routelens")
LARGE_DATA = 4e9  # bytes of images, beside which memory is scarcer than time


def train(
    out: str | Path,
    *,
    preset: str | Iterable[str] = (),
    config: str | Path | None = None,
    data_dir: str | Path | None = None,
    device: str = "auto",
    overwrite: bool = False,
    also_record: MoreColumns | None = None,
    **settings: Any,
) -> Network:
    """Train a model, and save it with its history. If a run is interrupted, the same call resumes it.

    - `out`: the checkpoint to write.
    - `preset`: the names of groups of settings, such as `"p2"` for the recipe of Paik et al.
    - `config`: a TOML file of settings, which overrides the presets.
    - `data_dir`: where named data sets are kept.
    - `device`: where to train. `"auto"` takes a GPU if there is one.
    - `overwrite`: replace an existing `out`, once the new run has finished.
    - `also_record`: a function `also_record(model, test_rows)` that returns a dict of further columns for the history.
    - `settings`: any setting that `routelens train --help` lists, such as `arch="capsnet-small"` or `epochs=2`. They
      override `config`.

    Returns the trained model, in evaluation mode. Its history is in `model.info["history"]`.
    """
    asked = requested(preset, Path(config) if config else None, settings)
    files = RunFiles(Path(out), overwrite)

    def train_on(device: str) -> Network:
        with process_group(device) as processes, files.claimed() if processes.leads else nullcontext():
            return _train(asked, data_dir, files, processes, also_record)

    return or_on_cpu(train_on, device)


def _train(
    asked: dict[str, Any],
    data_dir: str | Path | None,
    files: RunFiles,
    processes: ProcessGroup,
    also_record: MoreColumns | None,
) -> Network:
    settings, data = setup.complete(asked, data_dir)
    training, scored = setup.split_data(settings, data)
    if training.dataset.stored.nbytes > LARGE_DATA:
        keep_freed_memory(False)
    settings = setup.fit_batch(settings, len(training.rows), processes.size)
    model = setup.new_model(settings, training).to(processes.device)
    model.task.check(scored.dataset.stored.shape)
    model.info |= _about_run(settings, data, training, processes.device)
    resume_from = processes.from_leader(files.unfinished(model) if processes.leads else None)

    batches = TrainingBatches(training.dataset, training.rows, settings.batch_size, settings.seed, processes.device)
    schedule = Schedule(settings, batches.steps_per_epoch)
    if processes.leads:
        for warning in setup.idle_settings(settings, model):
            log.warning(warning)
        log.info(
            "Training %s on %s for %s steps (%s)",
            model.info["arch"],
            f"{len(training.rows):,} {training.dataset.noun}s",
            f"{schedule.steps:,}",
            processes.device,
        )
    with true_float32() if settings.precision == "float32" and processes.device.type == "cuda" else nullcontext():
        Loop(Stepper(model, batches, schedule, processes), scored, files, also_record).run(resume_from)

    if processes.leads:
        accuracy = model.info["history"][-1]["accuracy"]
        model.info["collapsed"] = has_collapsed(accuracy, scored.dataset.labels[scored.rows])
        files.finish(model)
        if model.info["collapsed"]:
            log.warning("The run collapsed: its accuracy of %.1f%% is hardly better than guessing", 100 * accuracy)
    model.zero_grad()
    return model.eval()


def _about_run(settings: Settings, data: FoundData, training: setup.Rows, device: torch.device) -> dict[str, Any]:
    """What the checkpoint says of its training. It holds no path that a name can stand for."""
    arch = short_name(settings.arch) if names_code(settings.arch) else settings.arch
    kept = asdict(settings) | {"arch": arch, "init_from": settings.init_from and Path(settings.init_from).name}
    digest = training.dataset.digest
    about: dict[str, Any] = {"settings": kept, "data_digest": digest, "versions": _versions(device)}
    if files := files_of(setup.routing_of(settings).router_class):
        about["router_digest"] = source_digest(files)
    if data.format == "folder":
        about |= _training_files(settings, data, training)
    if not data.name:
        return about | {"data_path": str(data.path)}
    remember_place(data, digest)
    return about | {"settings": kept | {"data": data.name}, "data_name": data.name}


def _training_files(settings: Settings, data: FoundData, training: setup.Rows) -> dict[str, str]:
    """So that a test knows which photos the model has seen, wherever they are moved to."""
    from routelens.parts.provenance import fingerprints  # late: only folders need an image decoder

    before = read_checkpoint(Path(settings.init_from))["info"].get("training_files", "") if settings.init_from else ""
    return {"training_files": " ".join(sorted(fingerprints(data.path, training.rows).union(before.split())))}


def _versions(device: torch.device) -> dict[str, str]:
    return {
        "routelens": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
    }
