"""A saved comparison as tables of Markdown. What was not measured is a dash, and ratios are rounded down."""

from bench.versus.rows import CAP, CAPPED_GAIN, FORCED_GAINS, PLOTTED, RESIDENT, ROWS, results, shrunk
from bench.versus.sweep import cliffs

SPEED = "tokens_per_second"


def tables(saved):
    settings = saved["settings"]
    rows, ratios, others = shrunk(settings["shrink"]), [], []
    short = [results(saved, "strata", RESIDENT).get(str(rows[name].probe)) for name in PLOTTED]
    for name, row in rows.items():
        places = (settings["vram"], settings["llama_cache"]) if row.placement == "small" else (row.placement,) * 2
        ours, theirs = (
            results(saved, engine, place).get(str(row.probe))
            for engine, place in zip(("strata", "llama.cpp"), places, strict=True)
        )
        title = row.title.format(vram=settings["vram"], **row.probe._asdict())
        if row.required and (ours or theirs):
            ratio = _ratio(ours, theirs) if ours and theirs else "-"
            hits = f"{ours['hit_rate']:.1%}" if ours and ours["hit_rate"] not in (None, 1) else "-"
            ratios.append((title, _speed(theirs), _speed(ours), ratio, f"{row.required}x", hits))
        elif ours:
            others.append((title, *_own_cells(name, ours, *short, len(distinct_hashes(saved)))))
    placed = [
        (engine, placement, f"{vram:.1f}" if vram else "-", *map(_speed, speeds))
        for engine, placement, vram, *speeds in points(saved)
    ]
    return "\n\n".join(
        "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))
        for header, lines in (
            (("Case", "llama.cpp, tokens/s", "Strata", "Ratio", "Required", "Strata's expert hits"), ratios),
            (("Strata alone", "Result", "Required", "From"), others),
            (("Engine", "Placement", "Peak VRAM, GiB", "Decode", "Prompt"), placed),
        )
        if lines
    )


def points(saved):
    """(engine, placement, peak VRAM, decoding, reading) of the placements that have one of these speeds."""
    rows, peaks = shrunk(saved["settings"]["shrink"]), {}
    probes = [str(rows[name].probe) for name in PLOTTED]
    for load in saved["loads"]:
        if load["results"].keys() & probes:
            key = load["engine"], load["placement"]
            peaks[key] = max(peaks.get(key, 0), load.get("vram_gib", 0))
    found = [(*key, peak, *map(results(saved, *key).get, probes)) for key, peak in peaks.items()]
    return sorted(found, key=lambda point: (point[0], point[2]))


def distinct_hashes(saved):
    probe = str(ROWS["hashes"].probe)
    return {tuple(load["results"][probe]["hashes"]) for load in saved["loads"] if probe in load["results"]}


def _own_cells(name, own, decode, prompt, hashes):
    if name == "hashes":
        return "the same in every load" if hashes == 1 else "DIFFERENT", "the same", " ".join(own["hashes"])
    if name == "readme-vram":
        return f"{own['peak_gib']:.2f} GiB", f"at most {CAP}", "the driver's count after every step"
    if name.startswith("readme"):
        return f"{_speed(own)} tokens/s", "-", f"{own['hit_rate'] or 1:.1%} hits"
    if name.endswith("sweep"):
        found = [f"{kind} {rows} to {rows + 1}: {ms:.1f} to {more:.1f} ms" for kind, rows, ms, more in cliffs(own)]
        return "; ".join(found) or "none", "none", f"{len(own['streams']) + len(own['prompts'])} sizes"
    if name == "idle":
        source = f"{own['graphs']:.1f} graphs a token, at {_speed(own)} tokens/s"
        return f"{own['idle']:.1%} to {own['at_most']:.1%}", "under 5%", source
    if name == "profile":
        parts = (f"{kernel} {time:.0f} ({count:.0f})" for kernel, (time, count) in own["kernels"].items())
        total = sum(time for time, _ in own["kernels"].values())
        return f"{total / 1000:.2f} ms", "-", f"microseconds (launches): {', '.join(parts)}"
    if "drafts" in name:
        source = f"{_speed(own)} against {_speed(own['plain'])} tokens/s"
        least = CAPPED_GAIN if name == "capped-drafts" else FORCED_GAINS[ROWS[name].probe.streams]
        return _ratio(own, own["plain"]), f"at least {least}x", source
    if name == "round":  # a plain step of an engine with a head may be dearer than it need be
        source = f"{own['step_ms']:.2f} ms; a plain step takes {own['plain_ms']:.2f} ms with the head loaded"
        if not decode:
            return "-", "at most 1.8", source
        plain = 1000 / decode[SPEED]
        return f"{own['step_ms'] / min(own['plain_ms'], plain):.2f}", "at most 1.8", f"{source}, {plain:.2f} without"
    if least := {"decode-128k": "75%", "policy": "97%"}.get(name):
        share = f"{1000 * own[SPEED] // decode[SPEED] / 10}%" if decode else "-"
        return share, f"at least {least}", f"{_speed(own)} tokens/s"
    times = [f"{int(depth):,} in {time:.2f} s" for depth, time in own["seconds"].items() if int(depth).bit_count() == 1]
    source = "; ".join([f"{_speed(own)} tokens/s", *times])
    return f"{prompt[SPEED] / own[SPEED]:.2f}" if prompt else "-", "about 1", source


def _ratio(figures, others):
    return f"{100 * figures[SPEED] // others[SPEED] / 100:.2f}x"


def _speed(figures):
    return f"{figures[SPEED]:,.1f}" if figures else "-"
