"""Every analysis that applies to a model, from one reading of its images."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from routelens.analyses.agreement import Answers, summarise_answers
from routelens.analyses.batching import labelled
from routelens.analyses.entropy import Entropies
from routelens.analyses.evaluation import Accuracy, check_labels, evaluate
from routelens.analyses.interventions import Trial, summarise_trial
from routelens.analyses.measures import Measures
from routelens.analyses.parse_tree import ParseTree, parse_tree
from routelens.analyses.passes import Counts, Pass, can_set_iterations, is_collapsed, passes
from routelens.analyses.polarization import Histograms
from routelens.analyses.replay import Replay
from routelens.capture import LayerTrace, Recording
from routelens.capture.wrappers import require_module
from routelens.checks import check
from routelens.errors import InputError
from routelens.iterations import checked_counts
from routelens.models import Network

USUAL_COUNTS = range(1, 11)
CHECKED_IMAGES = 16
FINDING_COLUMNS = ["kind", "layer", "source", "code", "message", "fix"]


@dataclass
class Survey:
    caption: str = ""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # by the name of their CSV file
    trees: list[ParseTree] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # worth knowing, but no finding of the checks
    left_out: dict[str, str] = field(default_factory=dict)  # each analysis that does not apply, and why
    swept: bool = True  # false if the iteration count could not be set, so the sweep shows the steps of one run
    collapsed: bool = False

    @contextmanager
    def if_it_applies(self, analysis: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.left_out[analysis] = str(error)


def survey(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    reference: Iterable[Any] | None = None,
    *,
    iters: Counts = None,
    images: Mapping[str, Tensor] | None = None,
    swapped: str | Path | None = None,
    face_options: Mapping[str, Any] | None = None,
    seed: int = 0,
    caption: str = "",
) -> Survey:
    """`images`, by title, get parse trees: by default the first face of `swapped` and its swap, or the first image."""
    require_module(model)
    result = Survey(caption, collapsed=is_collapsed(model))
    if isinstance(model, Recording):
        if images or swapped:
            raise model.cannot_run()
        _read(result, model, iters)
        return result
    batches = () if batches is None else batches
    faces = None if swapped is None else _faces(result, model, Path(swapped), seed, face_options or {})
    if isinstance(model, Network) and not model.stage_names:
        result.tables["evaluation"] = evaluate(model, batches)
        result.left_out["routing"] = "this is a CNN: it has no routed layer"
        return result

    first_batch = _run(result, model, batches, reference, iters, seed)
    _check(result, model, first_batch[:CHECKED_IMAGES])
    label = None
    if not images and faces is not None:
        images, label = _face_and_swap(faces.iloc[0].output, Path(str(swapped)), first_batch), faces.iloc[0].face_class
    with result.if_it_applies("parse tree"):
        for title, image in (images or {"the first image": first_batch[0]}).items():
            result.trees.append(parse_tree(model, image, label=label, title=title))
            label = result.trees[0].label
    return result


def _run(result: Survey, model: nn.Module, batches: Iterable[Any], reference: Any, iters: Counts, seed: int) -> Tensor:
    """Fills in the tables that come from `batches`, and returns the first batch."""
    counts = checked_counts(USUAL_COUNTS if iters is None else iters)
    sweep, own, trial, first_batch, seen = Sweep(), OwnCount(result), None, None, 0
    with result.if_it_applies("interventions"):
        trial = Trial(model, reference, seed=seed)
    for images, labels in labelled(model, batches):
        if first_batch is None:
            first_batch, result.swept = images, iters is not None or can_set_iterations(model, images)
        replay = Replay(model, images, seed=seed + seen, vote_sums=True)
        seen += len(images)
        own.update(replace(replay.plain, labels=labels))
        if result.swept:
            replay.sweep(counts, sweep.update)
        else:
            sweep.update_by_step(replay.plain)
        if trial and "interventions" not in result.left_out:
            with result.if_it_applies("interventions"):
                trial.update(replay, labels)

    result.tables |= sweep.tables() | own.tables()
    if trial and "interventions" not in result.left_out:
        by_image = trial.by_image()
        result.tables["interventions"] = summarise_trial(by_image)
        result.tables["interventions_flipped"] = by_image[by_image.after != by_image.before]
        if trial.failed_control:
            result.notes.append(trial.failed_control)
        if reference is None:
            result.left_out["matched, frozen and shuffled links"] = "they need reference images"
        elif trial.unmatched:
            result.left_out["matched links"] = trial.unmatched
    assert first_batch is not None  # `labelled` refuses to yield nothing
    return first_batch


def _read(result: Survey, recording: Recording, iters: Counts) -> None:
    """The highest count of a saved trace stands for the model's own."""
    counts = recording.counts if iters is None else checked_counts(iters)
    sweep, own, result.swept = Sweep(), OwnCount(result), bool(counts)
    for each in passes(recording, None, counts or None):
        (sweep.update if counts else sweep.update_by_step)(each)
        if each.iterations == max(counts, default=None):
            own.update(each)
    result.tables |= sweep.tables() | own.tables()
    result.left_out["checks, interventions and parse tree"] = "a saved trace cannot be run"


class OwnCount:
    """Accuracy, agreement, entropy and the further measures, from the runs at the model's own iteration count."""

    def __init__(self, result: Survey) -> None:
        self.if_it_applies = result.if_it_applies
        self.left_out = result.left_out
        self.measures, self.accuracy, self.answers = Measures(), Accuracy(), Answers()
        self.entropies = Entropies()

    def update(self, each: Pass) -> None:
        self.measures.update(each)
        self.entropies.update(each)
        scores = None
        with self.if_it_applies("accuracy"):
            labels, scores = each.required_labels("accuracy"), each.scores
        if scores is not None:
            check_labels(labels, scores.shape[-1])  # wrong labels are an error, and not something to leave out
            with self.if_it_applies("accuracy"):
                self.accuracy.update(each)
        with self.if_it_applies("agreement"):
            self.answers.update(each)

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"measures": self.measures.by_layer(), "mean_tree": self.measures.by_type()}
        tables["entropy_own"] = self.entropies.table()
        if "accuracy" not in self.left_out:
            tables["evaluation"] = self.accuracy.table()
        if "agreement" not in self.left_out:
            by_image = self.answers.table()
            tables["agreement"] = summarise_answers(by_image)
            tables["agreement_changed"] = by_image[by_image.routed != by_image.initial]
        return tables


class Sweep:
    """Polarization and entropy at each iteration count, from the same runs."""

    def __init__(self) -> None:
        self.histograms, self.entropies = Histograms(), Entropies()

    def update_by_step(self, each: Pass) -> None:
        """The steps of one run stand in for runs of each length."""
        for name, layer in each.trace.items():
            for count in range(1, layer.iterations + 1):
                self.update(Pass(count, None, None, {name: LayerTrace(layer.links[:count])}))

    def update(self, each: Pass) -> None:
        self.histograms.update(each)
        self.entropies.update(each)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"polarization": self.histograms.table(), "entropy": self.entropies.table()}


def _check(result: Survey, model: nn.Module, images: Tensor) -> None:
    with result.if_it_applies("checks"):
        findings = check(model, images)
        rows = [[getattr(finding, column) for column in FINDING_COLUMNS] for finding in findings]
        result.tables["findings"] = pd.DataFrame(rows, columns=FINDING_COLUMNS)
        result.notes += findings.notes


def _faces(result: Survey, model: nn.Module, swapped: Path, seed: int, options: Mapping[str, Any]) -> pd.DataFrame:
    from routelens.analyses.compositionality import score_faces, summarise  # late: most reports have no faces

    scored = score_faces(model, swapped, **options)
    result.tables["compositionality"] = summarise(scored, seed)
    return scored


def _face_and_swap(output: str, swapped: Path, like: Tensor) -> dict[str, Tensor]:
    from routelens.data.images import decode_all
    from routelens.parts.layout import FOLDERS, counterpart

    kinds = ("intact", "swapped")
    files: list[Any] = [swapped / counterpart(output, kind) for kind in kinds]
    images = torch.from_numpy(decode_all(files, (like.shape[-2], like.shape[-1]), "Reading faces"))
    name = output.removeprefix(f"{FOLDERS['swapped']}/")
    return {f"the first face tested ({name})": images[0], "the same face, swapped": images[1]}
