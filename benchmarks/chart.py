"""The README's chart: each script's speed over stock Lightning, with and without the cache."""

import statistics

from matplotlib.figure import Figure

from benchmarks.cases import SCRIPTS

BARS = (
    ("ours", "PrefetchCallback(), a whole fit", "#2a7ab9", -0.2),
    ("cached", 'PrefetchCallback(cache="auto"), from the second epoch', "#e8973a", 0.2),
)


def draw(ratios, path):
    """`ratios` has a list of each round's, by the names of the two runs."""
    figure = Figure(figsize=(8, 0.45 * len(SCRIPTS) + 1.2), layout="constrained")
    axes = figure.subplots()
    for side, label, colour, offset in BARS:
        rounds = [ratios[f"{side}:{script.name}", f"stock:{script.name}"] for script in SCRIPTS]
        places = [number + offset for number in range(len(SCRIPTS))]
        axes.barh(places, list(map(statistics.median, rounds)), 0.38, color=colour, label=label)
        axes.hlines(places, list(map(min, rounds)), list(map(max, rounds)), color="black", linewidth=1)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(SCRIPTS)), [script.title for script in SCRIPTS], fontsize=9)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed over stock Lightning on two CPU cores: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
