"""What `optimize` does to a module as a whole. Rules have their own tests."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw
from support.well_formed import verify
from support.xla import CASES, op_names, run_on_xla

V = "tensor<4xf32>"


def twice_reversed(x, y):
    """Two ops that cancel, to show that rules ran."""
    return f"""{y}_ = stablehlo.reverse {x}, dims = [0] : {V}
        {y} = stablehlo.reverse {y}_, dims = [0] : {V}"""


def function(body, header="@main", attributes=""):
    return f"func.func {header}(%x: {V}) -> {V} {attributes} {{\n{body}\nreturn %y : {V}\n}}\n"


def optimized(text, **options):
    module = tw.parse(text)
    if module.program.entry:
        verify(module.program.portable_graph())
    return str(tw.optimize(module, **options))


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


def test_the_entry_becomes_a_public_main_and_the_input_is_left_alone():
    module = tw.parse(function(twice_reversed("%x", "%y"), "private @flip"))
    before, report = str(module), tw.Report()
    better = tw.optimize(module, report=report)
    assert "func.func public @main" in str(better)
    assert (op_names(better), better.program.param_names) == ([], ("x",))
    assert (str(module), report.counts.total()) == (before, 1)


def test_custom_calls_collectives_and_unknown_ops_stay_in_order():
    text = optimized(
        function(f"""
        %a = stablehlo.custom_call @first(%x) {{backend_config = "a\\22b", api_version = 2 : i32}}
          : ({V}) -> {V}
        stablehlo.custom_call @second() {{has_side_effect = true}} : () -> ()
        stablehlo.custom_call @second() {{has_side_effect = true}} : () -> ()
        {twice_reversed("%x", "%b")}
        %c = "stablehlo.all_reduce"(%b) ({{
          ^bb0(%l: tensor<f32>, %r: tensor<f32>):
            %s = stablehlo.add %l, %r : tensor<f32>
            stablehlo.return %s : tensor<f32>
        }}) {{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}} : ({V}) -> {V}
        %id = stablehlo.replica_id : tensor<ui32>
        %d = "mine.thing"(%c) <{{size = 3 : i8}}> ({{
          {twice_reversed("%a", "%e")}
          "mine.yield"(%e) : ({V}) -> ()
        }}) {{"odd name" = [1, "two"], flag}} : ({V}) -> !mine.handle<3>
        %t = stablehlo.custom_call @pair(%x) : ({V}) -> tuple<{V}, tensor<i1>>
        %y = stablehlo.get_tuple_element %t[0] : (tuple<{V}, tensor<i1>>) -> {V}
        """)
    )
    assert in_order(
        text,
        '@first(%arg0) {api_version = 2 : i32, backend_config = "a\\22b"}',
        "@second() {has_side_effect = true}",
        "@second() {has_side_effect = true}",
        '"stablehlo.all_reduce"(%arg0) <{replica_groups = dense<[[0, 1]]>',
        "stablehlo.replica_id",
        "<{size = 3 : i8}>",
        '"mine.yield"(%0)',
        '{flag, "odd name" = [1, "two"]}',
        "!mine.handle<3>",
        f"-> tuple<{V}, tensor<i1>>",
    )
    assert "reverse" not in text


def test_attributes_of_modules_functions_arguments_results_and_ops_stay():
    text = optimized(
        f"""module @named attributes {{mhlo.num_partitions = 2 : i32, my.note = "m"}} {{
        sdy.mesh @mesh = <["a"=2]>
        func.func @main(%n: tensor<i32> {{my.gone}},
          %x: {V} {{sdy.sharding = #sdy.sharding<@mesh, [{{"a"}}]>, tf.aliasing_output = 0 : i32}})
            -> ({V} {{jax.result_info = "r"}}) attributes {{my.flag}} {{
          {twice_reversed("%x", "%a")}
          %b = sdy.sharding_constraint %a <@mesh, [{{}}]> : {V}
          %c = stablehlo.negate %b {{mhlo.sharding = "{{replicated}}"}} : {V}
          %d = stablehlo.negate %c {{plain = 1 : i64}} : {V}
          return %d : {V}
        }} }}""",
        specialize={0: 3},
    )
    assert in_order(
        text,
        'module @named attributes {mhlo.num_partitions = 2 : i32, my.note = "m"}',
        'sdy.mesh @mesh = <["a"=2]>',
        f'@main(%arg0: {V} {{sdy.sharding = #sdy.sharding<@mesh, [{{"a"}}]>, tf.aliasing_output',
        '{jax.result_info = "r"}) attributes {my.flag}',
        "sdy.sharding_constraint %arg0 <@mesh, [{}]>",
        '{mhlo.sharding = "{replicated}"}',
        "{plain = 1 : i64}",
    )
    assert "my.gone" not in text


def test_effects_in_loops_and_branches_keep_their_places():
    def step(i, x):
        jax.debug.print("step {}", i, ordered=True)
        jax.lax.cond(x[0] > 0, lambda: jax.debug.print("positive"), lambda: None)
        return x.T.T + 1

    source = jax.jit(lambda x: jax.lax.fori_loop(0, 100, step, x)).lower(jnp.ones(4)).as_text()
    text = optimized(source)
    assert text.count("custom_call") == source.count("custom_call") == 2
    assert in_order(text, "stablehlo.while", "custom_call", "!stablehlo.token", "custom_call")


def test_a_sharded_computation_is_rewritten_inside():
    text = optimized(
        'sdy.mesh @mesh = <["a"=2]>\n'
        + """func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
        %one = stablehlo.constant dense<1.0> : tensor<8xf32>
        %y = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"a"}]>]
            out_shardings=[<@mesh, [{"a"}]>] manual_axes={"a"} (%part: tensor<4xf32>) {"""
        + twice_reversed("%part", "%same")
        + """
          %two = stablehlo.constant dense<2.0> : tensor<4xf32>
          %sum = stablehlo.add %same, %two : tensor<4xf32>
          sdy.return %sum : tensor<4xf32>
        } : (tensor<8xf32>) -> tensor<8xf32>
        return %y : tensor<8xf32> }"""
    )
    assert in_order(text, "sdy.manual_computation", "stablehlo.constant", "sdy.return")
    assert "reverse" not in text


@pytest.mark.parametrize(
    "foreign",
    [
        "tensor<?xf32>",
        "tensor<?xf32, #stablehlo.bounds<8>>",
        "tensor<4x!quant.uniform<i8:f32, 5.000000e-01>>",
        "tensor<4xf6E2M3FN>",
    ],
)
def test_types_that_the_graph_lacks_stay_and_the_rest_is_optimized(foreign):
    text = optimized(f"""func.func @main(%x: {V}, %f: {foreign}) -> ({V}, {foreign}) {{
        {twice_reversed("%x", "%y")}
        %dead = stablehlo.abs %f : {foreign}
        %g = stablehlo.add %f, %f : {foreign}
        return %y, %g : {V}, {foreign} }}""")
    assert op_names(text) == ["add"]
    assert f"stablehlo.add %arg1, %arg1 : {foreign}" in text


def test_an_exported_function_with_a_symbolic_size_still_runs_at_any_size():
    def body(x):
        return jax.lax.scan(lambda c, row: (c + row.sum(), row * c), 0.0, jnp.tanh(x.T.T))[1]

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    better = tw.optimize(tw.parse(jax.export.export(jax.jit(body))(spec).mlir_module()))
    assert "tensor<?x3xf32>" in str(better)
    for rows in 2, 5:
        x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3) / 9
        np.testing.assert_allclose(tw.compile(better, "reference")(x)[0], body(x), 1e-5)


def test_specializing_fixes_the_shapes_that_depend_on_the_argument():
    module = tw.parse("""func.func @main(%n: tensor<1xi32>) -> tensor<?xf32> {
        %y = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>
        return %y : tensor<?xf32> }""")
    assert op_names(tw.optimize(module)) == ["dynamic_iota"]
    assert run_on_xla(tw.optimize(module, specialize={0: [3]}))[0].tolist() == [0, 1, 2]


def test_every_public_function_is_optimized_and_unused_private_ones_go():
    same = twice_reversed("%x", "%y")
    functions = function(same, "@a") + function(same, "@b") + function(same, "private @c")
    opting_out = function(same, "@d", "attributes {enzymexla.disable_hlo_opts}")
    text = optimized(functions + opting_out)
    assert re.findall(r"@(\w)", text) == ["a", "b", "d"]
    assert op_names(text) == ["reverse"] * 2
    nested = optimized(f"module {{ {function(same)} }} module @two {{ {function(same)} }}")
    assert (nested.count("@main"), op_names(nested)) == (2, [])


def calling(times, size):
    steps = "".join(f"%v{n + 1} = stablehlo.sine %v{n} : {V}\n" for n in range(size))
    callee = function(
        twice_reversed("%x", "%v0") + f"\n{steps}%y = stablehlo.abs %v{size} : {V}", "private @f"
    )
    calls = "".join(f"%c{n + 1} = call @f(%c{n}) : ({V}) -> {V}\n" for n in range(times))
    return callee + function(
        f"%c0 = stablehlo.cosine %x : {V}\n{calls}%y = stablehlo.tanh %c{times} : {V}"
    )


def test_a_function_is_inlined_only_where_that_pays():
    assert "@f" not in optimized(calling(times=1, size=20))
    text = optimized(calling(times=9, size=20))
    assert (text.count("call @f"), op_names(text).count("sine")) == (9, 20)
    assert "reverse" not in text
    x = np.arange(4, dtype=np.float32)
    np.testing.assert_allclose(run_on_xla(text, x), run_on_xla(calling(9, 20), x), 1e-6)


def test_chlo_and_batch_normalization_are_not_expanded_yet_slices_pass_through_chlo():
    text = optimized(f"""func.func @main(%x: {V}) -> (tensor<1xf32>, {V}) {{
        %a = chlo.asinh %x : {V} -> {V}
        %b = stablehlo.slice %a [1:2] : ({V}) -> tensor<1xf32>
        %c = "stablehlo.batch_norm_inference"(%x, %x, %x, %x, %x)
          {{epsilon = 0.1 : f32, feature_index = 0 : i64}} : ({V}, {V}, {V}, {V}, {V}) -> {V}
        return %b, %c : tensor<1xf32>, {V} }}""")
    assert op_names(text) == ["slice", "batch_norm_inference"]
    assert re.search(r"chlo.asinh %\w+ : tensor<1xf32>", text)


def test_a_portable_artifact_runs_on_xla_and_parses_again():
    module = tw.parse(function(f"%y = chlo.erfc %x : {V} -> {V}"))
    artifact, x = tw.optimize(module).portable_artifact(), np.arange(4, dtype=np.float32)
    for results in run_on_xla(artifact, x), tw.compile(tw.parse(artifact), "reference")(x):
        np.testing.assert_allclose(results[0], jax.lax.erfc(x), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"specialize": {9: 1}}, "cannot specialize argument 9"),
        ({"specialize": {0: 1}}, "on a value of shape"),
        ({"specialize": [3]}, "maps the positions"),
        ({"numerics": "quick"}, "'strict', 'default', 'fast'"),
        ({"report": True}, "report must be a Report"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tw.optimize(tw.load(CASES / "scatter_mask_runtime_bound.mlir"), **options)


def test_chlo_of_constants_folds():
    module = tw.parse(
        function(
            f"%c = stablehlo.constant dense<[1.0, 2.0, 3.0, 4.5]> : {V}\n"
            f"%y = chlo.acosh %c : {V} -> {V}"
        )
    )
    (folded,) = tw.optimize(module).graph().main.results
    np.testing.assert_allclose(folded.literal.array, np.arccosh([1, 2, 3, 4.5]), 1e-6)


@pytest.mark.parametrize(("mode", "left"), [("DEFAULT", []), ("HIGHEST", ["exponential"])])
def test_an_op_that_asks_for_an_accuracy_stays(mode, left):
    accuracy = f"#stablehlo.result_accuracy<mode = #stablehlo.result_accuracy_mode<{mode}>>"
    text = optimized(
        function(f"""%c = stablehlo.constant dense<1.0> : {V}
        %y = stablehlo.exponential %c {{result_accuracy = {accuracy}}} : {V}""")
    )
    assert op_names(text) == ["constant", *left]


def test_index_tensors_keep_their_type():
    open_ = "tensor<?xf32>"
    text = optimized(f"""func.func @main(%x: {open_}) -> tensor<1xindex> {{
        %y = shape.shape_of %x : {open_} -> tensor<1xindex>
        return %y : tensor<1xindex> }}""")
    assert text.count("tensor<1xindex>") == 3


def test_names_that_need_quotes_are_kept():
    callee = function(f"%y = stablehlo.abs %x : {V}", 'private @"é\\22"', "attributes {no_inline}")
    text = optimized(callee + function(f'%y = call @"é\\22"(%x) : ({V}) -> {V}', '@"a b"'))
    assert text.count('@"\\C3\\A9\\22"') == 2


def test_rows_that_are_set_one_by_one_are_joined_and_one_store_does_not_grow():
    def text(f, *shapes):
        return jax.jit(f).lower(*(np.ones(shape, np.float32) for shape in shapes)).as_text()

    rows = optimized(text(lambda a, b: jnp.zeros((2, 3)).at[0].set(a).at[1].set(b), 3, 3))
    assert op_names(rows) == ["concatenate", "reshape"]
    column = optimized(text(lambda a, b: a.at[:, 2].set(b), (4, 5), 4))
    assert len(op_names(column)) == 2
