"""The tables of docs/claims.md, from the saved results in figures/. Each cell is a mean over seeds and its interval."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import pandas as pd

from routelens.studies.results import load_results
from routelens.studies.summary import mean_and_interval

FIGURES = Path(__file__).parents[1] / "figures"
FOLDERS = {"faces": "faces-quick-stand-in-data", "both-papers": "both-papers-quick-stand-in-data"}
ROUTERS = ["OptimCaps", "CapsNet", "EMCaps", "GroupCaps", "AttnCaps"]


@cache
def runs(study: str) -> pd.DataFrame:
    return load_results(FIGURES / FOLDERS.get(study, f"{study}-quick")).runs


def seeds(study: str, metric: str, model: str, variant: str = "", test: str = "") -> pd.Series:
    chosen = runs(study).query("model == @model and variant == @variant and test == @test")
    return chosen.set_index("seed")[metric]


def level(values: pd.Series, digits: int = 1, sign: str = "") -> str:
    # A mean can fall on a tie, such as 4.55, which the last bit would otherwise decide.
    mean, low, high = (f"{round(value, 9):{sign}z.{digits}f}".replace("-", "−") for value in mean_and_interval(values))
    return f"{mean} [{low}, {high}]"


def change(values: pd.Series, digits: int = 1) -> str:
    return level(values, digits, "+")


def table(corner: str, rows: Iterable[str], columns: dict[str, Callable[[str], str]]) -> str:
    lines = [[corner, *columns], ["---"] * (1 + len(columns))]
    lines += [[row, *(cell(row) for cell in columns.values())] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def both_papers() -> str:
    def of(metric: str, digits: int) -> Callable[[str], str]:
        return lambda model: level(seeds("both-papers", metric, model, test="as trained"), digits)

    columns = {"Entropy": of("entropy", 2), "Information": of("information", 2)}
    columns |= {"Accuracy, %": of("accuracy", 1), "AUROC": of("auroc", 2)}
    return table("Routing", runs("both-papers").model.unique(), columns)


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


def entropy_share() -> str:
    def of(study: str, model: str, layers: int, ramp: str) -> Callable[[str], str]:
        return lambda variant: level(seeds(study, "entropy", model, variant.replace("sch", ramp)) / layers, 2)

    columns = {"Faces, caps2": of("faces", "caps2", 5, "sch")}
    columns["Fashion-MNIST, caps1"] = of("entropy-fashion-mnist", "caps1", 3, "sch1")
    columns["CIFAR-10, caps1"] = of("entropy-cifar10", "caps1", 4, "sch1")
    return table("Setting", ["unreg", "sda", "0.4", "0.8", "sch", "ramp"], columns)


def swapped_faces() -> str:
    def of(metric: str, row: str) -> pd.Series:
        return seeds("faces", metric, *row.split(" ", 1))

    rows = [f"caps2 {variant}" for variant in ("equal", "unreg", "sda", "ramp", "sch", "0.4", "0.8")]
    columns: dict[str, Callable[[str], str]] = {
        "Collapsed": lambda row: f"{(of('status', row) == 'collapsed').sum()} of 3",
        "Accuracy, %": lambda row: f"{of('accuracy', row).mean():.1f}",
        "Fall, %": lambda row: level(of("fall", row)),
        "Fall less unreg's": lambda row: "" if "unreg" in row else change(of("fall", row) - of("fall", "caps2 unreg")),
        "AUROC": lambda row: level(of("auroc", row), 2),
    }
    return table("Model", [*rows, "cnn1 plain", "cnn1 P1's margin", "cnn2 plain", "cnn3 plain"], columns)


def entropy_cost() -> str:
    def of(study: str) -> Callable[[str], str]:
        unregularised = seeds(study, "accuracy", "caps1", "unreg")
        return lambda variant: change(seeds(study, "accuracy", "caps1", variant) - unregularised)

    columns = {"Fashion-MNIST": of("entropy-fashion-mnist"), "CIFAR-10": of("entropy-cifar10")}
    return table("Setting", ["0.4", "0.8", "sch1", "sch2", "ramp"], columns)


def gain(study: str, ours: str, other: str, test: str = "") -> Callable[[str], str]:
    return lambda model: change(
        seeds(study, "accuracy", model, ours, test) - seeds(study, "accuracy", model, other, test)
    )


def against_baselines() -> str:
    pairs = [("r=3", "uniform"), ("r=3", "random"), ("r=10", "r=3")]
    return table("Router", ROUTERS, {f"{a} less {b}": gain("routing-cifar10", a, b) for a, b in pairs})


def robustness() -> str:
    tests = {"Rotated by ±180°": ("routing-rotation", "±180°"), "Moved": ("routing-translation", "moved")}
    return table(
        "Router", ROUTERS, {name: gain(study, "r=3", "uniform", test) for name, (study, test) in tests.items()}
    )


def retested(metric: str, test: str) -> Callable[[str], pd.Series]:
    return lambda model: seeds("removal-cifar10", metric, model, "r=3", test)


def moved_by(metric: str, test: str, digits: int = 1) -> Callable[[str], str]:
    return lambda model: change(retested(metric, test)(model) - retested(metric, "as trained")(model), digits)


def removal() -> str:
    columns = {"Accuracy, points": moved_by("accuracy", "uniform links")}
    columns["Predictions flipped, %"] = lambda model: level(retested("flipped", "uniform links")(model))
    return table("Router", ROUTERS, columns)


def polarization() -> str:
    columns = {"Change in entropy": moved_by("entropy", "10 iterations", 3)}
    for name, metric in [("Near 0 at 10, %", "near_zero"), ("Near 1 at 10, %", "near_one")]:
        columns[name] = lambda model, metric=metric: level(retested(metric, "10 iterations")(model))
    columns["Change in overconfidence"] = moved_by("overconfidence", "10 iterations")
    columns["The same, if trained with 10"] = lambda model: change(
        seeds("removal-cifar10", "overconfidence", model, "r=10", "as trained")
        - retested("overconfidence", "as trained")(model)
    )
    return table("Router", ROUTERS, columns)


TABLES = [
    both_papers,
    ten_iterations,
    entropy_share,
    swapped_faces,
    entropy_cost,
    against_baselines,
    robustness,
    removal,
    polarization,
]

if __name__ == "__main__":
    print("\n\n".join(make() for make in TABLES))
