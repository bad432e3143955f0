"""Valid inputs for each of our readers, and random ways to damage them."""

import contextlib
import functools
import importlib
import io
import json
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import scipy.sparse

import tensorweld as tw
from support import decoders, programs, programs_linalg, programs_onnx
from tensorweld.cli.inputs import make_arguments
from tensorweld.compiler.module import read_all
from tensorweld.frontends.declared import is_static
from tensorweld.ir.types import TensorType
from tensorweld.llm.checkpoint import Checkpoint
from tensorweld.llm.text import Text
from tensorweld.printing import print_module
from tensorweld.rewrites.selection import select_rules

CASES = Path(__file__).parents[1] / "cases"
READERS = {}

_TOKEN = re.compile(r"[%#@!^]?[A-Za-z_][\w.]*|%\d+|\d+|\s+|.", re.DOTALL)
_NUMBERS = [0, 0, 1, 1, 2, 3, -1, -1, -2, 7, 33, 255, 2**31, 2**63 - 1, -(2**63)]
_ODD_TOKENS = [
    *map(str, _NUMBERS), "9" * 30, "1.5", "1e999", "?", "*", "", '"', "\0", "é", "٣", "\ufeff",
    "i1", "index", "f16", "bf16", "i0", "i7", "ui8", "complex<f32>", "[]", "()", "\n// -----\n",
]  # fmt: skip
_ODD_VALUES = [*_NUMBERS, None, True, 1.5, 1e300, float("nan"), "", "x", [], [0], {}, {"type": 1}]
_SCRIPTS = [
    "slice_slice<16>;iota_simplify(1024);cse_add",
    "enzyme-hlo-generate-td{patterns=slice_slice<2>;compare_self},transform-interpreter",
    """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op) {
    transform.apply_patterns to %root {  // comment
      transform.apply_patterns.enzyme_hlo.slice_slice {benefit = 16 : i64}
      transform.apply_patterns.enzyme_hlo.iota_simplify {parameter = 1024 : i64}
    } : !transform.any_op
    transform.yield
  }
}""",
]
_OPEN_PROGRAM = """
#csr = #sparse_tensor.encoding<{map = (i, j) -> (i : dense, j : compressed)}>
func.func @main(%a: tensor<?x3xf32, #csr>, %x: tensor<3xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %r = linalg.matvec ins(%a, %x : tensor<?x3xf32, #csr>, tensor<3xf32>) outs(%y : tensor<?xf32>)
    -> tensor<?xf32>
  return %r : tensor<?xf32>
}"""


def reader(weight):
    return lambda function: READERS.setdefault(function.__name__, (function, weight))[0]


def reader_for(seed):
    weights = [weight for _, weight in READERS.values()]
    return random.Random(f"reader {seed}").choices(list(READERS), weights)[0]


def attempt(name, seed, folder, show=lambda text: None):
    """The refusal, or None if the input is accepted. Any other exception passes through."""
    try:
        READERS[name][0](random.Random(seed), folder, show)
    except tw.Error as error:
        return str(error)
    return None


def warm_up():
    importlib.import_module("tensorweld.frontends.onnx.program")
    _open_program(), _checkpoint(), select_rules(), tw.parse(programs_linalg.generate(0)[0])


def _times(rng):
    return range(rng.choice([1, 1, 1, 2, 3]))


def _kind(token):
    return "0" if token.isdigit() else token[0] if token[0] in "%#@!^" else token[0].isalpha()


def damaged_text(rng, text):
    """Mostly one token for another of its kind, which gets past the syntax to the meaning."""
    for _ in _times(rng):
        tokens, lines = _TOKEN.findall(text), text.splitlines(keepends=True)
        if not (places := [at for at, token in enumerate(tokens) if not token.isspace()]):
            break
        words = [at for at in places if tokens[at][-1].isalnum()] or places
        at, word, line = rng.choice(places), rng.choice(words), rng.randrange(len(lines))
        match rng.randrange(12):
            case 0:
                del tokens[at : at + rng.randint(1, 4)]
            case 1:
                tokens[at:at] = tokens[at : at + rng.randint(1, 6)] * rng.choice([1, 1, 400])
            case 2:
                tokens = tokens[:at] if rng.random() < 0.5 else lines[:line] + lines[line + 1 :]
            case 3:
                tokens = [*lines[:line], rng.choice(lines), *lines[line:]]
            case 4 | 5:
                tokens[word] = rng.choice(_ODD_TOKENS)
            case 6 | 7:
                spans = [found.span() for found in re.finditer(r"\d+", text)] or [(0, 0)]
                start, end = rng.choice(spans)
                tokens = [text[:start], str(rng.choice(_NUMBERS)), text[end:]]
            case 8:  # Every use changes too, so the types still agree.
                others = re.findall(r"tensor<[^<>]*>", text) or [tokens[word]]
                old = rng.choice(others)
                tokens = [
                    text.replace(
                        old, damaged_text(rng, old) if rng.random() < 0.5 else rng.choice(others)
                    )
                ]
            case _:
                tokens[word] = rng.choice([x for x in tokens if _kind(x) == _kind(tokens[word])])
        text = "".join(tokens)
    return text


def damaged_bytes(rng, data, within=None):
    data = bytearray(data)
    for _ in _times(rng):
        at = rng.randrange(max(min(len(data), within or len(data)), 1))
        match rng.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randint(1, 8)]
            case 2:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
            case _:
                data[at : at + 1] = [rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])]
    return bytes(data)


def damaged_json(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        value, key = (
            value.copy(),
            rng.choice(list(value if isinstance(value, dict) else range(len(value)))),
        )
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = damaged_json(rng, value[key])
        return value
    return rng.choice(_ODD_VALUES)


def _import(data):
    """Dynamic dimensions are given an extent. Nothing is run."""
    for program in read_all(data, "<input>", None):
        types = [
            t if is_static(t) else TensorType(tuple(n if n >= 0 else 3 for n in t.shape), t.dtype)
            for t in program.param_types
        ]
        if not program.sparse_params:
            program.graph(types)


@reader(7)
def linalg(rng, folder, show):
    text = rng.choice(sorted(CASES.glob("linalg/*.mlir"))).read_text()
    text = programs_linalg.generate(rng.getrandbits(32))[0] if rng.random() < 0.5 else text
    show(text := damaged_text(rng, re.sub(r"//.*", "", text)))
    _import(text.encode())


@reader(3)
def sections(rng, folder, show):
    def part():
        if rng.random() < 0.5:
            return print_module(programs.generate(rng.getrandbits(32), 3).graph)
        return rng.choice(sorted(CASES.glob("*/*.mlir"))).read_text()

    text = damaged_text(rng, "\n// -----\n".join(part() for _ in _times(rng)))
    show(text := text.replace("\n", rng.choice(["\n", "\n", "\r\n", "\r"])))
    data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
    _import(damaged_bytes(rng, data) if rng.random() < 0.2 else data)


@reader(1)
def scripts(rng, folder, show):
    show(text := damaged_text(rng, rng.choice(_SCRIPTS)))
    select_rules(*([text] if rng.random() < 0.7 else [None, [text]]))


@functools.cache
def _open_program():
    return tw.parse(_OPEN_PROGRAM)


@reader(2)
def inputs(rng, folder, show):
    x, files = np.ones(3, np.float32), {name: io.BytesIO() for name in ("a.npz", "x.npy", "y.npz")}
    scipy.sparse.save_npz(files["a.npz"], scipy.sparse.eye_array(3, dtype=x.dtype).tocsr(), False)
    np.save(files["x.npy"], x)
    rng.choice([np.savez, np.savez_compressed])(files["y.npz"], y=x)
    words = ["a=a.npz", "x=x.npy", "y.npz", "a=3x3", "%y=(3,)"]
    broken = rng.choice([*files, *files, *range(len(words))])
    for name, stream in files.items():
        data = stream.getvalue()
        if name == broken == "x.npy" and rng.random() < 0.7:
            header = damaged_text(rng, data[10:128].decode()).encode()
            data = data[:8] + len(header).to_bytes(2, "little") + header + data[128:]
        elif name == broken:
            data = damaged_bytes(rng, data)
        (folder / name).write_bytes(data)
    show(
        words := [
            damaged_text(rng, word) if at == broken else word for at, word in enumerate(words)
        ]
    )
    with contextlib.chdir(folder):
        arguments, _ = make_arguments(_open_program().program, words[:3], words[3:], 0)
    tw.compile(_open_program(), "reference")(*arguments)


def _damage_message(rng, message):
    """One field, somewhere in it."""
    field = rng.choice(
        [*(field for field, _ in message.ListFields())] * 6 + [*message.DESCRIPTOR.fields]
    )
    held, is_list = getattr(message, field.name), field.is_repeated
    if rng.random() < 0.08:
        message.ClearField(field.name)
    elif is_list and held and rng.random() < 0.2:
        held.append(rng.choice(held)) if rng.random() < 0.5 else held.pop(rng.randrange(len(held)))
    elif field.message_type:
        _damage_message(rng, held if not is_list else rng.choice(held) if held else held.add())
    else:
        old = held if not is_list else held.pop() if held else None
        new = rng.choice([*_NUMBERS, rng.randrange(28)])
        if field.type == field.TYPE_BYTES:
            new = damaged_bytes(rng, old or b"")
        elif field.type == field.TYPE_STRING:
            new = rng.choice(["", "x0", "w0", "y0_0", "y1_0", "com.microsoft", "../x"])
        with contextlib.suppress(ValueError, TypeError):  # It does not fit the field.
            held.append(new) if is_list else setattr(message, field.name, new)


@reader(7)
def models(rng, folder, show):
    model, _ = programs_onnx.generate(rng.getrandbits(32))
    graph, schemas = model.graph, onnx.defs.get_all_schemas()
    for _ in _times(rng):
        node = rng.choice(graph.node or [onnx.NodeProto()])
        match rng.randrange(8):
            case 0 | 1:  # Another op, with values for its own attributes.
                schema = rng.choice(sorted(schemas, key=lambda schema: schema.name))
                node.op_type = schema.name
                del node.attribute[:]
                for name, declared in sorted(schema.attributes.items()):
                    numbers = rng.choices(_NUMBERS[:10], k=rng.choice([1, 2, 4]))
                    value = {"INT": numbers[0], "INTS": numbers, "FLOAT": float(numbers[0])}
                    if declared.type.name in value and (declared.required or rng.random() < 0.3):
                        node.attribute.append(
                            onnx.helper.make_attribute(name, value[declared.type.name])
                        )
            case 2 if graph.initializer:
                tensor = rng.choice(graph.initializer)
                with contextlib.suppress(ValueError, TypeError, KeyError):  # It is damaged already.
                    shape = onnx.numpy_helper.to_array(tensor).shape
                    array = np.reshape(rng.choices(_NUMBERS, k=int(np.prod(shape))), shape)
                    tensor.CopyFrom(
                        onnx.numpy_helper.from_array(array.astype(np.int64), tensor.name)
                    )
            case 3:
                _damage_message(rng, rng.choice([model, graph]))
            case 4:
                _damage_message(rng, rng.choice([*graph.input, *graph.initializer, graph]))
            case _:
                _damage_message(rng, node)
    show(model)
    data = model.SerializeToString()
    _import(damaged_bytes(rng, data) if rng.random() < 0.1 else data)


@functools.cache
def _checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        files = decoders.write_checkpoint(Path(folder), shards=2, num_hidden_layers=1).iterdir()
        return {file.name: file.read_bytes() for file in sorted(files)}


@reader(1)
def checkpoints(rng, folder, show):
    files = dict(_checkpoint())
    name = rng.choice([*files, "config.json", "config.json"])
    data = files[name]
    if rng.random() < 0.2:
        files[name] = damaged_bytes(rng, data, within=600)
    elif name.endswith(".json"):
        value = json.loads(data)
        if name == "config.json" and rng.random() < 0.4:
            scaling = {"rope_type": rng.choice(["llama3", "linear", "yarn"]), "factor": 2.0}
            value |= {"rope_scaling": scaling, "rope_theta": 1e4, "sliding_window": 8}
            value |= {key: damaged_json(rng, value[key]) for key in [rng.choice([*value][-3:])]}
        else:
            value = damaged_json(rng, value)
        files[name] = json.dumps(value).encode()
    else:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(damaged_json(rng, json.loads(data[8:end]))).encode()
        files[name] = len(header).to_bytes(8, "little") + header + data[end:]
    show((name, files[name][:1000]))
    for name, data in files.items():
        (folder / name).write_bytes(data)
    Checkpoint(folder, "int8", lambda *_: None).architecture.rope.at(np.arange(2.0), [1, 2])
    Text(folder).end_ids()
