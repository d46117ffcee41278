"""What the report says of each analysis: a heading, what it measures, its sentence, figure and table."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from routelens import wording
from routelens.plots.agreement import plot_agreement
from routelens.plots.compositionality import plot_compositionality
from routelens.plots.entropy import plot_entropy
from routelens.plots.interventions import plot_interventions
from routelens.plots.measures import plot_measures
from routelens.plots.polarization import plot_polarization
from routelens.plots.style import AnyFigure


@dataclass(frozen=True)
class Section:
    title: str
    about: str
    sentence: Callable[[pd.DataFrame], str]
    plot: Callable[[pd.DataFrame, str], AnyFigure]
    columns: dict[str, str]  # those shown, each with its definition


KEYS = {"layer": "", "iterations": ""}

SECTIONS = {
    "interventions": Section(
        "Does routing matter?",
        "The trained model is run with other links, and not retrained. Identity: its own, as a control. Uniform: "
        "1 / parents. Matched: uniform, scaled to give the layer its usual mean activation. Random: uniform times "
        "a draw from 0.8 to 1.2. Frozen: the mean links of other images. Shuffled: the links of one other image. "
        "Hardened: each child's strongest parent alone, in the last sum.",
        wording.interventions,
        plot_interventions,
        {
            "layer": "",
            "intervention": "",
            "accuracy": "with the links replaced",
            "change": "in accuracy, on the same images",
            "change_low": "lower end of its paired 95% interval",
            "change_high": "upper end",
            "flipped": "share of predictions that change",
            "score_change": "an image's largest change in a class score, on average",
            "activation_change": "change in the layer's mean activation",
            "scale": "factor on the uniform links of the matched run",
        },
    ),
    "compositionality": Section(
        "Swapped faces",
        "A model that responds to the arrangement of parts scores a face lower once they change places. The controls "
        "have the same parts pasted back in place, another person's parts, or blanks.",
        wording.compositionality,
        plot_compositionality,
        {
            "measure": "the softmax output (score), or the face capsule's length",
            "control": "",
            "faces": "",
            "control_mean": "mean on the controls",
            "swapped_mean": "mean on the swapped faces",
            "fall": "their difference, as a share of the first",
            "auroc": "chance that a control outscores a swapped face",
        },
    ),
    "agreement": Section(
        "Before and after routing",
        "Two classifiers are read from the last routed layer: the length of each class's plain sum of votes, and "
        "the sum of the links that each class receives.",
        wording.agreement,
        plot_agreement,
        {
            "both": "share of images that both get right",
            "initial_only": "only the sum of votes",
            "link_only": "only the links",
            "neither": "",
            "changed": "share where the routed class differs from that of the sum of votes",
            "corrected": "from wrong to right",
            "spoiled": "from right to wrong",
        },
    ),
    "polarization": Section(
        "Polarization",
        "Whether the links go to 0 and 1 as routing iterates, and whether they stop moving.",
        wording.polarization,
        plot_polarization,
        KEYS
        | {
            "near_zero": "share of links below 0.01",
            "above_half": "share at 0.5 or more",
            "near_one": "share at 0.99 or more",
            "step": "a child's largest change of a link in the last iteration, on average",
            "log_step": "the same for the logarithm of the link",
        },
    ),
    "entropy": Section(
        "Entropy",
        "How undecided each child is about its parent. Low entropy with no information is fixed wiring.",
        wording.entropy,
        plot_entropy,
        KEYS
        | {
            "entropy": "of a child's links, from 0 (one parent) to 1 (uniform)",
            "information": "mutual information of image and parent, on the same scale",
            "entropy_sum": "entropy summed over layers",
        },
    ),
    "measures": Section(
        "Capsules and links",
        "Which capsules respond, how much the links differ between images, and whether they reach a fixed point.",
        wording.measures,
        plot_measures,
        KEYS
        | {
            "capsules": "output types times positions",
            "t_score": "1 − entropy",
            "d_score": "largest standard deviation of a capsule's activation over images",
            "active": "capsules with an activation of 0.1 or more, on an average image",
            "dead": "capsules whose activation has mean and standard deviation of at most 0.01",
            "dyr": "standard deviation of a link over images, divided by that of evenly spread one-hot links",
            "residual": "mean change of a link in the last iteration",
            "steady": "share of links that changed by at most 0.001",
        },
    ),
}
