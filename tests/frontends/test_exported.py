"""The files that `jax.export` saves."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw

X = np.float32([[4, 1, 0], [1, 5, 2], [0, 2, 6]])


def saved(function, *arguments, vjp_order=0, **options):
    return bytes(jax.export.export(jax.jit(function), **options)(*arguments).serialize(vjp_order))


def run(data, *arguments, target="reference"):
    return tw.compile(tw.parse(data), target)(*arguments)


def test_a_saved_file_is_loaded_with_its_dynamic_shapes(tmp_path):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    (tmp_path / "f.bin").write_bytes(saved(lambda x: jnp.tanh(x).sum(0), spec, vjp_order=1))
    (y,) = tw.compile(tw.load(tmp_path / "f.bin"), "reference")(X[:2])
    np.testing.assert_allclose(y, np.tanh(X[:2]).sum(0), rtol=1e-6)


def test_it_takes_the_arguments_that_nothing_reads_and_needs_no_registered_tree():
    pair = collections.namedtuple("Pair", "unread x")
    jax.export.register_namedtuple_serialization(pair, serialized_name="tests.Pair")
    key, flags = jax.random.key(0), np.zeros((2, 1), bool)
    data = saved(lambda p, key, y: (p.x - y, y), pair(flags, X), key, 2 * X)
    module = tw.parse(data.replace(b"tests.Pair", b"other.Pair"))
    assert module.program.param_names == ("arg0", "p.x", "arg2", "y")
    results = tw.compile(module, "reference")(flags, X, jax.random.key_data(key), 2 * X)
    np.testing.assert_array_equal(results, [-X, 2 * X])


@pytest.mark.parametrize("platforms", [("cpu", "cuda"), ("tpu", "cuda", "cpu")])
def test_of_several_platforms_the_cpu_is_taken(platforms):
    exported = jax.export.export(jax.jit(jnp.linalg.inv), platforms=platforms)(X)
    (y,) = run(bytes(exported.serialize()), X, target="cpu")
    np.testing.assert_allclose(y, np.linalg.inv(X), rtol=1e-5)
    assert "cusolver" not in str(tw.optimize(tw.parse(bytes(exported.serialize()))))
    bare = tw.compile(tw.parse(exported.mlir_module_serialized))
    np.testing.assert_array_equal(bare(np.int32(platforms.index("cpu")), X)[0], y)
    with pytest.raises(tw.UnsupportedError, match="cusolver"):
        bare(np.int32(platforms.index("cuda")), X)


def test_a_binary_file_is_never_called_text():
    whole = saved(jnp.sin, X)
    others = b"\x40\0\0\0\xff\xfe\xfd\xfc" * 9, b"\x50\0\x21\x9f\x7b\xd8" * 9, b"\0\x45\xab\xcd" * 9
    for data in *(whole[: len(whole) * n // 8] for n in range(1, 6)), *others:
        with pytest.raises(tw.ParseError, match=r"not a program|not a whole file of jax"):
            tw.parse(data)
