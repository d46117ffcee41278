"""How long a plan's runs will take, from timing a few steps of each model on this machine."""

import time
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import torch

from routelens.data.batches import TrainingBatches
from routelens.data.catalogue import SOURCES
from routelens.data.dataset import Dataset
from routelens.settings import Settings
from routelens.studies.planning import Plan
from routelens.studies.runs import Run, digest
from routelens.training.process_group import ProcessGroup
from routelens.training.schedules import Schedule
from routelens.training.setup import ARCHITECTURE_OPTIONS, Rows, new_model
from routelens.training.step import Stepper

CPU_BATCH = 8  # on images, a CPU's time is near enough in proportion to the batch; a GPU's is not
COSTLY = ("arch", "model_arg", "size", "router", "iters", "links", "precision", *ARCHITECTURE_OPTIONS)


def list_runs(plans: list[Plan], device: torch.device) -> pd.DataFrame:
    """One row for each distinct run, with the minutes of training that it still needs on one worker."""
    rows: dict[str, dict[str, object]] = {}
    seconds_per_image = {}
    for plan in plans:
        example, images = _example(plan) if plan.rows else (_noise((1, 1, 1)), 0)
        shape = example.stored.shape[1:]
        for cell, run, _ in plan.rows:
            minutes = 0.0
            for each in filter(None, (run, run.pretraining) if not run.checkpoint.exists() else ()):
                key = digest([shape, [asdict(each.settings)[name] for name in COSTLY]])
                if key not in seconds_per_image:
                    seconds_per_image[key] = _seconds_per_image(each.settings, example, device)
                minutes += _images_seen(each, images) * seconds_per_image[key] / 60
            to_do = "to measure" if run.checkpoint.exists() else "to train"
            state = "finished" if run.finished else "no data" if plan.missing else to_do
            row = {"study": plan.study.name, "model": cell.model, "variant": cell.variant, "seed": run.settings.seed}
            rows.setdefault(run.folder.name, row | {"run": run.folder.name, "state": state, "minutes": minutes})
    return pd.DataFrame(rows.values())


def _example(plan: Plan) -> tuple[Dataset, int]:
    """A data set whose examples have the right shape, and the number of examples that training will have."""
    if plan.data.format == "missing":
        return _noise(SOURCES[plan.data.name].shape if plan.data.name else (3, 128, 128)), plan.study.images
    dataset = plan.data.read("train", 32)  # the side matters only to folders, whose runs set their own
    return dataset, len(dataset)


def _noise(shape: tuple[int, ...]) -> Dataset:
    return Dataset(np.random.RandomState(0).randint(0, 256, (2, *shape), np.uint8), np.arange(2), tuple("0123456789"))


def _images_seen(run: Run, images: int) -> int:
    settings = run.settings
    return (
        settings.steps * settings.batch_size
        if settings.steps
        else settings.epochs * min(images, settings.limit or images)
    )


def _seconds_per_image(settings: Settings, example: Dataset, device: torch.device) -> float:
    in_proportion = device.type != "cuda" and example.holds_images
    batch = min(settings.batch_size, CPU_BATCH) if in_proportion else settings.batch_size
    settings = replace(settings, batch_size=batch, compile="off")
    rows = np.arange(batch) % len(example)
    training = Rows(Dataset(example.stored[rows], example.positions[rows], example.classes), np.arange(batch))
    batches = TrainingBatches(training.dataset, training.rows, batch, 0, device)
    stepper = Stepper(new_model(settings, training).to(device), batches, Schedule(settings, 1), ProcessGroup(device))
    for step in range(2):  # the first warms up
        start = time.perf_counter()
        stepper.gradients(step).tolist()
    return (time.perf_counter() - start) / batch
