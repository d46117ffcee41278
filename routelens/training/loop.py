"""The training loop: step, record, save, and stop at a NaN."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from routelens.data.batches import Batches
from routelens.data.dataset import at_most
from routelens.errors import JobError
from routelens.models import Network
from routelens.progress import track
from routelens.training.history import HistoryRows
from routelens.training.monitor import EXAMPLES, Monitor
from routelens.training.probes import saturation
from routelens.training.run_files import RunFiles
from routelens.training.setup import Rows
from routelens.training.step import Stepper

log = logging.getLogger("routelens")
CHECK_EVERY = 25  # steps between looks at the loss, each of which waits for the device
SAVE_EVERY = 30.0  # seconds
TEST_BATCH = 64
LARGE_MODEL = 30_000_000  # weights

MoreColumns = Callable[[Network, Rows], dict[str, float]]


class Loop:
    def __init__(self, stepper: Stepper, scored: Rows, files: RunFiles, also_record: MoreColumns | None = None) -> None:
        self.rows, self.also_record = HistoryRows(stepper.settings), also_record
        self.stepper, self.scored, self.files = stepper, scored, files
        self.model, self.schedule, self.processes = stepper.model, stepper.schedule, stepper.processes
        self.settings = stepper.settings
        self.step = 0
        self.totals = torch.zeros(3, device=self.processes.device)  # of the statistics of the steps since the last row
        self.history: list[dict[str, float]] = self.model.info.setdefault("history", [])
        self.saved_at = -math.inf
        # Gradients and saturation need the same few examples at every row, which the rest of a row does not.
        few = self._test_batches(min(EXAMPLES, self.settings.record_limit or EXAMPLES))
        self.monitor = Monitor(self.model, few, analyses="gradients") if self.model.is_routed else None

    def run(self, resume_from: dict[str, Any] | None) -> None:
        self.model.train()
        if resume_from:
            self._restore(resume_from)
            log.info("Resuming at step %d of %d", self.step, self.schedule.steps)
        else:
            self._record_and_save(recording=self.settings.record_agreement or self.settings.keep_checkpoints)
        every = self.settings.record_every or self.schedule.steps_per_epoch
        shown: Callable[..., Any] = track if self.processes.leads else lambda steps, _: steps
        while self.step < self.schedule.steps:
            end = min((self.step // every + 1) * every, self.schedule.steps)
            for step in shown(range(self.step, end), f"steps {self.step + 1}-{end} of {self.schedule.steps}"):
                self.totals += self.stepper.gradients(step)
                self.stepper.update(step)
                self.step = step + 1
                if self.step % CHECK_EVERY == 0 and self.step < end:
                    self._record_and_save(recording=False)
            self._record_and_save(recording=True)
        for row, more in zip(self.history[::-1], saturation(self._parents)[::-1], strict=False):
            row |= more

    @property
    def _parents(self) -> list[dict[str, torch.Tensor]]:
        return self.monitor.parents if self.monitor else []

    def _test_batches(self, limit: int | None) -> Batches:
        """For a large model they are no larger than the training batches, which may be small so as to fit in memory."""
        settings = self.settings
        tested = self.model.task.tested_on(self.scored.dataset, settings.test_rotate, settings.test_shift)
        is_large = sum(weight.numel() for weight in self.model.parameters()) > LARGE_MODEL
        return Batches(
            tested, min(settings.batch_size, TEST_BATCH) if is_large else TEST_BATCH, at_most(self.scored.rows, limit)
        )

    def _record_and_save(self, recording: bool) -> None:
        tensors = [self.totals, *self.model.state_dict().values()]
        sound = bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
        if sound and recording and self.processes.leads:
            self.stepper.refit_norms()
            sound = self._record()
        if not self.processes.from_leader(sound):
            self._stop_at_nan()
        if recording:
            self.totals.zero_()
        if self.processes.leads and (recording or time.monotonic() - self.saved_at > SAVE_EVERY):
            state = {
                "step": self.step,
                "totals": self.totals,
                "optimizer": self.stepper.optimizer.state_dict(),
                "parents": self._parents,
            }
            self.files.save_progress(self.model, state)
            self.saved_at = time.monotonic()

    def _record(self) -> bool:
        """Add a row to the history. False if the model's test loss is not finite."""
        settings = self.settings
        self.model.zero_grad()  # the gradients have been applied, and take as much memory as the weights
        limit = settings.record_limit if self.step < self.schedule.steps else None
        measured = self.rows.measure(self.model, self._test_batches(limit))
        if not math.isfinite(measured["loss"]):
            return False
        steps_since = self.step - (self.history[-1]["step"] if self.history else 0)
        train_loss, train_accuracy, _ = (self.totals / steps_since).tolist()
        row = {
            "step": self.step,
            "epoch": self.step / self.schedule.steps_per_epoch,
            "lr": self.schedule.learning_rate(max(self.step - 1, 0)),
            "entropy_weight": self.schedule.entropy_weight(max(self.step - 1, 0)),
            "train_loss": train_loss,
            "train_accuracy": train_accuracy,
            **measured,
            **(self.monitor.look(self.step) if self.monitor else {}),
            **(self.also_record(self.model, self.scored) if self.also_record else {}),
        }
        self.history.append(row)
        if settings.keep_checkpoints:
            self.files.keep(self.model, self.step)
        entropy = f", entropy {row['entropy_sum']:.3f}" if "entropy_sum" in row else ""
        split = "validation" if settings.validation else "test"
        log.info(
            "Epoch %.3g: %s loss %.4f, accuracy %.2f%%%s",
            row["epoch"],
            split,
            row["loss"],
            100 * row["accuracy"],
            entropy,
        )
        return True

    def _restore(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["weights"])
        self.stepper.optimizer.load_state_dict(saved["progress"]["optimizer"])
        self.history[:] = saved["info"]["history"]
        self.step = saved["progress"]["step"]
        self._parents[:] = saved["progress"].get("parents", [])
        self.totals.copy_(saved["progress"]["totals"])

    def _stop_at_nan(self) -> NoReturn:
        """The loss is looked at only now and then, so replay from the last save to find the first bad step."""
        noticed = self.step
        if noticed == 0:
            raise JobError("the model's weights or outputs are not finite before the first step")
        self._restore(self.processes.from_leader(self.files.read_progress() if self.processes.leads else None))
        kept = self.step
        for step in range(kept, noticed + 1):
            if step == noticed or not self.stepper.gradients(step).isfinite().all():
                break
            self.stepper.update(step)
        raise JobError(
            f"training stopped at step {min(step + 1, noticed)}: {self.stepper.first_fault(step)} is not finite. "
            f"The last good checkpoint, from step {kept}, is {self.files.progress}. Try a lower --lr, or --clip"
        )
