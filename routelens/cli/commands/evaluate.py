from pathlib import Path
from typing import Any

import click

from routelens.cli.options import analysis_options, iters_option, name_value_pairs
from routelens.cli.output import Output
from routelens.errors import InputError


@click.command("evaluate")
@analysis_options
@iters_option()
@click.option("--router", help="Route with another router. uniform and random replace only the links.")
@click.option("--router-option", multiple=True, callback=name_value_pairs, help="NAME=VALUE. May be repeated.")
@click.option("--links", type=click.Choice(["routed", "uniform", "random"]), help="Replace the router's links.")
@click.option("--link-scale", type=click.FloatRange(0), help="Mean link of a baseline.", show_default="1 / outputs")
@click.option("--rotate", type=click.FloatRange(0, 180), help="Rotate each image by up to this many degrees.")
@click.option("--shift", type=click.IntRange(0), help="Shift each image by up to this many pixels.")
def command(
    out: Path,
    as_json: bool,
    iters: list[int] | None,
    router: str | None,
    router_option: dict[str, Any],
    links: str | None,
    link_scale: float | None,
    **inputs: Any,
) -> None:
    """Measure accuracy, as trained or under other routing, rotation or shift."""
    from routelens.analyses.evaluation import evaluate
    from routelens.cli.subject import open_subject
    from routelens.models import capsule_layers, rerouted

    subject = open_subject(**inputs)
    asked = {"router": router, "links": links, "link_scale": link_scale, "options": router_option or None}
    changes = {name: value for name, value in asked.items() if value is not None}
    layers = list(capsule_layers(subject.model).values())
    if changes and not layers:
        raise InputError("only a routelens capsule layer can take another router; `routelens intervene` replaces links")
    output = Output.claimed(out, as_json)
    with rerouted(subject.model, **changes):
        table = evaluate(subject.model, subject.batches, iters)
        if layers:
            plan = layers[0].routing
            if link_scale is not None and plan.links == "routed":
                raise InputError("--link-scale needs --links uniform or --links random")
            used = {**plan.options, **({} if plan.link_scale is None else {"link_scale": plan.link_scale})}
            table = table.assign(router=plan.router, links=plan.links, **used)
    if moved := subject.batches.moved:
        table = table.assign(rotate=moved.augmentation.rotate, shift=moved.augmentation.shift)
    output.table("evaluation", table)
    output.show(table, f"Trained as {subject.caption}" if changes else subject.caption)
    output.done()
