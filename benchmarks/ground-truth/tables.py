"""The tables of docs/ground-truth.md, from the saved results in figures/."""

from functools import cache
from pathlib import Path

import pandas as pd

from routelens.studies.results import load_results
from routelens.studies.summary import mean_and_interval

FIGURES = Path(__file__).parents[2] / "figures"
TRAINED, LONGER = "as trained", "100 iterations"


@cache
def runs(study: str) -> pd.DataFrame:
    folder = "ground-truth-quick" if study == "main" else f"ground-truth/{study}-quick"
    return load_results(FIGURES / folder).runs


def of(study: str, metric: str, test: str = "", variant: str = "") -> pd.DataFrame:
    """A row for each seed, and a column for each model."""
    chosen = runs(study).query("test == @test and variant == @variant")
    return chosen.pivot_table(metric, "seed", "model", sort=False)


def means(values: pd.DataFrame) -> pd.Series:
    return values.mean().map("{:.1f}".format)


def spreads(values: pd.DataFrame) -> pd.Series:
    return means(values) + values.std().map(lambda std: f" ± {std:.1f}" if pd.notna(std) else "")


def intervals(values: pd.DataFrame) -> pd.Series:
    form = "{:+z.1f} [{:+z.1f}, {:+z.1f}]"
    return values.apply(lambda seeds: form.format(*mean_and_interval(seeds)).replace("-", "−"))


def table(columns: dict[str, pd.Series]) -> str:
    cells = pd.concat(columns, axis=1).fillna("").reset_index(names="Model")
    lines = [cells.columns, ["---"] * cells.shape[1], *cells.values]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def accuracy() -> str:
    right = of("main", "accuracy", TRAINED)
    return table(
        {
            "Accuracy": spreads(right),
            "Gain over uniform": intervals(right.sub(right.uniform, axis=0).drop(columns="uniform")),
            "Parent accuracy": means(of("main", "parent_accuracy", TRAINED)),
            "Accuracy, unseen pair": means(of("main", "accuracy", "unseen pair")),
            "Accuracy, 7 objects": spreads(of("main", "accuracy", "7 objects")),
        }
    )


def iterations() -> str:
    def both(metric: str) -> pd.Series:
        return means(of("main", metric, TRAINED)) + " → " + means(of("main", metric, LONGER))

    routers = of("main", "parent_accuracy", TRAINED).columns.drop(["uniform", "self-routing"])
    names = {"accuracy": "Accuracy", "parent_accuracy": "Parent accuracy", "link_confidence": "Confidence"}
    return table({name: both(metric)[routers] for metric, name in names.items()})


def defaults() -> str:
    return table(
        {
            "Accuracy": spreads(of("defaults", "accuracy", TRAINED)),
            "Parent accuracy": means(of("defaults", "parent_accuracy", TRAINED)),
            "Accuracy, 100 iterations": spreads(of("defaults", "accuracy", LONGER).drop(columns="transformer")),
            "Accuracy, 7 objects": spreads(of("defaults", "accuracy", "7 objects")),
        }
    )


def read_outs() -> str:
    variants = runs("read-outs").variant.unique()
    return table({each.capitalize(): spreads(of("read-outs", "accuracy", variant=each)) for each in variants})


def entropy_loss() -> str:
    def rising(metric: str, test: str = TRAINED) -> pd.Series:
        each = [means(of("entropy-loss", metric, test, variant)) for variant in runs("entropy-loss").variant.unique()]
        return pd.concat(each, axis=1).agg(" → ".join, axis=1)

    names = {"link_confidence": "Confidence", "parent_accuracy": "Parent accuracy", "accuracy": "Accuracy"}
    columns = {name: rising(metric) for metric, name in names.items()}
    return table(columns | {"Accuracy, only decoys": rising("accuracy", "decoys alone")})


def two_levels() -> str:
    names = {"accuracy": "Accuracy", "parent_accuracy": "Parent accuracy, mean of both levels"}
    return table({name: spreads(of("two-levels", metric)) for metric, name in names.items()})


TABLES = [accuracy, iterations, entropy_loss, read_outs, defaults, two_levels]

if __name__ == "__main__":
    print("\n\n".join(make() for make in TABLES))
