"""The one runner: it reads the data once, and feeds any number of analyses."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from routelens.analyses.analysis import Analysis, find_analysis, option_names, with_options
from routelens.analyses.groups import BY_CORRECT, BY_EXAMPLE, split
from routelens.analyses.result import Finished, Result, Results
from routelens.analyses.words import kind_of
from routelens.capture.adapter import LINKS, OUTPUTS, STEPS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.capture.opening import Model, adapter_for
from routelens.devices import is_retried_on_cpu
from routelens.errors import InputError, NotApplicable, first_line, unknown
from routelens.iterations import Counts, counts_asked
from routelens.user_code import blaming_plugins

AnyAnalysis = str | Analysis | type[Analysis]
FAILED = "it failed: "  # begins the reason for leaving out an analysis that did apply


def analyze(
    model: Model,
    batches: Any = None,
    analyses: AnyAnalysis | Iterable[AnyAnalysis] | Mapping[str, AnyAnalysis] = ("entropy", "polarization"),
    iters: Counts | Mapping[str, Counts] = None,
    *,
    by: str | Mapping[str, str] | None = None,
    iterations: Counts = None,
    seed: int = 0,
    skip: bool = False,
    optional: Collection[str] = (),
    **options: Any,
) -> Results:
    """Run several analyses of a model from one pass over the data.

    - `model`: any `nn.Module`, a saved trace, or what `capture` yields. A trace needs no `batches`.
    - `batches`: a data set, a `DataLoader`, any iterable of batches, or one batch. A batch is a tensor, a pair
      `(inputs, labels)`, or a dict of the model's keyword arguments.
    - `analyses`: names from `analysis_names()`, or instances of `Analysis`. If it is a dict, its keys name the results.
    - `iters`: the routing iteration counts to run at, such as `3`, `"1..10"` or `range(1, 11)`. By default, the model
      runs with its own. `iterations` is another name for it.
    - `by`: splits the examples into groups, by `"label"`, `"correct"`, `"example"`, or a key of dict batches.
    - `seed`: seeds whatever the model or an analysis draws at random.
    - `skip`: if true, an analysis that does not apply is listed in `left_out` and raises no error.
    - `optional`: names of results that are listed in `left_out` if they fail in any way, so that the others go on.
    - `options`: each goes to the analyses that take it, as `dead=0.02` goes to `"measures"`.

    `iters` and `by` may also be dicts, which give each result its own value.

    Returns `Results`, a dict that has a `Result` under each analysis's name.
    """
    instances = instances_of(analyses, options, seed)
    for name in {name for each in (iters, by) if isinstance(each, Mapping) for name in each} - instances.keys():
        raise unknown("analysis", name, instances)
    keys = {name: (by.get(name) or None) if isinstance(by, Mapping) else by for name in instances}
    adapter = adapter_for(model, seed, set(filter(None, keys.values())))
    runner = Runner(adapter, skip, optional)
    for name, analysis in instances.items():
        asked = counts_asked(iters.get(name) if isinstance(iters, Mapping) else iters, iterations)
        runner.add(name, analysis, asked or adapter.default_counts(sweep=False) or [None], keys[name])
    return runner.run(batches)


def instances_of(analyses: Any, options: dict[str, Any], seed: int) -> dict[str, Analysis]:
    listed = [analyses] if isinstance(analyses, str | Analysis | type) else analyses
    made, known = {}, set()
    for name, each in listed.items() if isinstance(listed, Mapping) else ((None, each) for each in listed):
        if isinstance(each, Analysis):
            analysis = each.blank()
        else:
            kind = each if isinstance(each, type) and issubclass(each, Analysis) else find_analysis(str(each))
            analysis = with_options(kind, options | {"seed": seed})
            known.update(option_names(kind))
        made[name or analysis.name or type(analysis).__name__] = analysis
    if not made:
        raise InputError("no analysis was named")
    for option in options.keys() - known:
        raise unknown("option", option, known | {"iters", "by", "seed"})
    return made


@contextmanager
def noting_failure(name: str, left_out: dict[str, str]) -> Iterator[None]:
    """An error ends the `with` block alone, and becomes the reason in `left_out[name]`."""
    try:
        yield
    except Exception as error:
        if is_retried_on_cpu(error):
            raise
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        left_out[name] = f"{FAILED}{kind}{first_line(error)}"


@dataclass
class Feed:
    """One analysis during a run: its result so far, its iteration counts, and what it needs of each batch."""

    result: Result
    counts: list[int | None]
    needs: set[str] = field(default_factory=set)


class Runner:
    def __init__(self, model: Adapter, skip: bool, optional: Collection[str] = ()) -> None:
        self.model, self.skip, self.optional = model, skip, optional
        self.feeds: dict[str, Feed] = {}
        self.left_out: dict[str, str] = {}
        self.wanted: dict[int | None, set[str]] = {}

    def add(self, name: str, analysis: Analysis, counts: Iterable[int | None], by: str | None) -> None:
        feed = Feed(Result(name, analysis, by), list(counts), {*analysis.needs, *[OUTPUTS] * (by == BY_CORRECT)})
        if analysis.one_count and len(feed.counts) > 1 and not self.model.own_count:
            raise InputError(f"{name} takes one iteration count at a time")
        self.feeds[name] = feed

    def run(self, batches: Any) -> Results:
        for name, feed in list(self.feeds.items()):
            self._attempt(name, feed.result.analysis.start, self.model, feed.counts[0])
        self._plan()
        examples: dict[int | None, int] = {}
        last = None
        with suppress(NotApplicable) if self.skip else nullcontext():
            for last in self.model.captured(batches, self.wanted) if self.feeds else ():
                examples[last.iterations] = examples.get(last.iterations, 0) + len(last)
                self._feed_all(last)
                last = replace(last, output=None, trace={}, reusable={})  # a language model's logits may take gigabytes
                if not self.feeds:
                    break
        for name, feed in list(self.feeds.items()):
            if last is None or not feed.result.parts:
                self._leave_out(
                    name,
                    NotApplicable(self.model.no_links or self.model.fixed_count or "there are no examples to analyse"),
                )
            else:
                caption = self.model.caption(last, max(examples.values()))
                feed.result.describe(self.model.name, self.model.data_name(last), caption)
        return Results({name: feed.result for name, feed in self.feeds.items()}, self.left_out, self.model.notes)

    def _feed_all(self, run: CapturedBatch) -> None:
        if self.wanted.get(run.iterations, set()) & {LINKS, STEPS}:
            self.model.check_links(run)
        pieces: dict[str | None, list[tuple[Any, CapturedBatch]]] = {}
        for name, feed in list(self.feeds.items()):
            if run.iterations in feed.counts and not (run.links_only and feed.needs - {LINKS, STEPS}):
                self._attempt(name, self._feed, feed, run, pieces)

    def _feed(self, feed: Feed, run: CapturedBatch, pieces: dict[str | None, list[tuple[Any, CapturedBatch]]]) -> None:
        result = feed.result
        if LINKS in feed.needs and not run.trace:
            raise NotApplicable(self.model.no_links or "no routing was found")
        if result.by not in pieces:
            pieces[result.by] = list(split(run, result.by))
        steps = result.steps.setdefault(run.iterations, {})
        steps |= {name: max(layer.iterations, steps.get(name, 0)) for name, layer in run.trace.items()}
        result.analysis.grouped_by, result.analysis.layer_kind = result.by, kind_of(run.trace)
        for group, piece in pieces[result.by]:
            key = group, run.iterations
            if key not in result.parts or result.by == BY_EXAMPLE:
                result.parts[key] = result.analysis.blank()
            result.parts[key].update(piece)
            if result.by == BY_EXAMPLE:  # only its rows are kept, since its sums may be as large as its links
                result.parts[key] = Finished(result.parts[key])

    def _attempt(self, name: str, work: Any, *arguments: Any) -> None:
        with noting_failure(name, self.left_out) if name in self.optional else nullcontext():
            try:
                with blaming_plugins(f"the analysis {name} failed"):
                    work(*arguments)
            except NotApplicable as reason:
                self._leave_out(name, reason)
        if name in self.left_out:
            self.feeds.pop(name, None)

    def _leave_out(self, name: str, reason: NotApplicable) -> None:
        if not self.skip:
            raise reason
        self.left_out[name] = str(reason)
        del self.feeds[name]

    def _plan(self) -> None:
        for feed in self.feeds.values():
            for count in feed.counts:
                self.wanted.setdefault(count, set()).update(feed.needs)
