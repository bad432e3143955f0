"""The `--json` output of every benchmark: its figures, and where and how they were measured."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shlex
import sys
from pathlib import Path

GPU_PACKAGES = "jax", "nvidia-cuda-nvrtc", "nvidia-cublas", "nvidia-cusolver"


def _writable(text):
    """Refused at once, and not after minutes of measuring."""
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"no such directory: {Path(text).parent}")
    return Path(text)


def add_option(parser):
    help_ = "also write the figures here; report.py renders those in benchmarks/results/"
    parser.add_argument("--json", type=_writable, metavar="OUT", help=help_)


def _machine():
    from llvmlite.binding import get_host_cpu_name  # not while compile_time.py is timing imports

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = re.sub(r"\((R|TM)\)| CPU| Processor| @.*", "", model[1] if model else platform.machine())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"processor": f"{name} ({get_host_cpu_name()})", "cores": cores}


def _command():
    """Without `--json`, and without the folders of absolute paths, which are this machine's."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--json")
    words = (Path(x).name if os.path.isabs(x) else x for x in parser.parse_known_args()[1])
    return shlex.join(["python", f"benchmarks/{Path(sys.argv[0]).name}", *words])


def installed(*packages):
    found = {x.name.lower(): x.version for x in importlib.metadata.distributions() if x.name}
    return {name: found[name] for name in packages if name in found}


def save(path, versions, rows, **summary):
    """`rows` has a dict of figures for each case. Nothing is written if `path` is None."""
    if path:
        versions = {"Python": platform.python_version(), **versions}
        header = {"command": _command(), "machine": _machine(), "versions": versions}
        write(path, header | {"summary": summary}, rows)


def write(path, header, rows):
    """One line for each case, to five digits, so that a new run reads well as a diff."""

    def entries(values, indent):
        short = json.loads(json.dumps(values), parse_float=lambda x: float(f"{float(x):.5g}"))
        return ",\n".join(f"{indent}{json.dumps(k)}: {json.dumps(v)}" for k, v in short.items())

    path.write_text(f'{{\n{entries(header, " ")},\n "rows": {{\n{entries(rows, "  ")}\n }}\n}}\n')
