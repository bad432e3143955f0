"""Renders benchmarks/results/*.json into docs/benchmarks.md, the README and docs/speed.svg.

    python benchmarks/report.py

In a page, it fills what lies between `<!-- generated: NAME -->` and `<!-- end -->` with the
result of the section function NAME.
"""

import json
import math
import re
import statistics
import textwrap
from html import escape
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = "README.md", "docs/benchmarks.md"
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
ROW, LABELS, DECADE, TOP = 22, 150, 140, 44
MODELS = {"minilm": "MiniLM-L6", "minilm-int8": "MiniLM-L6, int8", "resnet": "ResNet-"}
MODELS |= {"vit": "ViT-B/16", "whisper": "Whisper tiny's encoder"}
CONDITIONS = {
    "jax-programs": "{} other programs",
    "jax-one-core": "{} workloads on one core",
    "jax-many-cores": "{} workloads on 16 cores",
    "jax-contention": "{} workloads, two copies at once",
}
OPTIMIZED = {
    "arithmetic": "Elementwise chain",
    "sliced": "The same, with a slice to carry through all of it",
    "views": "Transposes and reshapes that cancel",
    "shifts": "Slices, concatenations and pads",
    "masks": "Iota masks",
    "loops": "A loop in every six ops",
    "gradient": "A JAX gradient, of about 1.5 times as many ops",
}
COMPILED = {
    "compile-time": "{} workloads",
    "compile-time-examples": "{} programs on diffrax, equinox and numpyro",
    "compile-time-deep": "A training step of 32 equal layers",
}
SECTIONS = {}


def section(function):
    SECTIONS[function.__name__] = function
    return function


def load(folder):
    paths = sorted(folder.glob("*.json"))
    return {path.stem: json.loads(path.read_text()) | {"name": path.stem} for path in paths}


def family(results, prefix):
    """The records called `prefix-SUFFIX`, by suffix."""
    found = {name: x for name, x in results.items() if name.startswith(f"{prefix}-")}
    return {name.removeprefix(f"{prefix}-"): record for name, record in found.items()}


def figure(number, digits=3):
    if round(number) >= 10 ** (digits - 1):
        return f"{number:,.0f}"
    return f"{number:#.{digits}g}"


def times(number, digits=3):
    return f"{figure(number, digits)}x"


def span(numbers):
    return " to ".join(dict.fromkeys(times(pick(numbers), 2) for pick in (min, max)))


def machine(record):
    cores, processor = record["machine"]["cores"], record["machine"]["processor"]
    return f"{cores} core{'s' * (cores > 1)} of {processor}"


def table(heads, rows, labels=1):
    """The first `labels` columns are text, and the others numbers."""
    lines = [heads, ["---"] * labels + ["--:"] * (len(heads) - labels), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def prose(text, indent=""):
    return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)


def sources(*records):
    """How each record was made."""

    def line(record):
        prefix = "taskset -c 0 " * (record["name"] == "jax-one-core")
        output = f"--json benchmarks/results/{record['name']}.json"
        versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
        place = f"{machine(record)}; " if record["machine"] else ""
        return f"- {place}{versions}:\n  `{prefix}{record['command']} {output}`"

    return "\n".join(map(line, records))


def by_speedup(record):
    return dict(sorted(record["rows"].items(), key=lambda item: -item[1].get("speedup", 0)))


def jax_table(record, label, digits=3):
    def milliseconds(row, engine):
        return row.get(f"{engine}_status") or figure(row[f"{engine}_ms"], digits)

    is_tuned, lines = "tuned" in record["summary"], []
    for name, row in by_speedup(record).items():
        cells = [f"`{name}`", milliseconds(row, "xla"), milliseconds(row, "tensorweld")]
        cells.append(times(row["speedup"], digits) if "speedup" in row else "")
        if is_tuned:
            no_gain = "same code" if "tuned_ms" in row and "speedup" in row else ""
            gain = times(row["tuning_gain"]) if "tuning_gain" in row else no_gain
            cells += milliseconds(row, "tuned"), gain
        lines.append(cells)
    tuned = ["Tuned, ms", "Over untuned"] * is_tuned
    return table([label, "XLA, ms", "tensorweld, ms", "Speed-up", *tuned], lines)


def averages(summary):
    mean, median = times(summary["geomean"], 2), times(summary["median"], 2)
    return f"{mean} in geometric mean and {median} at the median"


def onnx_rows(results):
    """The model, its input's shape, the figures and their record."""
    for record in family(results, "onnx").values():
        for name, row in record["rows"].items():
            model, shape = name.split()
            model = MODELS.get(model) or model.replace("resnet", MODELS["resnet"])
            yield model, shape.replace("x", " x "), row, record


def torch_rows(results):
    return {k: x for record in family(results, "torch").values() for k, x in record["rows"].items()}


def torch_average(results):
    speedups = [x["speedup"] for x in torch_rows(results).values()]
    mean, median = (times(x(speedups), 2) for x in (statistics.geometric_mean, statistics.median))
    least = times(min(speedups), 2)
    return f"{mean} in geometric mean and {median} at the median; at least {least}"


@section
def headlines(results):
    jax, compiles = results["jax"], results["compile-time"]
    slowest, least = [x for x in by_speedup(jax).items() if "speedup" in x[1]][-1]
    speed = f"{averages(jax['summary']['tensorweld'])}; at least {times(least['speedup'], 2)}"
    rows = [(f"{len(jax['rows'])} JAX programs", "`jax.jit`", f"{speed} (`{slowest}`)", [jax])]
    cold, cached = (times(compiles["summary"][state], 2) for state in ("cold", "cached"))
    took = f"A first compile takes {cold} as long, and one from the disk cache {cached}"
    rows.append(("Compiling them", "`jax.jit`", took, [compiles]))
    work = f"{len(torch_rows(results))} PyTorch programs"
    peer = "The faster of eager mode and Inductor"
    rows.append((work, peer, torch_average(results), family(results, "torch").values()))
    for weights in "int8", "int4":
        decoders = [x for name, x in family(results, "decode").items() if name.endswith(weights)]
        cases = [case for record in decoders for case in record["rows"].values()]
        rates = (f"{x} {span([y[x]['speedup'] for y in cases])}" for x in ("decode", "prefill"))
        has_both = any("ONNX Runtime" in case["decode"] for case in cases)
        peer = "The faster of ONNX Runtime and llama.cpp" if has_both else "llama.cpp"
        rows.append((f"SmolLM2 in {weights}", peer, "; ".join(rates).capitalize(), decoders))
    groups = {}
    for model, _, row, record in onnx_rows(results):
        name = "ResNets" if model.startswith("ResNet") else model
        groups.setdefault(name, []).append((row["speedup"], record))
    for name, found in groups.items():
        speedups, records = zip(*found)
        rows.append((name, "ONNX Runtime", span(speedups), records))
    places = ["; ".join(dict.fromkeys(map(machine, records))) for *_, records in rows]
    heads, lines = ["Work", "Against", "Speed-up"], [row[:3] for row in rows]
    if len(set(places)) == 1:
        return f"On {places[0]}, by [this method](docs/benchmarks.md):", table(heads, lines, 3)
    lines = [(*line, place) for line, place in zip(lines, places)]
    return "By [this method](docs/benchmarks.md):", table([*heads, "On"], lines, 4)


@section
def workloads(results):
    record = results["jax"]
    text = f"The speed-up is {averages(record['summary']['tensorweld'])}."
    if tuned := record["summary"].get("tuned"):
        text += f" [Tuned](tuning.md), it is {averages(tuned)}."
        text += ' "Same code" means that the tuner kept every default.'
    return jax_table(record, "Workload"), prose(text), sources(record)


@section
def conditions(results):
    rows = []
    for name, what in CONDITIONS.items():
        summary = results[name]["summary"]
        mean, least = summary["tensorweld"]["geomean"], summary["tensorweld"]["worst"]
        rows.append([what.format(summary["count"]), times(mean, 2), f"{least:.2f}x"])
    heads = ["Speed-up over XLA on", "Geometric mean", "Least"]
    return table(heads, rows), sources(*(results[name] for name in CONDITIONS))


def gpu_rows(record, prefix=""):
    rows = record["rows"].items()
    return {name.removeprefix(prefix): x for name, x in rows if name.startswith(prefix)}


def gpu_speedups(rows, engine):
    return [x["xla_ms"] / x[f"{engine}_ms"] for x in rows.values() if f"{engine}_ms" in x]


def spread(speedups):
    summary = {
        "geomean": statistics.geometric_mean(speedups),
        "median": statistics.median(speedups),
    }
    return f"{averages(summary)}; at least {times(min(speedups), 2)}"


@section
def gpu(results):
    check, programs = results["gpu-check"], results["gpu-programs"]
    workloads, engines = gpu_rows(check, "workloads/"), ("jit", "compile")
    rows = sorted(workloads.items(), key=lambda item: item[1]["jit_ms"] / item[1]["xla_ms"])
    lines = [[f"`{name}`", *(figure(x[f"{y}_ms"]) for y in ("xla", *engines))] for name, x in rows]
    groups = {"workloads": workloads, "other programs": gpu_rows(programs)}
    summary = [
        [f"{len(speedups := gpu_speedups(found, engine))} {name}", f"`{engine}`", spread(speedups)]
        for name, found in groups.items()
        for engine in engines
    ]
    solves = " and ".join(
        f"{figure(1e3 * x['seconds'], 2)} ms for {x['unknowns']:,} unknowns"
        for x in gpu_rows(check, "poisson/").values()
    )
    return (
        f"On an {check['summary']['device']}:",
        table(["Workload", "`jax.jit`, ms", "`tw.jit`, ms", "`tw.compile`, ms"], lines),
        table(["Programs", "Through", "Speed-up over `jax.jit`"], summary, 3),
        prose(f"[The Poisson example](examples.md) takes {solves}."),
        sources(check, programs),
    )


@section
def sweep(results):
    record = results["sweep"]
    rows = dict(reversed(by_speedup(record).items()))
    worst = [(name, x) for name, x in rows.items() if x["tensorweld"][-1] > 0.2][:10]
    lines = [
        [f"`{name}`", figure(x["xla"][-1]), figure(x["tensorweld"][-1]), f"{x['speedup']:.2f}x"]
        for name, x in worst
    ]
    mean = statistics.geometric_mean(x["speedup"] for x in rows.values())
    wrong = sum(not x["right"] for x in rows.values())
    growing = sum(x["grows_faster"] for x in rows.values())
    text = (
        f"Of {len(rows)} cases, {wrong} differ from XLA's results and {growing} grow faster than "
        f"its time. The speed-up is {times(mean, 2)} in geometric mean. These are the least among "
        "those that take over 0.2 ms:"
    )
    heads = ["Case", "XLA, ms", "tensorweld, ms", "Speed-up"]
    return prose(text), table(heads, lines), sources(record)


@section
def scripts(results):
    record = results["scripts"]
    rows = [
        [
            f"`{name}`",
            figure(x["xla"]),
            *map(times, (x["xla"] / x["cold"], x["xla"] / x["cached"], x["running"])),
        ]
        for name, x in record["rows"].items()
    ]
    heads = ["Script", "XLA, s", "Empty cache", "From the cache", "Running"]
    return table(heads, rows), sources(record)


@section
def examples(results):
    return jax_table(results["jax-examples"], "Example", 2), sources(results["jax-examples"])


@section
def solvers(results):
    records = results["jax-solvers"], results["jax-transport"]
    rows = {name: row for record in records for name, row in record["rows"].items()}
    mean = times(statistics.geometric_mean(row["speedup"] for row in rows.values()), 2)
    listed = jax_table({"rows": rows, "summary": {}}, "Program")
    return listed, f"The speed-up is {mean} in geometric mean.", sources(*records)


@section
def products(results):
    record, groups = results["products"], {}
    for name, row in record["rows"].items():
        label = name.partition(", ")[2] if "of_peak" in row else row["family"].capitalize()
        groups.setdefault(label, []).append(row)
    lines = []
    for label, rows in groups.items():
        ratios = [
            [x[p] / x["tensorweld_ms"] for x in rows if p in x] for p in ("xla_ms", "numpy_ms")
        ]
        peak = f"{rows[0]['of_peak']:.0%}" if "of_peak" in rows[0] else ""
        lines.append([label, *(span(each) if each else "" for each in ratios), peak])
    seeded = [x for x in record["rows"].values() if "of_peak" not in x]
    mean = statistics.geometric_mean(x["over_better"] for x in seeded)
    text = (
        f"Over the {len(seeded)} seeded shapes, the speed-up over the better peer is "
        f"{times(mean, 2)} in geometric mean, "
        f"and that over the worse is at least {times(min(x['over_worse'] for x in seeded), 2)}."
    )
    heads = ["Products", "Over XLA", "Over NumPy", "Of the peak"]
    return table(heads, lines), prose(text), sources(record)


@section
def sparse(results):
    rows = [
        [name, figure(row["scipy_ms"]), figure(row["ms"]), times(row["speedup"], 2)]
        for name, row in results["sparse"]["rows"].items()
    ]
    heads = ["Matrix", "SciPy, ms", "tensorweld, ms", "Speed-up"]
    return table(heads, rows), sources(results["sparse"])


@section
def decode(results):
    records, qualities, rows, starts = family(results, "decode"), family(results, "quality"), [], []
    lengths = list(next(iter(records.values()))["rows"])
    columns = [(length, key) for length in lengths for key in ("decode", "prefill")]
    for name, record in sorted(records.items(), key=lambda x: x[0].replace("int8", "")):
        (model, weights), cases = name.split("-"), record["rows"]
        quality = qualities[model]["rows"]
        if not rows or model not in (row[0] for row in rows):
            exact = f"{quality['original']['perplexity']:.2f}"
            rows.append([model, "original", "", exact, "0", *[""] * (len(columns) + 1)])
        for engine in "ONNX Runtime", "llama.cpp", "tensorweld":
            if engine in (peaks := cases[lengths[-1]]["peak_mib"]):
                recipe = {"int8": "Q8_0", "int4": "Q4_0"}[weights] if "llama" in engine else weights
                own = quality.get(recipe) if engine != "ONNX Runtime" else None
                scores = [f"{own['perplexity']:.2f}", f"{own['kl']:#.3g}"] if own else ["", ""]
                rates = (figure(cases[length][key][engine]) for length, key in columns)
                rows.append(["", recipe, engine, *scores, *rates, figure(peaks[engine])])
        ratios = (f"**{times(cases[length][key]['speedup'])}**" for length, key in columns)
        rows.append(["", "", "Speed-up", "", "", *ratios, ""])
        if seconds := record["summary"]:
            starts.append([model, weights, f"{seconds['cold']:.1f}", f"{seconds['cached']:.1f}"])
    heads = [f"{key.capitalize()}, {int(length):,}" for length, key in columns]
    return (
        table(["Model", "Weights", "Engine", "Perplexity", "KL", *heads, "Peak MiB"], rows, 3),
        "From the start of `tensorweld generate` to its first token:",
        table(["Model", "Weights", "Empty cache, s", "From the cache, s"], starts, 2),
        sources(*records.values(), *qualities.values()),
    )


@section
def serving(results):
    records = family(results, "serving")
    labels = {
        "edit": ("Speculation, editing the prompt", "speedup", times),
        "prose": ("Speculation, open prose", "speedup", times),
        "batch": ("Eight sequences, to one", "speedup", times),
        "chat": ("Time to the sixth turn's first token, to the first's", "ratio", times),
        "server": ("The server's memory after the last request, to the 20th", "ratio", times),
    }
    rows = [
        [
            label,
            *(show(x["rows"][case][key]) if case in x["rows"] else "" for x in records.values()),
        ]
        for case, (label, key, show) in labels.items()
    ]
    heads = ["", *(name.replace("-", ", ") for name in records)]
    return table(heads, rows), sources(*records.values())


@section
def accuracy(results):
    records = family(results, "accuracy").values()
    rows = [
        [f"`{name}`", f"{x['top_1']:.1%}", f"{x['mean_kl']:.2g}", f"{x['logit_error']:.2g}"]
        for record in records
        for name, x in record["rows"].items()
    ]
    heads = ["Export", "Same likeliest token", "Mean KL", "Largest logit error"]
    return table(heads, rows), sources(*records)


@section
def onnx(results):
    records = family(results, "onnx").values()
    rows = [
        [
            model,
            shape,
            f"{x['onnxruntime_ms']:.2f}",
            f"{x['tensorweld_ms']:.2f}",
            f"{x['speedup']:.2f}x",
        ]
        for model, shape, x, _ in onnx_rows(results)
    ]
    heads = ["Model", "Batch x tokens", "ONNX Runtime, ms", "tensorweld, ms", "Speed-up"]
    kinds = "float", "int8", "given_codes"
    floats, int8, given = (max(x["summary"].get(kind, 0) for x in records) for kind in kinds)
    text = (
        f"Float results agree to {floats:.0e} of the largest. In the int8 model one flipped "
        f"rounding changes all that follows, so its results differ by up to {int8:.0%}; given ONNX "
        f"Runtime's own 8-bit codes, they agree to {given:.0e}."
    )
    return table(heads, rows), prose(text), sources(*records)


@section
def pytorch(results):
    compiles, rows = results["compile-torch"], []
    for name, x in torch_rows(results).items():
        cold = compiles["rows"][name]
        took = (figure(x[f"{engine}_ms"]) for engine in ("eager", "inductor", "tensorweld"))
        seconds = (f"{cold[f'{engine}_s']:.1f}" for engine in ("inductor", "tensorweld"))
        rows.append([f"`{name}`", *took, f"{x['speedup']:.2f}x", *seconds])
    heads = ["Program", "Eager, ms", "Inductor, ms", "tensorweld, ms", "Speed-up"]
    heads += "Inductor's compile, s", "tensorweld's, s"
    quicker = [x["speedup"] for x in compiles["rows"].values()]
    error = max(x["error"] for x in torch_rows(results).values())
    text = (
        f"The speed-up is {torch_average(results)}. A first compile is {span(quicker)} as quick as "
        f"Inductor's. Results and gradients agree with eager mode to {error:.0e} of the largest."
    )
    return table(heads, rows), prose(text), sources(*family(results, "torch").values(), compiles)


@section
def losses(results):
    found = [
        (f"`{name}`" + f" ({x['name'].removeprefix('jax-')})" * (x["name"] != "jax"), "XLA", row)
        for x in (results["jax"], *family(results, "jax").values())
        for name, row in x["rows"].items()
    ]
    found += [
        (f"{model} at {shape}", "ONNX Runtime", x) for model, shape, x, _ in onnx_rows(results)
    ]
    found += [
        (f"{model} {key}, prompt of {length}", "The better peer", case[key])
        for model, record in family(results, "decode").items()
        for length, case in record["rows"].items()
        for key in ("decode", "prefill")
    ]
    found += [(f"CSR: {name}", "SciPy", x) for name, x in results["sparse"]["rows"].items()]
    found += [(f"`{name}`", "PyTorch", x) for name, x in torch_rows(results).items()]
    slower = [(name, peer, x["speedup"]) for name, peer, x in found if x.get("speedup", 1) < 0.995]
    rows = [
        [name, peer, f"{ratio:.2f}x"] for name, peer, ratio in sorted(slower, key=lambda x: x[2])
    ]
    return (table(["Case", "Peer", "Speed-up"], rows, 2) if rows else "None of the cases above.",)


@section
def compile_time(results):
    def row(record):
        slowest = max(record["rows"].values(), key=lambda x: x["xla"])
        seconds = f"{slowest['cold']:.1f} against {slowest['xla']:.1f}"
        ratios = (times(record["summary"][state], 2) for state in ("cold", "cached"))
        return [COMPILED[record["name"]].format(len(record["rows"])), *ratios, seconds]

    records = [results[name] for name in COMPILED]
    heads = ["Programs", "Empty cache", "From the cache", "XLA's slowest, s"]
    return table(heads, list(map(row, records))), sources(*records)


@section
def compile_scaling(results):
    rows = [
        [OPTIMIZED[name], f"{x['s']:.0f}", f"{x['mb']:.0f}"]
        + [f"{x[ratio]:.1f}" for ratio in ("time_ratio", "memory_ratio")]
        for name, x in results["scaling"]["rows"].items()
    ]
    heads = ["Program", "50,000 ops, s", "MB", "Ratio of times", "Of memory"]
    return table(heads, rows), sources(results["scaling"])


@section
def calls(results):
    def duration(us):
        return f"{us:.1f} µs" if us < 1000 else f"{figure(us / 1000, 2)} ms"

    record, summary = results["call-overhead"], results["call-overhead"]["summary"]
    rows = [[name, *map(duration, row.values())] for name, row in record["rows"].items()]
    return (
        table(["A call on", "`jax.jit`", '`backend="cpu"`', '`backend="xla"`'], rows),
        "An empty kernel on {threads} threads takes {empty_kernel_us:.2f} µs.".format(**summary),
        sources(record),
    )


@section
def dynamic_shapes(results):
    record = results["dynamic-shapes"]
    rows = [[n, figure(x["static_ms"]), f"{x['cost']:+.0%}"] for n, x in record["rows"].items()]
    count = record["summary"]["compiles"]
    compiles = f"Batches of 1 to 32 and lengths of 1 to 512 take {count} compiles in all."
    return table(["Batch x tokens", "Static, ms", "Dynamic"], rows), compiles, sources(record)


@section
def checks(results):
    record = results["checks"]
    rows = [[name, f"{x['cost']:+.1%}", str(x["kernels"])] for name, x in record["rows"].items()]
    return table(["Model", "Time", "More kernels"], rows), sources(record)


@section
def memory(results):
    record, summary = results["memory"], results["memory"]["summary"]
    rows = [
        [name, figure(row["xla_mb"], 2), figure(row["tensorweld_mb"], 2)]
        for name, row in record["rows"].items()
    ]
    few, many = summary["ns_a_trip"]
    text = (
        f"On the {summary['count']} workloads where XLA's temporaries pass 1 MiB, tensorweld's are "
        f"{summary['geomean']:.2f} of them in geometric mean, and {summary['worst']:.2f} at most. "
        f"On the others it needs up to {summary['most_of_the_rest_mb']:.1f} MB. A loop that "
        f"updates one row in place takes {few:.0f} ns a trip among 4,000 rows, and {many:.0f} ns "
        "among 40,000."
    )
    return (
        table(["Temporaries of", "XLA, MB", "tensorweld, MB"], rows),
        prose(text),
        sources(record),
    )


@section
def optimizer(results):
    rows = [
        [OPTIMIZED[name], f"{x['small_s']:.2f}", f"{x['large_s']:.2f}", f"{x['ratio']:.1f}"]
        for name, x in results["optimizer"]["rows"].items()
    ]
    heads = ["Program", "2,000 ops, s", "20,000 ops, s", "Ratio"]
    return table(heads, rows), sources(results["optimizer"])


def chart(record):
    rows = {name: row for name, row in by_speedup(record).items() if "speedup" in row}
    title = f"Speed-up over jax.jit {record['versions']['jax']}, on {machine(record)}"
    gains = [math.log10(row["speedup"]) for row in rows.values()]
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
    for number, (name, gain) in enumerate(zip(rows, gains)):
        y, end = TOP + ROW * number, one + DECADE * gain
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<path d="M{one:.0f} {y + 8}H{end:.0f}" stroke="#2b6cb0" stroke-width="16"/>',
            f'<text x="{max(end, one) + 6:.0f}" y="{y + 13}">{figure(10**gain)}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def render(results):
    """The text of each file that holds figures, by its path in the repository."""

    def filled(found):
        return found[1] + "\n\n".join(SECTIONS[found[2]](results)) + "\n" + found[3]

    pages = {page: GENERATED.sub(filled, (ROOT / page).read_text("utf-8")) for page in PAGES}
    return pages | {"docs/speed.svg": chart(results["jax"])}


if __name__ == "__main__":
    for path, text in render(load(ROOT / "benchmarks" / "results")).items():
        (ROOT / path).write_text(text, "utf-8")
