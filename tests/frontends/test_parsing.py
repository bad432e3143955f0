"""Formats, files, locations and refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib.mlir.dialects import stablehlo

import tensorweld as tw
from support.stablehlo_text import main, numbers, one_op, run
from tensorweld.frontends import limits
from tensorweld.ir import ops

NEGATE = one_op("negate", "f32[2]", "f32[2]")


def negates(module):
    return tw.compile(module, "reference")([1, 2])[0].tolist() == [-1, -2]


def test_every_format_is_told_by_its_content(tmp_path):
    module = tw.parse(NEGATE)
    bytecode = module.program.module.bytecode()
    artifact = stablehlo.serialize_portable_artifact_str(NEGATE, stablehlo.get_minimum_version())
    for data in (NEGATE.encode(), str(module).encode(), bytecode, artifact):
        (tmp_path / "program").write_bytes(data)
        assert negates(tw.parse(data))
        assert negates(tw.load(tmp_path / "program"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_text_as_windows_saves_it(encoding):
    text = f"// café\n{NEGATE}\n// -----\n// nothing more\n".replace("\n", "\r\n")
    assert negates(tw.parse(text.encode(encoding)))


def test_a_carriage_return_alone_ends_a_comment():
    assert negates(tw.parse(f"// a comment\n{NEGATE}".replace("\n", "\r")))


def test_a_module_from_jax_is_read_in_place_and_keeps_its_locations():
    def function(x):
        return jnp.arctan(jnp.tanh(x))

    raw = jax.jit(function).lower(numbers(3)).compiler_ir()
    before = str(raw)
    region = tw.parse(raw).graph().main
    (tanh,) = (node for node in region.nodes if isinstance(node, ops.Tanh))
    assert tanh.location.file.endswith("test_parsing.py")
    assert tanh.location.line == function.__code__.co_firstlineno + 1
    assert tanh.location.name == "jit(function)/tanh"
    assert str(raw) == before


def test_the_entry_need_not_be_called_main():
    assert negates(tw.parse(NEGATE.replace("@main", "@flip")))
    assert negates(tw.parse(f"module @outer {{ module {{ {NEGATE} }} }}"))
    two = NEGATE.replace("@main", "@a") + one_op("abs", "f32[2]", "f32[2]").replace("@main", "@b")
    assert negates(tw.parse(two, function="a"))
    with pytest.raises(tw.ParseError, match="no @main, so choose a function among @a, @b"):
        tw.parse(two).graph()
    with pytest.raises(tw.ArgumentError, match="no function @c, only @a, @b"):
        tw.parse(two, function="c")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "the program is empty"),
        ("// only a comment", "the program is empty"),
        ("module {}", "no function"),
        ("hello", "<input>:1:1: custom op 'hello' is unknown"),
        (NEGATE[:-8], "<input>:3:"),
        (NEGATE.replace("negate", "negated"), "<input>:2:.*stablehlo.negated"),
        (one_op("add", "f32[2] f32[3]", "f32[2]"), "<input>:2:7: .*same shape"),
        (f"{NEGATE}\n// -----\n{NEGATE}", "holds 2 programs"),
        (f"\n// -----\n{NEGATE}oops", "<input>:7:1"),
        (b"ML\xefR\x0b", "<input>"),
        (b"ML\xefR\x0dStableHLO_v99.0.0\x00", "portable artifact cannot be read"),
        (b"\x89PNG\r\n\x1a\n\xff\xfe", "not a program"),
        (b"\xff\xfe\x00", "cut off"),
        (NEGATE.replace("negate", r"\FF"), "<input>:2:7: the data is damaged"),
    ],
)
def test_text_that_is_not_a_program(source, message):
    with pytest.raises(tw.ParseError, match=message):
        tw.parse(source)


def test_load_and_parse_are_not_confused(tmp_path):
    with pytest.raises(tw.ArgumentError, match=r"cannot read .*gone\.mlir: No such file"):
        tw.load(tmp_path / "gone.mlir")
    with pytest.raises(tw.ArgumentError, match="Is a directory"):
        tw.load(tmp_path)
    with pytest.raises(tw.ArgumentError, match="use load"):
        tw.parse(tmp_path)
    with pytest.raises(tw.ArgumentError, match="use parse"):
        tw.load(NEGATE.encode())
    with pytest.raises(tw.ArgumentError, match="text, bytes or an MLIR module"):
        tw.parse(None)


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("stablehlo.collective_permute", "source_target_pairs = dense<[[0, 1]]> : i64[1,2]"),
        ("acme.frobnicate", ""),
    ],
)
def test_an_op_that_cannot_be_compiled_is_refused_by_name_and_place(name, attributes, target):
    module = tw.parse(one_op(name, "f32[2]", "f32[2]", attributes))
    with pytest.raises(tw.UnsupportedError, match=rf"<input>:2:7: .*{name}"):
        tw.compile(module, target)


@pytest.mark.parametrize("type_", ["tensor<2xf80>", "tensor<*xf32>", "f32", "memref<2xf32>"])
def test_a_foreign_type_is_refused(type_):
    with pytest.raises(tw.UnsupportedError, match=r"<input>:1:1: the type .* is not supported"):
        run(main(f"%x: {type_}", type_, f"return %x : {type_}"), 0)


def test_the_limit_on_rank():
    def text(rank):
        return one_op("negate", *[f"f32[{','.join('1' * rank)}]"] * 2)

    assert run(text(32), np.ones([1] * 32, np.float32))[0].item() == -1
    with pytest.raises(tw.LimitError, match="rank 33 is past the limit of rank 32"):
        tw.parse(text(33))


def test_the_limit_on_text_is_checked_before_the_file_is_read(tmp_path):
    with open(tmp_path / "huge.mlir", "wb") as sparse:
        sparse.truncate(limits.TEXT_BYTES + 1)
    with pytest.raises(tw.LimitError, match=r"huge\.mlir: .* limit of 1 GiB"):
        tw.load(tmp_path / "huge.mlir")


def test_the_limit_on_ops(monkeypatch):
    monkeypatch.setattr(limits, "OPS", 2)
    ops_of = [f"%y{at} = stablehlo.negate %x : f32[2]\n" for at in range(3)]
    texts = (
        main("%x: f32[2]", "f32[2]", "".join(ops_of[:n]) + "return %y0 : f32[2]") for n in (2, 3)
    )
    assert negates(tw.parse(next(texts)))
    with pytest.raises(tw.LimitError, match=r"<input>: .* limit of 2 ops"):
        tw.parse(next(texts))


def test_brackets_in_strings_and_comments_are_not_nesting():
    text = one_op("negate", "f32[2]", "f32[2]", f'note.text = "{"(" * 5000}"') + "// " + "{" * 5000
    assert negates(tw.parse(text))
