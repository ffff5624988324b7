"""Draws the plots of docs/benchmarks.md from that page's own tables, so that the two cannot disagree.

python benchmarks/plots.py [--out docs/images]
"""

import argparse
import re
from pathlib import Path

from axo_core.extras import require_extra

DOCS = Path(__file__).resolve().parents[1] / "docs"
# A picture's name, the heading of its table, and the columns to draw.
PLOTS = {
    "fine-tuning": ("Fine-tuning", ["real tokens/s", "peak GiB"]),
    "orpo": ("ORPO", ["pairs per minute", "peak GiB"]),
    "fused-loss": ("The fused loss", ["time over ours", "MiB beyond inputs and gradients"]),
}
OURS = ("AxolotlTrainer", "linear_cross_entropy")


def table(page, heading):
    """The first table under a heading, as each column's title and cells."""
    section = page.partition(f"\n## {heading}\n")[2]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    titles, _, *rows = ([cell.strip().replace("`", "") for cell in line.strip("|").split("|")] for line in lines)
    return dict(zip(titles, zip(*rows, strict=True), strict=True))


def draw(columns, titles, path):
    from matplotlib.figure import Figure

    names = next(iter(columns.values()))
    figure = Figure(figsize=(9, 0.7 + 0.34 * len(names)), layout="constrained")
    colours = ["#1f6fb2" if name.startswith(OURS) else "#a9b1b8" for name in names]
    for axes, title in zip(figure.subplots(1, len(titles), sharey=True), titles, strict=True):
        bars = axes.barh(names, [float(cell.replace(",", "")) for cell in columns[title]], color=colours)
        axes.bar_label(bars, columns[title], padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xticks([])
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.margins(x=0.18)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def draw_curves(columns, path):
    """A line for each seed, through the columns that are titled with a step."""
    from matplotlib.figure import Figure

    steps = {int(title.split()[1]): cells for title, cells in columns.items() if title.startswith("step ")}
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for row, seed in enumerate(columns["seed"]):
        axes.plot(list(steps), [float(cells[row]) for cells in steps.values()], marker="o", label=f"seed {seed}")
    axes.set(xlabel="step", xticks=list(steps), ylim=(0, None))
    axes.set_title("held-out reward", loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=DOCS / "images")
    folder = parser.parse_args().out
    require_extra("matplotlib", "plot", "Drawing")
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    for name, (heading, titles) in PLOTS.items():
        draw(table(page, heading), titles, folder / f"{name}.png")
    draw_curves(table(page, "What GRPO learns"), folder / "learning-curves.png")


if __name__ == "__main__":
    main()
