"""The command that every analysis gets: open the model and data, call `analyze`, print and save."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from routelens.analyses.catalogue import built_in_analyses
from routelens.cli import options
from routelens.cli.output import Output

if TYPE_CHECKING:
    from routelens.analyses.result import Results
    from routelens.cli.subject import Subject

shared_options = options.together(
    options.analysis_options,
    options.iters_option(shown="the model's own; 1..10 for polarization and recovery"),
    options.by_option,
    click.option(
        "--option",
        "analysis_options",
        multiple=True,
        metavar="NAME=VALUE",
        callback=options.name_value_pairs,
        help="An option of the analysis. May be repeated.",
    ),
)


@dataclass
class Request:
    """What the `shared_options` ask for."""

    subject: Subject
    output: Output
    iters: list[int] | None
    by: str | None
    seed: int
    options: dict[str, Any]

    @classmethod
    def of(
        cls,
        out: Path,
        as_json: bool,
        overwrite: bool,
        iters: list[int] | None,
        by: str | None,
        analysis_options: dict[str, Any],
        **inputs: Any,
    ) -> Request:
        from routelens.cli.subject import open_subject

        subject = open_subject(**inputs)
        return cls(subject, Output.claimed(out, as_json, overwrite), iters, by, inputs["seed"], analysis_options)

    def analyze(self, names: Sequence[str], **more: Any) -> Results:
        from routelens.analyses.analysis import find_analysis
        from routelens.analyses.runner import analyze
        from routelens.capture.opening import adapter_for

        kinds = {name: find_analysis(name) for name in names}
        model = adapter_for(self.subject.model, self.seed, {self.by} if self.by else set())
        counts = {name: self.iters or (model.default_counts(True) if kinds[name].sweeps else None) for name in kinds}
        given = self.options | more
        if any(kind.wants_reference(given) for kind in kinds.values()):
            given["reference"] = self.subject.set_reference_aside()
        analyses, by = {name: name for name in names}, dict.fromkeys(names, self.by or "")
        if "experts" in names and self.subject.has_file_groups and not (self.by or self.output.as_json):
            analyses["experts_by_file"], by["experts_by_file"] = "experts", "file"
        return analyze(model, self.subject.batches, analyses, counts, by=by, seed=self.seed, **given)


def analysis_command(name: str, **flags: options.Decorator) -> click.Command:
    """The command of the analysis `name`. `flags` gives some of its options a flag of their own."""
    entry = built_in_analyses().get(name)

    @click.command(name, help=entry.help if entry else f"Run the analysis {name}, which a plugin registers.")
    @shared_options
    @options.together(*flags.values())
    def command(**values: Any) -> None:
        from routelens.analyses.analysis import find_analysis

        find_analysis(name)  # before any data is read
        given = {flag: value for flag in flags if (value := values.pop(flag)) not in (None, ())}
        request = Request.of(**values)
        request.output.publish(request.analyze([name], **given))

    return command
