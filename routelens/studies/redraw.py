"""Every table and figure that a folder of saved results can give."""

from pathlib import Path
from typing import Any

import numpy as np

from routelens.analyses.agreement import plot_agreement, plot_agreement_history
from routelens.analyses.arrangement import plot_arrangement
from routelens.analyses.compositionality import plot_compositionality
from routelens.analyses.entropy import plot_entropy
from routelens.analyses.polarization import plot_polarization
from routelens.csv_files import read_csv, write_csv
from routelens.drawing import save_figure
from routelens.errors import InputError
from routelens.files import write_text
from routelens.studies.figure import plot_face_pair, plot_study
from routelens.studies.results import StudyResults, load_results, read_about
from routelens.studies.tables import latex, markdown
from routelens.training.figure import plot_training

PLOTS = {
    "polarization": plot_polarization,
    "entropy": plot_entropy,
    "agreement": plot_agreement,
    "agreement_history": plot_agreement_history,
    "training": plot_training,
    "compositionality": plot_compositionality,
    "arrangement": plot_arrangement,
}
TEXT_COLUMNS = [
    "layer",
    "model",
    "data",
    "group",
    "label",
    "measure",
    "control",
    "face_class",
    "held_out",
    "placement",
    "run",
]


def draw(folder: Path) -> list[Path]:
    """Make every table and figure that `folder` has results for."""
    about = read_about(folder)
    try:
        written = _draw_study(load_results(folder), folder) if "metrics" in about else []
        for name, plot in PLOTS.items():
            if (path := folder / f"{name}.csv").exists():
                table = read_csv(path, maybe_text=TEXT_COLUMNS, other_text=False)
                written += save_figure(plot(table, _caption(about, name)), folder / name)
        if (path := folder / "face_pair.npy").exists():
            written += save_figure(plot_face_pair(np.load(path), about["caption"]), folder / "face_pair")
    except InputError:
        raise
    except (LookupError, AttributeError, TypeError, ValueError, EOFError) as error:
        raise InputError(f"the results in {folder} are not as routelens wrote them ({error!r:.200})") from error
    return written


def _caption(about: dict[str, Any], figure: str) -> str:
    if "metrics" not in about:
        return about["caption"]
    if figure == "training":  # a history is measured on other examples than the study's table is
        return f"{about['caption'].partition(', scored on')[0]}. Means over seeds, with 95% intervals."
    return f"{about['caption']} The first seed and test of each model."


def _draw_study(results: StudyResults, folder: Path) -> list[Path]:
    written = [
        write_text(folder / "table.md", markdown(results.summary, results.about, results.differences)),
        write_text(
            folder / "table.tex", latex(results.summary, results.about, results.differences, folder.resolve().name)
        ),
    ]
    if results.differences is not None:
        written.append(write_csv(results.differences, folder / "differences.csv"))
    if results.summary["mean"].notna().any():
        written += save_figure(plot_study(results), folder / "summary")
    return written
