"""Turn a report of jax_bench.py into a Markdown table and a chart of speed-ups over XLA."""

import argparse
import json
import math
from pathlib import Path
from xml.sax.saxutils import escape

ROW, LABELS, DECADE, TOP = 22, 150, 140, 44


def rows_of(report):
    """Each workload that both got right, with XLA's time and ours, fastest gain first."""
    rows = [
        (name, result["xla"]["median_ms"], result["tensorweld"]["median_ms"])
        for name, result in report["results"].items()
        if result["tensorweld"]["ratio"]
    ]
    return sorted(rows, key=lambda row: row[2] / row[1])


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def tuned_cells(result, untuned):
    if not result["ratio"]:
        return [result["status"], ""]
    gain = f"{untuned / result['median_ms']:.2f}x" if result["records"] else "same code"
    return [figure(result["median_ms"]), gain]


def table(rows, results):
    has_tuned = all("tuned" in result for result in results.values())
    heads = ["XLA, ms", "tensorweld, ms", "Speed-up", *["Tuned, ms", "Over untuned"] * has_tuned]
    lines = [f"| Workload | {' | '.join(heads)} |", "|---|" + "--:|" * len(heads)]
    for name, theirs, ours in rows:
        cells = [figure(theirs), figure(ours), f"{figure(theirs / ours)}x"]
        cells += tuned_cells(results[name]["tuned"], ours) if has_tuned else []
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows, title):
    gains = [math.log10(theirs / ours) for _, theirs, ours in rows]
    one = LABELS + DECADE * max(-min(gains), 0)
    width, height = one + DECADE * max(*gains, 2) + 70, TOP + ROW * len(rows) + 24
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="24" font-size="15">{escape(title)}</text>',
    ]
    for power in range(int(max(gains)) + 1):
        x = one + DECADE * power
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{height - 22}" stroke="#ccc"/>')
        parts.append(f'<text x="{x:.0f}" y="{height - 7}" text-anchor="middle">{10**power}x</text>')
    for number, ((name, _, _), gain) in enumerate(zip(rows, gains)):
        y, end = TOP + ROW * number, one + DECADE * gain
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<path d="M{one:.0f} {y + 8}H{end:.0f}" stroke="#2b6cb0" stroke-width="16"/>',
            f'<text x="{max(end, one) + 6:.0f}" y="{y + 13}">{figure(10**gain)}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    report = json.loads(options.report.read_text())
    rows, machine = rows_of(report), report["environment"]
    title = f"Speed-up over jax.jit (jax {machine['versions']['jax']}, {machine['cpus']} cores)"
    options.chart.write_text(chart(rows, title))
    print(table(rows, report["results"]))


if __name__ == "__main__":
    main()
