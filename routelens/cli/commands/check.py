import json
import math
from typing import Any

import click

from routelens.cli import options

USUAL_IMAGES = 8
MOST_NUMBERS = 2**24
FIELDS = ("kind", "layer", "source", "code", "message", "evidence", "fix")


def _shape(context: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    sizes = [int(part) if part.strip().isdecimal() and len(part) < 10 else 0 for part in text.split(",")]
    if not 0 < math.prod(sizes) <= MOST_NUMBERS:
        raise click.BadParameter(f"write it as 1,28,28, with at most {MOST_NUMBERS:,} numbers in all")
    return sizes


def _as_row(finding: Any) -> dict[str, Any]:
    patch = finding.patch and {
        "file": finding.patch.site.file,
        "line": finding.patch.site.line,
        "code": finding.patch.code,
    }
    return {name: getattr(finding, name) for name in FIELDS} | {"patch": patch}


@click.command("check")
@options.together(options.model_options, options.data_options, options.json_option)
@click.option("--input-shape", callback=_shape, help="Use random inputs of this shape, such as 1152,8, and no data.")
def command(as_json: bool, input_shape: list[int] | None, **inputs: Any) -> int:
    """Look for faults in a model's routing code, such as a softmax over the wrong axis.

    The model need not be trained. It is run on one batch of 8 examples, unless --limit says otherwise. Without --data,
    your own model gets the bundled sample. The exit status is 1 if a fault is found.
    """
    import torch

    from routelens.analyses.words import counted
    from routelens.capture.opening import adapter_for
    from routelens.checks import check
    from routelens.cli.subject import open_model, open_subject, without_data_options
    from routelens.user_code import names_code

    count = min(inputs["limit"] or USUAL_IMAGES, inputs["batch_size"])
    if input_shape:
        if inputs["data"]:
            raise click.UsageError("give --data or --input-shape, not both")
        model = adapter_for(open_model(**without_data_options(inputs)))
        torch.manual_seed(inputs["seed"])
        findings = check(model, torch.rand(count, *input_shape))
        caption = f"{model.description}; {counted(count, 'random input')}"
    else:
        inputs["data"] = inputs["data"] or ("sample" if names_code(inputs["model"]) else None)
        inputs["limit"] = inputs["limit"] and count
        subject = open_subject(**inputs, usual_limit=count)
        model, batches = adapter_for(subject.model), subject.images
        findings = check(model, batches)
        examples = counted(len(batches.rows), "passage" if subject.texts else batches.dataset.noun)
        caption = f"{model.description}; {examples} of {batches.dataset.description}"

    click.echo("\n  ".join([caption, *findings.layers]), err=as_json)
    if as_json:
        click.echo(json.dumps([_as_row(each) for each in findings], indent=2))
    else:
        click.echo("".join(f"\n{finding}\n" for finding in findings))
    for note in findings.notes:
        click.echo(f"Note: {note}", err=as_json)
    click.echo(f"{len(findings) or 'No'} fault{'s' * (len(findings) != 1)} found.", err=as_json)
    return 1 if findings else 0
