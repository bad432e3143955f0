"""`compile` and calls of what it returns."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from support.stablehlo_text import main, numbers, on_both_targets, one_op, run
from tensorweld.compiler import targets

SUBTRACT = one_op("subtract", "f32[2,3] f32[2,3]", "f32[2,3]")
X, Y = numbers(2, 3), numbers(2, 3, seed=1)


def test_importing_the_package_loads_no_large_library():
    loaded = "{'jax', 'jaxlib', 'llvmlite', 'scipy', 'numpy'} & set(sys.modules)"
    command = [sys.executable, "-c", f"import sys, tensorweld; print({loaded})"]
    output = subprocess.check_output(command, cwd=Path(tw.__file__).parents[1], text=True)
    assert output == "set()\n"


def test_every_public_name_exists():
    assert all(getattr(tw, name) for name in tw.__all__)
    assert not hasattr(tw, "no_such_name")


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@on_both_targets
def test_arguments_in_any_layout(target):
    executable = tw.compile(tw.parse(SUBTRACT), target)
    misaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3)
    forms = [
        np.asfortranarray(X),
        X[::-1, ::-1].copy()[::-1, ::-1],
        X.astype(">f4"),
        misaligned,
        jnp.asarray(X),
        OnlyDlpack(np.asfortranarray(X)),
        X.tolist(),
    ]
    for form in forms:
        (result,) = executable(form, np.broadcast_to(np.float32(1), (2, 3)))
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, X - 1, strict=True)


def test_bfloat16_through_dlpack():
    x = jnp.asarray([1.5, -2], jnp.bfloat16)
    for form in (x, OnlyDlpack(x)):
        (result,) = run(one_op("negate", "bf16[2]", "bf16[2]"), form)
        assert (result.dtype, result.tolist()) == (ml_dtypes.bfloat16, [-1.5, 2])


@on_both_targets
def test_results_are_new_arrays(target):
    body = (
        "%c = stablehlo.constant dense<[1, 2]> : i32[2]\nreturn %x, %x, %c : c64[], c64[], i32[2]"
    )
    executable = tw.compile(tw.parse(main("%x: c64[]", "c64[], c64[], i32[2]", body)), target)
    x = np.array(1 + 2j, np.complex64)
    first, second, constant = executable(x)
    first[...], constant[...] = 0, 0
    assert (x, second, second.dtype) == (1 + 2j, 1 + 2j, np.complex64)
    assert executable(x)[2].tolist() == [1, 2]


def test_only_a_donated_argument_is_overwritten():
    text = one_op("dynamic_update_slice", "f32[9] f32[2] i32[]", "f32[9]")
    x, update = np.zeros(9, np.float32), np.ones(2, np.float32)
    (kept,) = run(text, x, update, 3, target="cpu")
    assert not x.any()
    (reused,) = run(text, x, update, 3, target="cpu", donate=0)
    assert np.shares_memory(reused, x)
    assert reused.tolist() == kept.tolist() == [0, 0, 0, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X,), "@main takes 2 arguments, not 1"),
        ((X, Y.T), r"argument 1 \(x1\) of @main must be f32\[2,3\], not f32\[3,2\]"),
        ((X.astype(float), Y), r"argument 0 .* not f64\[2,3\]"),
        ((X.astype(str), Y), r"argument 0 .* not <U\d+\[2,3\]"),
        ((X, 1.0), r"not f32\[\]"),
        ((X, None), "it is None"),
        ((X, "text"), "it is a str"),
        ((X, [[1, 2, 3], [4, 5]]), "holds the list"),
        ((X, [[1j] * 3] * 2), "holds the complex"),
        ((X, np.ma.masked_less(Y, 2)), "mask would be lost"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(tw.ArgumentError, match=message):
        run(SUBTRACT, *arguments)


def test_python_numbers_take_the_declared_type_if_it_holds_them():
    text = one_op("not", "ui8[]", "ui8[]")
    assert run(text, 255) == (0,)
    for value, message in [(256, "out of that type's range"), (-1, "range"), (1.0, "the float")]:
        with pytest.raises(tw.ArgumentError, match=message):
            run(text, value)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "tpu"}, tw.ArgumentError, "one of .*cpu.*reference.* not 'tpu'"),
        ({"tune": "yes"}, tw.ArgumentError, "tune must be"),
        ({"threads": 0}, tw.ArgumentError, "threads must be a whole number"),
        ({"donate": (2,)}, tw.ArgumentError, "donate: 2 is not the position of one of 2"),
        ({"specialize_argnums": "x"}, tw.ArgumentError, "specialize_argnums: 'x'"),
        ({"numerics": "loose"}, tw.ArgumentError, "'strict', 'default', 'fast', not 'loose'"),
        ({"patterns": "slice_slyce"}, tw.ArgumentError, "no rule named 'slice_slyce'"),
        ({"exclude": ["slice_slyce"]}, tw.ArgumentError, "no rule named 'slice_slyce'"),
        ({"patterns": 3}, tw.ArgumentError, "a string or a list"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=message):
        tw.compile(tw.parse(SUBTRACT), **options)


def test_compile_takes_a_module():
    with pytest.raises(tw.ArgumentError, match="Module from parse or load, not str"):
        tw.compile(SUBTRACT)


@pytest.fixture
def compiled_graphs(monkeypatch):
    graphs, reference = [], targets.TARGETS["reference"]

    def recording(graph, *rest):
        graphs.append(graph.main)
        return reference(graph, *rest)

    monkeypatch.setitem(targets.TARGETS, "reference", recording)
    return graphs


def test_past_eight_values_general_code_runs(compiled_graphs):
    module = tw.parse(one_op("subtract", "i32[] i32[]", "i32[]"))
    executable = tw.compile(module, "reference", specialize_argnums=(-1,))
    for n in [*range(20), *range(20)]:
        assert executable(100, n) == (100 - n,)
    assert [region.params[1] in region.nodes for region in compiled_graphs] == [False] * 8 + [True]


def test_each_shape_is_compiled_once(compiled_graphs):
    executable = tw.compile(tw.parse(one_op("negate", "f32[?]", "f32[?]")), "reference")
    for size in (2, 3, 2, 3):
        executable(numbers(size))
    assert [region.params[0].shape for region in compiled_graphs] == [(2,), (3,)]


def test_stats_count_what_the_code_does():
    stats = tw.compile(tw.parse(SUBTRACT)).stats
    assert (stats.kernels, stats.copies, stats.temp_bytes, stats.host_calls) == (1, 0, 0, 0)


def test_calls_from_many_threads():
    executable = tw.compile(tw.parse(one_op("negate", "f32[?]", "f32[?]")))
    inputs = [numbers(100 + at % 2, seed=at) for at in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, (result,) in zip(inputs, pool.map(executable, inputs)):
            np.testing.assert_array_equal(result, -x)


@on_both_targets
def test_a_program_too_large_for_memory_names_its_largest_tensor(target):
    text = one_op("iota", "", "f32[1000000000,1000000]", "iota_dimension = 1")
    with pytest.raises(tw.LimitError, match=r"f32\[1000000000, ?1000000\].*<input>:2:7"):
        run(text, target=target)
