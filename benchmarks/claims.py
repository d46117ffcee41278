"""The tables of docs/claims.md, from the saved results in figures/. Each cell is a mean over seeds and its interval."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import pandas as pd

from routelens.studies.results import load_results
from routelens.studies.summary import mean_and_interval

FIGURES = Path(__file__).parents[1] / "figures"
FOLDERS = {study: f"{study}-quick-stand-in-data" for study in ("both-papers", "faces")}
ROUTERS = ["OptimCaps", "CapsNet", "EMCaps", "GroupCaps", "AttnCaps"]
MARGIN = 1.0  # points of accuracy that count as no difference
LEARNED = 99.5 - 10  # Paik et al. reach about 99.5% on MNIST


@cache
def runs(study: str) -> pd.DataFrame:
    return load_results(FIGURES / FOLDERS.get(study, f"{study}-quick")).runs


def seeds(study: str, metric: str, model: str, variant: str = "", test: str = "") -> pd.Series:
    chosen = runs(study).query("model == @model and variant == @variant and test == @test")
    return chosen.set_index("seed")[metric]


def level(values: pd.Series, digits: int = 1, sign: str = "") -> str:
    # A mean can fall on a tie, such as 4.55, which the last bit would otherwise decide.
    mean, low, high = (f"{round(value, 9):{sign}z.{digits}f}".replace("-", "−") for value in mean_and_interval(values))
    return f"{mean} [{low}, {high}]" if len(values) > 1 else mean


def change(values: pd.Series, digits: int = 1) -> str:
    return level(values, digits, "+")


def table(corner: str, rows: Iterable[str], columns: dict[str, Callable[[str], str]]) -> str:
    lines = [[corner, *columns], ["---"] * (1 + len(columns))]
    lines += [[row, *(cell(row) for cell in columns.values())] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def faces() -> str:
    rows = {
        "equal routing": ("caps2", "equal"),
        "dynamic routing": ("caps2", "unreg"),
        "ramp to 0.8": ("caps2", "ramp"),
        "`cnn1`": ("cnn1", "plain"),
    }

    def of(metric: str, digits: int) -> Callable[[str], str]:
        return lambda row: level(values, digits) if (values := seeds("faces", metric, *rows[row])).notna().any() else ""

    columns = {"Accuracy, %": of("accuracy", 1), "Entropy": of("entropy", 2), "Length": of("intact_length", 2)}
    falls = {"Fall, %": of("fall", 1), "In place, %": of("fall_in_place", 1), "AUROC": of("auroc", 2)}
    return table("routelens", rows, columns | falls)


def both_papers() -> str:
    def of(metric: str, digits: int) -> Callable[[str], str]:
        return lambda model: level(seeds("both-papers", metric, model, test="as trained"), digits)

    columns = {"Accuracy, %": of("accuracy", 1), "Entropy": of("entropy", 2), "Information": of("information", 2)}
    learned = runs("both-papers").groupby("model", sort=False).status.agg(lambda each: (each == "done").all())
    return table("Routing", learned.index[learned], columns)


def ten_iterations() -> str:
    def of(metric: str, digits: int) -> Callable[[str], str]:
        return lambda model: change(
            seeds("both-papers", metric, model, test="10 iterations")
            - seeds("both-papers", metric, model, test="as trained"),
            digits,
        )

    columns = {
        "Entropy": of("entropy", 2),
        "Accuracy": of("accuracy", 1),
        "Fall": of("fall", 1),
        "AUROC": of("auroc", 2),
    }
    return table("From 3 to 10 iterations", ["dynamic", "dynamic, ramp", "calibrated 0.1"], columns)


def gain(study: str, ours: str, other: str, test: str = "") -> Callable[[str], str]:
    return lambda model: change(
        seeds(study, "accuracy", model, ours, test) - seeds(study, "accuracy", model, other, test)
    )


def against_uniform() -> str:
    tests = {
        "CIFAR-10": ("routing-cifar10", ""),
        "MNIST, ±30°": ("routing-rotation", "±30°"),
        "MNIST, ±180°": ("routing-rotation", "±180°"),
        "MNIST, moved": ("routing-translation", "moved"),
    }
    return table(
        "Router", ROUTERS, {name: gain(study, "r=3", "uniform", test) for name, (study, test) in tests.items()}
    )


def head(metric: str, model: str, test: str = "as trained") -> pd.Series:
    return seeds("heads-mnist", metric, model, test=test)


def outcome(model: str, *above: tuple[pd.Series, float]) -> str:
    """Whether each of these values lies above its threshold, for a head that learned."""
    if (head("status", model) != "done").any() or head("accuracy", model).mean() < LEARNED:
        return "did not learn"
    intervals = [(*mean_and_interval(values)[1:], threshold) for values, threshold in above]
    if all(low > threshold for low, _, threshold in intervals):
        return "yes"
    return "no" if any(high < threshold for _, high, threshold in intervals) else "undecided"


def by_head(columns: dict[str, Callable[[str], str]]) -> str:
    return table("Head", runs("heads-mnist").model.unique(), columns)


def removal() -> str:
    def lost(model: str) -> pd.Series:
        return head("accuracy", model, "uniform links") - head("accuracy", model)

    return by_head(
        {
            "Accuracy, %": lambda model: level(head("accuracy", model)),
            "Change with uniform links": lambda model: change(lost(model)),
            "Harmless": lambda model: outcome(model, (lost(model), -MARGIN)),
        }
    )


def polarization() -> str:
    return by_head(
        {
            "Near 0 at 3, %": lambda model: level(head("near_zero", model)),
            "Near 0 at 10, %": lambda model: level(head("near_zero", model, "10 iterations")),
            "Near 1 at 10, %": lambda model: level(head("near_one", model, "10 iterations")),
            "Polarized": lambda model: outcome(model, (head("near_zero", model, "10 iterations"), 50)),
        }
    )


def overconfidence() -> str:
    def at_ten(model: str) -> pd.Series:
        return head("link_overconfidence", model, "10 iterations")

    def rise(model: str) -> pd.Series:
        return at_ten(model) - head("link_overconfidence", model)

    return by_head(
        {
            "At 10": lambda model: change(at_ten(model)),
            "Change from 3 to 10": lambda model: change(rise(model)),
            "Made overconfident": lambda model: outcome(model, (rise(model), 0), (at_ten(model), 0)),
        }
    )


TABLES = [faces, both_papers, ten_iterations, against_uniform, removal, polarization, overconfidence]

if __name__ == "__main__":
    print("\n\n".join(make() for make in TABLES))
