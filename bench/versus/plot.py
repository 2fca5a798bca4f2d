"""Draw speed against VRAM from a saved comparison. It needs matplotlib.

python -m bench.versus.plot versus.json speed.svg
"""

import argparse
import json
from pathlib import Path

from bench.versus.report import SPEED, points
from bench.versus.rows import PLOTTED, shrunk

INK = "#78828c"  # these read on white and on black, so the page shows through
ENGINES = {"strata": ("Strata", "#2f81f7", "o"), "llama.cpp": ("llama.cpp", "#d2691e", "s")}
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "strata",  # the same figures give the same file
}


def draw(saved, out):
    import matplotlib
    from matplotlib.figure import Figure

    prompt = shrunk(saved["settings"]["shrink"])[PLOTTED[1]].probe.tokens
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        for column, (axes, title) in enumerate(
            zip(figure.subplots(1, 2), ("Decode", f"Prompt of {prompt:,}"), strict=True)
        ):
            for engine, (label, colour, marker) in ENGINES.items():
                line = [
                    (vram, speeds[column][SPEED])
                    for own, _, vram, *speeds in points(saved)
                    if own == engine and vram and speeds[column]
                ]
                axes.plot([x for x, _ in line], [y for _, y in line], marker=marker, color=colour, label=label)
                for index, (x, y) in enumerate(line):  # clear of a line that rises; the first two points are close
                    place, side = ((-3, 6), "right") if engine == "strata" and index else ((3, -13), "left")
                    axes.annotate(f"{y:,.0f}", (x, y), place, textcoords="offset points", ha=side, color=colour, size=9)
            axes.margins(0.12)
            axes.set(title=title, xlabel="Peak VRAM, GiB", ylabel="Tokens/s", xlim=(0, None), ylim=(0, None))
            axes.yaxis.set_major_formatter("{x:,.0f}")
            axes.grid(color=INK, alpha=0.2)
        figure.axes[0].legend(frameon=False, loc="lower right")
        figure.savefig(out, transparent=True, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path, help="what `python -m bench.versus --json` wrote")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        saved = json.loads(args.json.read_text())
        if not any(vram for _, _, vram, *_ in points(saved)):
            parser.exit(1, f"error: {args.json} has no speed with its VRAM. Run the comparison on a GPU.\n")
        draw(saved, args.out)
    except ImportError:
        parser.exit(1, "error: The plot needs matplotlib. Install it with `pip install matplotlib`.\n")
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.exit(1, f"error: Cannot draw {args.out} from {args.json}: {error}\n")


if __name__ == "__main__":
    main()
