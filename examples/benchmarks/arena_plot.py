"""Draw the arena's errors and seconds for the README, and print them.

    python arena_plot.py --peers PEERS.csv

results/arena-NAME.csv holds one model's scores, where NAME is a release or a peer. PEERS.csv has
the same columns, and gives seasonal naive's scores and those of the peers that have no such file.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

RESULTS = Path(__file__).parent / "results"
PICTURE = Path(__file__).parents[2] / "docs" / "arena.png"
OURS = ("tab:red", "o")
PEERS = {
    "chronos2": ("Chronos-2", "tab:blue", "s"),
    "lightgbm": ("LightGBM", "tab:green", "^"),
    "ets": ("ETS", "tab:grey", "D"),
}
FAMILIES = {
    "A": "long sub-daily series",
    "B": "interacting columns",
    "C": "known covariates",
    "D": "panels",
    "E": "short business series",
}


def newest_release() -> str:
    names = (path.stem.removeprefix("arena-") for path in RESULTS.glob("arena-*.*.*.csv"))
    releases = [name for name in names if name.replace(".", "").isdigit()]
    return max(releases, key=lambda name: [int(part) for part in name.split(".")])


def summary(name: str, peers: pd.DataFrame) -> pd.Series:
    """Geometric means of the MASE over seasonal naive's, and the CPU seconds."""
    path = RESULTS / f"arena-{name}.csv"
    scores = (pd.read_csv(path) if path.exists() else peers.query("model == @name")).set_index(
        "task"
    )
    naive = peers.query("model == 'seasonal_naive'").set_index("task")
    logs = np.log(scores["mase"] / naive["mase"])
    if logs.empty or logs.isna().any():
        raise SystemExit(f"{name} and seasonal_naive need scores for the same tasks.")
    totals = {"all": np.exp(logs.mean()), "seconds": (scores["fit_s"] + scores["predict_s"]).sum()}
    return pd.concat([np.exp(logs.groupby(naive["family"]).mean()), pd.Series(totals)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--release", default=newest_release())
    parser.add_argument("--out", type=Path, default=PICTURE)
    args = parser.parse_args()
    peers, models = pd.read_csv(args.peers), {args.release: (f"FreEformer {args.release}", *OURS)}
    models |= PEERS
    table = pd.DataFrame({name: summary(name, peers) for name in models})
    print(table.round(3).to_string())

    figure, (overall, by_family) = plt.subplots(1, 2, figsize=(9.5, 3.6), layout="constrained")
    for rank, (name, (label, colour, marker)) in enumerate(models.items()):
        style = {"color": colour, "marker": marker, "linestyle": "", "markersize": 7}
        place = table[name]["seconds"], table[name]["all"]
        overall.plot(*place, **style)
        overall.annotate(label, place, (0, 8), textcoords="offset points", ha="center")
        rows = np.arange(len(FAMILIES)) + 0.12 * (rank - 1.5)
        by_family.plot(table[name][list(FAMILIES)], rows, **style)
    error = "MASE over seasonal naive's"
    overall.set(title="All tasks", xlabel="CPU seconds to fit and forecast", ylabel=error)
    overall.set_xlim(0, 1.15 * table.loc["seconds"].max())
    overall.margins(y=0.15)
    by_family.set(title="By family", xlabel=error)
    by_family.set_yticks(range(len(FAMILIES)), FAMILIES.values())
    by_family.invert_yaxis()
    for axes in (overall, by_family):
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
