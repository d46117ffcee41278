"""The figures of docs/leave-one-out.md on Gaussian votes: random sizes, scales and noise, against other routers.

python benchmarks/planted_votes.py [--seed 0] [--tasks 40]
"""

import argparse

import numpy as np
import pandas as pd

from routelens import PlantedTask, score_routers

RIVALS = ["dynamic", "em", "optim", "group", "attention", "sda", "sda-p1", "calibrated"]


def random_task(random: np.random.RandomState) -> PlantedTask:
    inputs, outputs = (round(2 ** random.uniform(*bounds)) for bounds in [(3, 9), (1, 5)])
    present = random.randint(1, min(outputs, inputs // 3) + 1)
    dim, noise, scale = 2 ** random.randint(1, 6), random.uniform(0.1, 1), 10 ** random.uniform(-2, 2)
    return PlantedTask(inputs, outputs, dim, (1,) * present, noise, scale)


def compare(task: PlantedTask, seed: int) -> dict[str, float]:
    rivals = score_routers(RIVALS, tasks={"": task}, iters=10, seed=seed).set_index("router").brier
    ours = score_routers("leave-one-out", tasks={"": task}, iters=[10, 100], seed=seed)
    return {
        **{name: getattr(task, name) for name in ("inputs", "outputs", "dim", "noise", "scale")},
        "present": len(task.shares),
        "true_poses": rivals["true poses"],
        "rival": rivals[RIVALS].min(),
        "brier": ours.brier[0],
        "overconfidence": ours.confidence[1] - ours.parent_accuracy[1],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks", type=int, default=40)
    asked = parser.parse_args()
    random = np.random.RandomState(asked.seed)
    table = pd.DataFrame([compare(random_task(random), asked.seed) for _ in range(asked.tasks)])
    lower, calibrated = table.brier < table.rival, table.overconfidence.abs() <= 0.05
    print(table[~(lower & calibrated)].to_string(float_format="{:.3g}".format))
    print(f"Brier score at 10 iterations, mean: {table[['brier', 'rival', 'true_poses']].mean().round(3).to_dict()}")
    print(f"Lower than the best rival's on {lower.sum()} of {len(table)} tasks")
    print(f"Confidence within 0.05 of accuracy at 100 iterations on {calibrated.sum()}")
