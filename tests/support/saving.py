"""Saved executables, and processes that have nothing but NumPy or nothing but C."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import tensorweld as tw
from support.toolchains import need_program

_FROM_FILES = r"""
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

// Each input is a file with its rank, its shape and its elements, and so is the first output.
int main(int count, char **arguments) {
  tw_tensor inputs[TW_INPUT_COUNT] = {{0}}, outputs[TW_OUTPUT_COUNT] = {{0}};
  tw_status status = {0};
  tw_model *model;
  for (int at = 0; at + 2 < count; at++) {
    FILE *file = fopen(arguments[at + 2], "rb");
    inputs[at].data = malloc(1 << 20);
    if (!fread(&inputs[at].rank, 8, 1, file)) return 9;
    if (!fread(inputs[at].shape, 8, inputs[at].rank, file)) return 9;
    if (!fread(inputs[at].data, 1, 1 << 20, file)) return 9;
  }
  int64_t code = tw_open(arguments[1], 0, &model, &status);
  if (!code) code = tw_run(model, inputs, outputs, &status);
  if (code) fputs(status.message, stderr);
  else fwrite(outputs[0].data, 1, outputs[0].capacity, stdout);
  for (int at = 0; at < TW_OUTPUT_COUNT; at++) tw_free(outputs[at].data);
  tw_close(model);
  return (int)code;
}
"""


def saved(source, folder, **options):
    """A module or an executable, saved and loaded again."""
    need_program("ld", "binutils")
    (tw.compile(source) if isinstance(source, tw.Module) else source).save(folder, **options)
    return tw.load_executable(folder)


def c_caller(folder, scratch):
    """A function that runs a C program on arrays. Its output is the first result's bytes."""
    (scratch / "main.c").write_text(_FROM_FILES)
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{folder}", f"-L{folder}"
    libraries = "-lmodel", "-lm", "-pthread", f"-Wl,-rpath,{folder}"
    compiler = need_program("cc", "gcc")
    subprocess.run([compiler, *flags, "main.c", *libraries, "-o", "main"], cwd=scratch, check=True)

    def call(*arrays):
        for at, x in enumerate(arrays):
            head = np.array([x.ndim, *x.shape], np.int64)
            (scratch / f"{at}.in").write_bytes(head.tobytes() + x.tobytes())
        command = ["./main", folder, *(f"{at}.in" for at in range(len(arrays)))]
        return subprocess.run(command, cwd=scratch, env={}, capture_output=True, timeout=60)

    return call


def with_only_numpy(script, scratch):
    """Its output, from an interpreter that can import no other package."""
    (packages := scratch / "packages").mkdir()
    numpy = Path(np.__file__).parent
    for package in numpy, numpy.with_name("numpy.libs"), Path(tw.__file__).parent:
        (packages / package.name).symlink_to(package)
    command = [
        sys.executable,
        "-S",
        "-I",
        "-B",
        "-c",
        f"import sys; sys.path.append('packages')\n{script}",
    ]
    done = subprocess.run(command, cwd=scratch, env={}, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout
