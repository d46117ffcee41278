"""From models and images to a report: every analysis that applies, from one reading of the images."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from routelens.analyses.analysis import analysis_names, find_analysis
from routelens.analyses.result import Result
from routelens.analyses.runner import FAILED, analyze, noting_failure
from routelens.capture.adapter import Adapter
from routelens.capture.opening import adapter_for
from routelens.errors import InputError
from routelens.iterations import Counts, counts_asked
from routelens.report.answers import Guessing, answers_from
from routelens.report.explorer.examples import Explorer
from routelens.report.faults import Faults
from routelens.report.page import AT_OWN_COUNT, FIRST, OWN_ENTROPY, ModelReport, Report

# What is not meant for a model of each kind is not shown, nor said to be left out.
NOT_FOR = {
    "experts": {"agreement", "polarization", "parse-tree", "mean-tree"},
    "slots": {"experts", "agreement", "parse-tree", "mean-tree"},
    "capsules": {"experts"},
}


def build_report(
    models: nn.Module | Mapping[str, nn.Module], batches: Any = None, reference: Any = None, **options: Any
) -> Report:
    """Run every analysis that applies to a model, or to several, and put the results on one page.

    - `models`: one model, or a dict of models by name.
    - `batches`: the examples to analyse, in any form that `analyze` takes.
    - `reference`: batches of other examples, which some of the interventions need.
    - `iters`: the iteration counts to show beside the model's own. The default is 1 to 10.
    - `by`: also compare groups of examples, as in `analyze`.
    - `images`: further images by title, for the explorer and the parse trees.
    - `swapped`, `face_options`: a folder of swapped faces, and the options of the face test.
    - `tokenizer`: turns batches of `input_ids` into text for the explorer.
    - `caption`, `seed`, and the options of any analysis.

    Returns a `Report`.
    """
    named = {type(models).__name__: models} if isinstance(models, nn.Module) else models
    if not isinstance(named, Mapping) or not named:
        raise InputError("give one model, or a dict of models by name")
    if len(named) > 1 and (isinstance(batches, Iterator) or isinstance(reference, Iterator)):
        raise InputError("several models need batches that can be read more than once, such as a list or DataLoader")
    return Report({str(name): report_on(model, batches, reference, **options) for name, model in named.items()})


def report_on(
    model: nn.Module,
    batches: Any = None,
    reference: Any = None,
    *,
    iters: Counts = None,
    iterations: Counts = None,
    by: str | None = None,
    seed: int = 0,
    caption: str = "",
    swapped: str | Path | None = None,
    face_options: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    **options: Any,
) -> ModelReport:
    adapter = adapter_for(model, seed, {by} if by else set())
    faces = None
    if swapped is not None:
        faces = _face_test(adapter, Path(swapped), seed, face_options or {}, options)
    sweep = counts_asked(iters, iterations) or adapter.default_counts(sweep=True)
    own = adapter.own_count and sweep[-1]  # the highest count of a saved trace stands for the model's own

    known = {"check": Faults} | {name: find_analysis(name) for name in analysis_names()}
    # The explorer shows the slots' masks.
    shown = {name: known[name] for name in [*FIRST, *known] if known[name].in_report and name != "slots"}
    explorer, guessing = Explorer(sweep, own, options.get("images"), options.get("label"), tokenizer), Guessing()
    groups = {f"{each.file_name}_by_group": each for each in shown.values() if by and not each.one_count}
    analyses: dict[str, Any] = shown | {at_own: name for name, at_own in AT_OWN_COUNT.items()} | groups
    # These gather for the page, and have no section. The explorer is fed the sweep, and the model's own run too.
    helpers = {"the answers": guessing, "the explorer": explorer} | ({} if own else {"its own run": explorer})
    helpers |= {"the groups": guessing} if by else {}
    analyses |= helpers
    swept = {"the explorer", *AT_OWN_COUNT, *(name for name, each in shown.items() if each.sweeps)}
    results = analyze(
        adapter,
        batches,
        analyses,
        {name: sweep if name in swept else own for name in analyses},
        by=dict.fromkeys([*groups, "the groups"], by) if by else None,
        seed=seed,
        skip=True,
        optional=analyses.keys() - {"the answers", "the groups"},  # so bad labels or a bad `by` are still refused
        reference=reference,
        **options,
    )
    explored = None
    reasons = [results.left_out.pop(name, "") for name in helpers]
    if failure := next((each for each in reasons if each.startswith(FAILED)), ""):
        results.left_out["the explorer"] = failure
    elif explorer.examples:
        with noting_failure("the explorer", results.left_out):
            explored = explorer.page_data()
    for result in results.values():
        result.caption = caption or result.caption
    results |= {faces.name: faces} if faces else {}
    for name in list(results):
        result = results.pop(name)
        if name not in helpers:
            with noting_failure(name, results.left_out):
                results[name] = result.worked_out()
    kind = results[OWN_ENTROPY].analysis.layer_kind if OWN_ENTROPY in results else "capsules"
    if reference is None and "intervene" in results and kind != "experts":
        results.left_out["matched, frozen and shuffled links"] = "they need reference images"
    # A model that mixes kinds of layers passes for capsules, and keeps all the results that it has.
    found = [each for each in results.values() if kind == "capsules" or each.analysis.name not in NOT_FOR[kind]]
    if not found:
        raise InputError(next(iter(results.left_out.values())))
    unsaid = {"recovery", *AT_OWN_COUNT.values()}  # the answers speak of recovery
    unsaid = {name for name in unsaid if not results.left_out.get(name, "").startswith(FAILED)} | NOT_FOR[kind]
    unsaid |= {name for name, each in groups.items() if each.name in {*unsaid, *results.left_out}}
    left_out = {name: reason for name, reason in results.left_out.items() if name not in unsaid}
    by_file = {each.file_name: each for each in found}
    answers = answers_from(by_file, results.left_out, guessing, adapter.collapsed)
    return ModelReport(by_file, answers, explored, guessing.count, kind, left_out, results.notes, adapter.collapsed)


def _face_test(
    model: Adapter, swapped: Path, seed: int, face_options: Mapping[str, Any], options: dict[str, Any]
) -> Result:
    """Unless `options` has images for the parse trees, it gains the first face and its swap."""
    from routelens.analyses.compositionality import SwappedFaces, score_faces  # late: most reports have no faces
    from routelens.data.images import decode_all
    from routelens.parts.layout import FOLDERS, counterpart

    live = model.live()
    scored = score_faces(live.module, swapped, **face_options)
    if not options.get("images"):
        first, size = scored.iloc[0], face_options.get("size")
        files: list[Any] = [swapped / counterpart(first.output, kind) for kind in ("intact", "swapped")]
        shape = live.task.image_shape[1:] if live.task else size and (size, size)
        pair: Tensor = torch.from_numpy(decode_all(files, shape, "Reading faces"))
        titles = [
            f"the first face tested ({first.output.removeprefix(FOLDERS['swapped'] + '/')})",
            "the same face, swapped",
        ]
        options |= {"images": dict(zip(titles, pair, strict=True)), "label": first.face_class}
    return Result.of(SwappedFaces(scored, seed), live.name, str(swapped))
