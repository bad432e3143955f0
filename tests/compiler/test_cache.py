import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw
from support.faults import forgetting_rules
from support.jitting import assert_same
from support.native_programs import run_script
from tensorweld.compiler import pipeline
from tensorweld.ir import ops
from tensorweld.ir.machine import Machine
from tensorweld.runtime import cache_keys

X = np.linspace(1, 2, 40, dtype=np.float32)


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The graphs that are compiled, starting from an empty cache."""
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    graphs, lower = [], pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda g, *rest: graphs.append(g) or lower(g, *rest))
    return graphs


def by_jit(function, *arguments, **options):
    return tw.jit(lambda *xs: function(*xs), **options)(*arguments)


def by_compile(function, *arguments, **options):
    module = tw.parse(jax.export.export(jax.jit(function))(*arguments).mlir_module())
    return jnp.asarray(tw.compile(module, **options)(*arguments)[0])


both_ways = pytest.mark.parametrize("run", [by_jit, by_compile])


@both_ways
def test_a_hit_finds_its_constants_and_lapack_again(run, compiles):
    matrix = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32) + 20 * np.eye(40)

    def solve(x):
        return jnp.linalg.solve(matrix.astype(np.float32) + jnp.diag(x), x)

    assert_same(run(solve, X), jax.jit(solve)(X))
    assert_same(run(solve, X + 1), jax.jit(solve)(X + 1))
    assert len(compiles) == 1


@both_ways
def test_programs_that_differ_in_one_detail_have_their_own_entries(run, compiles):
    table = np.arange(400, dtype=np.float32).reshape(10, 40)
    other = np.where(table == 200, 0, table)
    functions = [
        lambda x: (table * x).sum(0),
        lambda x: (other * x).sum(0),
        lambda x: (table * x).max(0),
        lambda x: 1 / (x * 0.0),
        lambda x: 1 / (x * -0.0),
        lambda x: jax.lax.fori_loop(0, 9, lambda _, y: y - x, x * x),
        lambda x: jax.lax.fori_loop(0, 9, lambda _, y: x - y, x * x),
    ]
    for function in functions * 2:
        assert_same(run(function, X), jax.jit(function)(X))
    assert len(compiles) == len(functions)


@both_ways
def test_options_and_guards_are_in_the_key(run, compiles):
    def prefix_sum(x, count):
        return jnp.where(jnp.arange(x.size) < count, x, 0).sum()

    choices = [{"numerics": "strict"}, {"patterns": ()}, {}]
    for options, count in [(choice, count) for choice in choices for count in (3, 4)] * 2:
        total = run(prefix_sum, X, np.int32(count), specialize_argnums=1, **options)
        assert total == pytest.approx(X[:count].sum())
    assert len(compiles) == 6


def test_a_hit_calls_its_own_callback(compiles):
    def through(callback):
        return by_jit(lambda x: jax.pure_callback(callback, x, x) + 1, X)

    assert_same(through(np.negative), 1 - jnp.asarray(X))
    assert_same(through(np.square), 1 + jnp.square(X))
    with pytest.raises(tw.HostCallError, match=r"test_cache.py.*ZeroDivisionError"):
        through(lambda x: 1 // 0)
    assert len(compiles) == 1


@both_ways
def test_a_user_rule_is_neither_bypassed_nor_left_to_others(run, compiles):
    with forgetting_rules():
        for op, function in [(ops.Cos, jnp.cos), (ops.Tanh, jnp.tanh)] * 2:
            tw.rule(ops.Sin, name="replace_sine")(lambda sine, _, op=op: op(sine.x))
            assert_same(run(jnp.sin, X), function(X))
        assert len(compiles) == 2
    assert_same(run(jnp.sin, X), jnp.sin(X))
    with forgetting_rules():
        tw.rule(ops.Sin, name="replace_sine")(lambda sine: -sine.x)
        assert_same(run(jnp.sin, X), -X)


@both_ways
def test_a_user_rule_may_fire_only_on_what_legalization_makes(run, compiles):
    def real_of_product(x):
        return (jax.lax.complex(x, x + 1) * jax.lax.complex(x + 2, x)).real

    usual = run(real_of_product, X)
    with forgetting_rules():
        tw.rule(ops.Sub, name="drop_subtrahend")(lambda op: op.x)
        assert_same(run(real_of_product, X), X * (X + 2))
    assert_same(run(real_of_product, X), usual)


@both_ways
def test_a_user_rule_that_is_not_selected_changes_no_key(run, compiles):
    run(jnp.sin, X)
    with forgetting_rules():
        tw.rule(ops.Sin, name="replace_sine", default=False)(lambda sine: -sine.x)
        assert_same(run(jnp.sin, X), jnp.sin(X))
    assert len(compiles) == 1


def test_a_hit_under_a_user_rule_finds_its_own_callbacks_and_lapack(compiles):
    def solve(scale, x):
        y = jax.pure_callback(lambda x: x * np.float32(scale), x, x)
        return jnp.linalg.solve(jnp.diag(x), y)

    with forgetting_rules():
        tw.rule(ops.Sin, name="never_fires")(lambda op: None)
        for scale in (2, 3):
            assert_same(by_jit(partial(solve, scale), X), jnp.full(40, scale, jnp.float32))
    assert len(compiles) == 1


@both_ways
def test_damaged_entries_are_compiled_again(run, compiles, tmp_path):
    run(jnp.exp, X)
    for entry in filter(Path.is_file, tmp_path.rglob("*")):
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert_same(run(jnp.exp, X), jnp.exp(X))
    assert len(compiles) == 2


SCRIPT = """
import json, sys, jax.numpy as jnp, tensorweld as tw
total = tw.jit(lambda x: jnp.cumsum(x * 2)[-1])(jnp.arange(100.0))
modules = [name.split(".")[1:] for name in sys.modules if name.startswith("tensorweld.")]
packages = [".".join(x[: 2 if x[0] in ("schedule", "tuning") else 1]) for x in modules]
print(json.dumps([float(total), packages]))
"""


def test_a_new_process_loads_no_stage_until_the_source_changes(tmp_path):
    package = shutil.copytree(Path(tw.__file__).parent, tmp_path / "tensorweld")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}

    def loaded_packages():
        command = [sys.executable, "-c", SCRIPT]
        total, packages = json.loads(subprocess.check_output(command, env=environment))
        assert total == 9900
        return set(packages)

    assert "rewrites" in loaded_packages()
    lookups = {"schedule", "schedule.choices", "tuning", "tuning.requests", "tuning.database"}
    base = {
        "cached",
        "compiler",
        "dataclass",
        "errors",
        "files",
        "ir",
        "jax",
        "jax_compat",
        "runtime",
        "version",
    }
    assert loaded_packages() == base | lookups
    with (package / "fusion/costs.py").open("a") as file:
        file.write("\n")
    assert "rewrites" in loaded_packages()


def test_other_cache_sizes_give_another_key(monkeypatch):
    monkeypatch.setattr(cache_keys, "_environment", cache_keys._environment.__wrapped__)
    keys = set()
    for machine in (Machine(), Machine(l2_bytes=1 << 21), Machine(line_bytes=128), Machine()):
        monkeypatch.setattr(cache_keys, "host_machine", lambda machine=machine: machine)
        keys.add(cache_keys.cache_key("program"))
    assert len(keys) == 3


def test_another_processor_finds_nothing(compiles):
    """Neither level of the cache may hand it instructions that it lacks."""
    script = """
        import dataclasses, os
        import numpy as np
        from tensorweld.runtime import host
        cpu = host.host_machine()
        host.host_machine = lambda: dataclasses.replace(cpu, name=os.environ["MODEL"] or cpu.name)
        from tensorweld.runtime.cache import ObjectCache
        found, get = [], ObjectCache.get
        ObjectCache.get = lambda *xs: found.append(get(*xs)) or found[-1]
        import tensorweld as tw
        from support.stablehlo_text import one_op
        print(tw.compile(tw.parse(one_op("negate", "f32[2]", "f32[2]")))([1, 2])[0], any(found))"""
    with ThreadPoolExecutor() as pool:  # and two processes at once fill it alike
        first = list(pool.map(lambda _: run_script(script, MODEL=""), range(2)))
    assert all(output.startswith("[-1. -2.]") for output in first)
    assert run_script(script, MODEL="") == "[-1. -2.] True\n"
    assert run_script(script, MODEL="generic") == "[-1. -2.] False\n"
