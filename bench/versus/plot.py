"""Draw speed against the rows of a step, and against VRAM, from a saved comparison. It needs matplotlib.

python -m bench.versus.plot versus.json speed.svg
"""

import argparse
import json
from pathlib import Path

from bench.versus.report import SPEED, points
from bench.versus.rows import PLOTTED, RESIDENT, results, shrunk

VRAM = "Peak VRAM, GiB"
INK = "#78828c"  # these read on white and on black, so the page shows through
ENGINES = {"strata": ("Strata", "#2f81f7", "o"), "llama.cpp": ("llama.cpp", "#d2691e", "s")}
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "strata",  # the same figures give the same file
}


def against_rows(saved, engine, kind):
    """(rows, speed) with all experts in VRAM. Decoding has a row for each stream, and a prompt one for each token."""
    found, line = results(saved, engine, RESIDENT), {}
    for row in shrunk(saved["settings"]["shrink"]).values():
        probe = row.probe
        if probe.kind == kind and str(probe) in found and (kind == "prompt" or probe.tokens == 1):
            line[probe.tokens * probe.streams] = found[str(probe)][SPEED]
    return sorted(line.items())


def against_vram(saved, engine, column):
    return [
        (vram, speeds[column][SPEED])
        for name, _, vram, *speeds in points(saved)
        if name == engine and vram and speeds[column]
    ]


def panels(saved):
    """(title, x's label, each engine's line) of those in which some line has two points."""
    prompt = shrunk(saved["settings"]["shrink"])[PLOTTED[1]].probe.tokens
    every = [
        ("Decode", "Streams", against_rows, "decode"),
        ("Prompt", "Tokens", against_rows, "prompt"),
        ("Decode", VRAM, against_vram, 0),
        (f"Prompt of {prompt:,}", VRAM, against_vram, 1),
    ]
    lines = [(title, x, {engine: line(saved, engine, key) for engine in ENGINES}) for title, x, line, key in every]
    return [panel for panel in lines if any(len(line) > 1 for line in panel[2].values())]


def draw(saved, out):
    import matplotlib
    from matplotlib.figure import Figure

    drawn = panels(saved)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 3.4 * (height := -(-len(drawn) // 2))), layout="constrained")
        for index, (title, x_label, lines) in enumerate(drawn):
            axes = figure.add_subplot(height, 2, index + 1, title=title, xlabel=x_label, ylabel="Tokens/s")
            for engine, line in lines.items():
                label, colour, marker = ENGINES[engine]
                axes.plot([x for x, _ in line], [y for _, y in line], marker=marker, color=colour, label=label)
            if x_label != VRAM:
                axes.set_xscale("log", base=2)
            axes.set_ylim(0, None)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.yaxis.set_major_formatter("{x:,.0f}")
            axes.grid(color=INK, alpha=0.2)
        figure.axes[0].legend(frameon=False, loc="upper left")
        figure.savefig(out, transparent=True, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path, help="what `python -m bench.versus --json` wrote")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        saved = json.loads(args.json.read_text())
        if not panels(saved):
            parser.exit(1, f"error: {args.json} has too few speeds for a line. Measure more rows.\n")
        draw(saved, args.out)
    except ImportError:
        parser.exit(1, "error: The plot needs matplotlib. Install it with `pip install matplotlib`.\n")
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.exit(1, f"error: Cannot draw {args.out} from {args.json}: {error}\n")


if __name__ == "__main__":
    main()
