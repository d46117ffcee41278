"""How far swapped faces score below a control, with intervals that resample people and keep each face's pair."""

import numpy as np
import pandas as pd
from scipy.stats import bootstrap, t as student

RESAMPLES = 2000
STATISTICS = ("difference", "fall", "auroc")


def compare(
    control: np.ndarray,
    swapped: np.ndarray,
    identities: np.ndarray,
    seed: int = 0,
    ranked_by: tuple[np.ndarray, np.ndarray] | None = None,
) -> dict[str, float]:
    """The difference of the means, the relative fall and the AUROC, each with a 95% percentile interval.

    `ranked_by` gives the two sets of scores on a scale where they do not saturate, for the AUROC.
    """
    people, person_of = np.unique(identities, return_inverse=True)
    control_key, swapped_key = ranked_by or (control, swapped)
    order = np.argsort(swapped_key)
    below, not_above = (np.searchsorted(swapped_key[order], control_key, side) for side in ("left", "right"))
    own_wins, own_pairs = _within_each_person(control_key, swapped_key, person_of)

    def statistics(drawn: np.ndarray, axis: int = -1) -> np.ndarray:
        """`drawn` [..., people]. A face weighs as often as its person was drawn, so nothing is sorted again."""
        times = np.apply_along_axis(np.bincount, -1, drawn, minlength=len(people))
        weights = times[..., person_of]
        total = weights.sum(-1)
        lowest = np.insert(weights[..., order].cumsum(-1), 0, 0, axis=-1)  # weight of the k lowest swapped faces
        wins = (weights * (lowest[..., below] + lowest[..., not_above])).sum(-1) / 2
        difference = weights @ (control - swapped)
        # Copies of one person must not count as two people: a face nearly always outscores its own swap.
        within, other_pairs = times @ own_wins / (times @ own_pairs), total**2 - times**2 @ own_pairs
        between = np.where(other_pairs > 0, (wins - times**2 @ own_wins) / np.maximum(other_pairs, 1), within)
        auroc = between + (within - between) * own_pairs.sum() / len(control) ** 2
        return np.stack([difference / total, difference / (weights @ control), auroc])

    everyone = np.arange(len(people))
    low = high = np.full(len(STATISTICS), np.nan)
    if len(people) > 1:
        low, high = bootstrap(
            (everyone,), statistics, n_resamples=RESAMPLES, batch=200, method="percentile", rng=seed
        ).confidence_interval
    result = {"control_mean": control.mean(), "swapped_mean": swapped.mean()}
    for name, *values in zip(STATISTICS, statistics(everyone), low, high, strict=True):
        result |= zip((name, f"{name}_low", f"{name}_high"), values, strict=True)
    return result


def share_with_interval(wins: np.ndarray, identities: np.ndarray) -> tuple[float, float, float]:
    """The mean of `wins`, each 0, ½ or 1, with Wilson's 95% interval for as many images as their people are worth.

    A bootstrap would give a perfect score an interval of no width, however few the people.
    """
    _, person_of = np.unique(identities, return_inverse=True)
    share, faces = wins.mean(), np.bincount(person_of)
    if len(faces) < 2:
        return share, 0.0, 1.0
    variance = np.square(np.bincount(person_of, wins - share)).sum() / len(wins) ** 2
    worth = min(share * (1 - share) / variance, len(wins)) if variance > 1e-12 else len(faces)
    spread = student.ppf(0.975, len(faces) - 1) ** 2 / worth
    middle, half = share + spread / 2, np.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return share, max(0.0, (middle - half) / (1 + spread)), min(1.0, (middle + half) / (1 + spread))


def _within_each_person(
    control: np.ndarray, swapped: np.ndarray, person_of: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Mann and Whitney's U of each person's controls against their swaps, and the number of those pairs."""
    faces = np.bincount(person_of)
    ranks = pd.Series(np.concatenate([control, swapped])).groupby(np.tile(person_of, 2)).rank()
    return np.bincount(person_of, ranks.iloc[: len(control)]) - faces * (faces + 1) / 2, faces**2
