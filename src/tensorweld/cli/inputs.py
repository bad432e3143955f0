"""A program's arguments, from `--input` files or else at random."""

from __future__ import annotations

import io
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.diagnose.sample_inputs import sample_argument
from tensorweld.errors import ArgumentError
from tensorweld.files import note_input
from tensorweld.ir.types import Array, Shape, TensorType

if TYPE_CHECKING:
    from tensorweld.frontends.protocol import SourceProgram


_POSITION = re.compile(r"(?:arg|arr_)?([0-9]{1,9})")


def make_arguments(
    program: SourceProgram, inputs: Sequence[str], shapes: Sequence[str], seed: int | None
) -> tuple[list[Array], dict[int, str]]:
    """One array for each parameter, and by position the names of those that are made up."""
    from tensorweld.frontends.declared import describe, is_static  # --help needs no MLIR.

    names, types = program.param_names, program.param_types
    given: dict[int, Array] = {}
    for name, array in (pair for text in inputs for pair in read_input(text, names)):
        if (at := position_of(name, names)) in given:
            raise ArgumentError(f"--input gives the argument {names[at]} twice")
        is_text = getattr(array, "dtype", np.dtype(int)).kind in "SU" and _takes_text(program, at)
        given[at] = array if is_text else _as_declared(array, types[at], name)
    stated = read_shapes(shapes, names)
    fixed = {position_of(name, names): x for name, x in stated.items() if name in names}
    types = program.types_with({names[at]: array.shape for at, array in given.items()} | stated)
    arguments = []
    for at, (name, type_) in enumerate(zip(names, types)):
        if at in given and fixed.get(at, given[at].shape) != given[at].shape:
            raise ArgumentError(f"--shape gives {name} {fixed[at]}, but its file {given[at].shape}")
        if at not in given and _takes_text(program, at):
            raise ArgumentError(f"{name} holds strings: give its --input, as a .npy file")
        if at not in given and not is_static(type_):
            raise ArgumentError(f"{name} is {describe(type_)}: give its --input or its --shape")
        is_sparse = at in program.sparse_params
        arguments.append(
            given[at] if at in given else sample_argument(name, type_, seed, at, is_sparse)
        )
    return arguments, {at: name for at, name in enumerate(names) if at not in given}


def _takes_text(program: SourceProgram, at: int) -> bool:
    return program.special_kind(at) == "tensor(string)"


def announce_random(names: Mapping[int, str], seed: int) -> None:
    if names:
        listed = ", ".join(name if name.isprintable() else repr(name) for name in names.values())
        print(f"random values (seed {seed}) for {listed}", file=sys.stderr)


def position_of(name: str, names: Sequence[str]) -> int:
    name = name.strip().removeprefix("%")
    if name in names:
        return names.index(name)
    if (found := _POSITION.fullmatch(name)) and int(found[1]) < len(names):
        return int(found[1])
    raise ArgumentError(
        f"there is no argument {name!r}; the program has {', '.join(names) or 'none'}"
    )


def read_input(text: str, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Arrays from a file, or else a number or list that is written out."""
    name, _, path = text.partition("=") if "=" in text and not _is_file(text) else ("", "", text)
    literal = None if _is_file(path) else _literal(path)
    arrays = _read_arrays(path) if literal is None else {"": literal}
    if name and len(arrays) != 1 and name not in arrays:
        raise ArgumentError(f"{path} has no array {name!r}, only {', '.join(arrays)}")
    if name:
        yield name, arrays[name] if name in arrays else arrays.popitem()[1]
    elif "" in arrays and len(names) != 1:
        raise ArgumentError(f"say which argument {path} is, as in --input NAME={path}")
    else:
        yield from ((key or names[0], array) for key, array in arrays.items())


def _literal(text: str) -> Any:
    as_json = re.sub(r"inf(inity)?", "1e999", text.lower()).replace("nan", "NaN")
    try:
        value = json.loads(re.sub(r"(?<!\d)\.(?=\d)", "0.", re.sub(r"\.(?!\d)", ".0", as_json)))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, int | float | list) else None


def _read_arrays(path: str) -> dict[str, Any]:
    """A `.npy` file's array has no name."""
    note_input(os.path.expanduser(path))
    try:
        with open(os.path.expanduser(path), "rb") as file:
            stream = file if file.seekable() else io.BytesIO(file.read())
            loaded = np.load(stream, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            if {"format", "shape", "data"} <= arrays.keys() and arrays["format"].dtype.kind in "SU":
                import scipy.sparse  # --help needs no SciPy.

                stream.seek(0)
                arrays = {"": scipy.sparse.load_npz(stream)}
    except OSError as error:
        hint = "" if Path(path).suffix else ", and it is not a number, true, false or a list"
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}{hint}") from None
    except Exception as error:  # a damaged header or archive fails in a dozen ways
        if str(error).startswith("Object arrays"):
            raise ArgumentError(f"{path} holds pickled objects, which are never loaded") from None
        arrays = {"": None}
    if not all(hasattr(array, "dtype") for array in arrays.values()):
        raise ArgumentError(f"{path} is not a whole .npy or .npz file of numbers")
    return arrays


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except OSError:
        return False


def _as_declared(array: Any, declared: TensorType, name: str) -> Any:
    """Numbers have no type, and NumPy saves bf16, f8 and 4-bit elements as nameless bytes."""
    from tensorweld.frontends.arguments import as_array  # --help needs no MLIR.

    if not hasattr(array, "dtype"):
        return as_array(array, declared, name)
    wanted = declared.dtype.numpy
    nameless = array.dtype.kind == "V" and not array.dtype.names and wanted.isbuiltin != 1
    return array.view(wanted) if nameless and array.itemsize == wanted.itemsize else array


def read_shapes(texts: Sequence[str], names: Sequence[str]) -> dict[str, Shape]:
    """By the argument's name. Any other name may be that of a dimension in an ONNX model."""
    return {
        names[position_of(name, names)]
        if _POSITION.fullmatch(name)
        else name.strip().removeprefix("%"): shape
        for name, shape in map(_read_shape, texts)
    }


def _read_shape(text: str) -> tuple[str, Shape]:
    found = re.fullmatch(r"(.+)=\s*[(\[]?((?:\s*[0-9]{1,18}\s*(?:[x,]|(?![\d\s])))*)[)\]]?", text)
    if not found:
        raise ArgumentError(f"--shape takes NAME=2x3, not {text!r}")
    return found[1], tuple(map(int, re.findall(r"\d+", found[2])))
