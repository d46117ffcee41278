"""What a worker does with one run: train it unless that is done, and take its missing measurements."""

import json
import logging
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from routelens.devices import or_on_cpu
from routelens.errors import InputError, JobError, first_line
from routelens.files import sole_writer, write_text
from routelens.kernels.memory import keep_freed_memory
from routelens.models.checkpoint import read_checkpoint
from routelens.studies.measuring import accuracies_under, measure
from routelens.studies.runs import Run
from routelens.training.own_model import load
from routelens.training.setup import split_data
from routelens.training.train import train
from routelens.user_code import names_code, run_plugins

PRETRAINED = "pretrained.pt"


@dataclass(frozen=True)
class Job:
    run: Run
    threads: int
    plugins: tuple[Path, ...] = ()
    device: str = "auto"

    def __call__(self) -> None:
        """A failure is written beside the run. An exception from here means that the worker itself was lost."""
        keep_freed_memory()
        torch.set_num_threads(self.threads)
        logging.getLogger("routelens").setLevel(logging.ERROR)  # the results say which runs collapsed
        try:
            run_plugins(self.plugins)
            with sole_writer(self.run.folder / "job", wait=True):  # another study may be doing this very run
                self._train(self.run, self.run.checkpoint)
                or_on_cpu(self._measure, self.device)
        except (InputError, JobError) as error:
            write_text(self.run.failure, str(error))
        except Exception as error:
            message = f"{type(error).__name__}: {first_line(error)}\n{traceback.format_exc()}"
            write_text(self.run.failure, message)

    def checkpoint(self) -> Any:
        """What submitit requeues on pre-emption: this same job, which resumes from its partial checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _train(self, run: Run, out: Path) -> None:
        with suppress(InputError):  # A checkpoint that is missing or damaged is trained again.
            read_checkpoint(out)
            return
        settings = asdict(run.settings)
        if names_code(run.settings.arch):
            del settings["iters"]  # it is only the default, and such a model has a count of its own
        if run.pretraining:
            settings["init_from"] = out.with_name(PRETRAINED)
            self._train(run.pretraining, settings["init_from"])
        also_record = partial(accuracies_under, run.history_tests, run.settings.seed)
        made_from = run.data.path if run.data.format == "generated" else None
        train(out, data_dir=made_from, device=self.device, overwrite=True, also_record=also_record, **settings)

    def _measure(self, device: str) -> None:
        model = load(self.run.checkpoint, device, arch=self.run.settings.arch)
        training, scored = split_data(self.run.settings, self.run.data)
        earlier = [read_checkpoint(self.run.checkpoint.with_name(PRETRAINED))["info"]] if self.run.pretraining else []
        about = {
            "collapsed": model.info["collapsed"],
            "train_images": len(training.rows),
            "steps": sum(each["history"][-1]["step"] for each in [*earlier, model.info]),
            "size": model.task.size if model.task.inputs == "images" else None,
        }
        for measurement in self.run.measurements.values():
            if not self.run.result(measurement):
                result = about | measure(model, scored, measurement, self.run.settings.seed)
                write_text(self.run.result_path(measurement), json.dumps(result))
