import dataclasses
import inspect
import json
from html.parser import HTMLParser
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax

import tensorweld as tw
from support.native import normal
from support.programs import generate
from support.stablehlo_text import one_op
from tensorweld.compiler.options import Options
from tensorweld.diagnose.cpu_report import CpuReport
from tensorweld.diagnose.jobs import Job
from tensorweld.ir import remarks

X, W = normal(64, 48), normal(48, 16)


def report(program, *args, **kwargs):
    return json.loads(tw.explain(program, *args, **kwargs).json())


def of_kind(found, kind):
    return [step for step in found["steps"] if step["kind"] == kind]


def layer(x, w):
    doubled = x + x
    product = doubled @ w
    return jnp.tanh(product)


def test_a_kernel_has_every_line_that_was_inlined_into_it():
    (kernel,) = report(layer, X, W)["steps"]
    first = inspect.getsourcelines(layer)[1]
    lines = {x["line"] - first: (x["file"], x["text"], x["ops"]) for x in kernel["sources"]}
    assert lines == {
        1: (__file__, "doubled = x + x", ["add"]),
        2: (__file__, "product = doubled @ w", ["dot"]),
        3: (__file__, "return jnp.tanh(product)", ["tanh"]),
    }


def test_bytes_flops_and_axes_of_a_product():
    (kernel,) = report(layer, X, W)["steps"]
    assert (kernel["bytes_read"], kernel["bytes_written"]) == (X.nbytes + W.nbytes, 64 * 16 * 4)
    assert kernel["flops"] == 64 * 48 + 2 * 64 * 48 * 16 + 64 * 16
    stage = kernel["stages"][-1]
    assert list(stage["reduced"].values()) == [48]
    assert stage["axes"][stage["vector"]] == 16


def test_only_what_is_touched_and_leaves_a_kernel_is_traffic():
    (rows,) = report(lambda x: jax.nn.softmax(x[:8]), X)["steps"]
    assert (rows["bytes_read"], rows["bytes_written"]) == (8 * 48 * 4, 8 * 48 * 4)
    update = tw.jit(lambda x, i: lax.dynamic_update_index_in_dim(x, -x[0], i, 0), donate_argnums=0)
    found = report(update, X, 3)
    assert found["stats"]["copies"] == 0
    assert found["steps"][-1]["bytes_written"] == 48 * 4


def test_pseudo_code():
    text = tw.explain(lambda x: jnp.exp(x.T).sum(0) * 2, normal(20, 24)).text(code=True)
    assert text.endswith(
        """
  for s0 < 20:
    r0 = 0.0
    for k0 < 24:
      r0 = r0 + exp(x[24*s0 + k0])
    t0[s0] = r0 * 2.0"""
    )


def test_declined_fusions_say_why():
    found = report(lambda x, w: (lambda y: y @ y)(x @ w), normal(16, 48), W)
    assert found["declined"]
    for declined in found["declined"]:
        assert declined["producer"] in found["steps"][declined["reader"] - 1]["after"]
        assert declined["place"].startswith(__file__)
    reasons = {(x["not_inlined"], x["not_joined"]) for x in found["declined"]}
    assert any("more than once" in stored and "no outer axis" in apart for stored, apart in reasons)
    assert remarks.active_remarks.get() is None


def test_partial_sums_are_named_as_such():
    (declined,) = report(jnp.sum, jax.ShapeDtypeStruct((1 << 22,), np.float32))["declined"]
    assert "partial results" in declined["not_inlined"]


def test_copies_and_host_calls_say_why():
    def noisy(x, i):
        jax.debug.print("{}", i, ordered=True)
        return lax.dynamic_update_index_in_dim(x, x[0] * 2, i, 0)

    found = report(noisy, X, 3)
    (copy,), (call,) = of_kind(found, "copy"), of_kind(found, "host call")
    assert "donated" in copy["reason"] and copy["bytes_written"] == X.nbytes
    assert "callback" in call["reason"] and "debug.print" in call["sources"][0]["text"]


def test_what_a_loop_reads_lives_through_all_of_it():
    def iterate(x, w, n):
        fixed = jnp.exp(w @ w.T)
        return lax.fori_loop(0, n, lambda _, y: jnp.cumsum(y @ fixed, 0), x) + 1

    found = report(iterate, X, W, jax.ShapeDtypeStruct((), np.int32))
    (loop,) = of_kind(found, "loop")
    inside = [step for step in found["steps"] if step["inside"] == [loop["number"]]]
    assert {step["part"] for step in inside} == {"test", "body"}
    spans = [b for b in found["buffers"] if b["first"] < loop["number"] < b["last"]]
    assert any(buffer["nbytes"] == 48 * 48 * 4 for buffer in spans)
    assert all(buffer["last"] >= inside[-1]["number"] for buffer in spans)


def test_it_describes_the_code_that_jit_runs():
    def masked(scale, x, count):
        return jnp.where(jnp.arange(64)[:, None] < count, jnp.sort(x) * scale, 0).cumsum(0)

    function = tw.jit(masked, static_argnums=0, threads=2)
    found = report(function, 2, X, count=np.int32(5))
    function(2, X, count=np.int32(5))
    assert found["stats"] == dataclasses.asdict(function.stats)
    general = report(function, 2, X, count=jax.ShapeDtypeStruct((), np.int32))
    uses_count = [any("count" in step["reads"] for step in x["steps"]) for x in (found, general)]
    assert uses_count == [False, True]


@pytest.mark.parametrize("seed", range(25))
def test_the_report_agrees_with_the_program(seed):
    summary = CpuReport(
        Job(generate(seed, 12, max_extent=40).graph, Options(patterns=()), 2)
    ).summary
    kinds, stats = [step.kind for step in summary.steps], summary.stats
    assert kinds.count("kernel") + kinds.count("routine") == stats.kernels
    assert (kinds.count("copy"), kinds.count("host call")) == (stats.copies, stats.host_calls)
    memory = summary.memory
    assert memory.peak == memory.arguments + memory.results + memory.constants + stats.temp_bytes
    arena = [buffer for buffer in summary.buffers if buffer.home == "arena"]
    for a, b in ((a, b) for a in arena for b in arena if a is not b):
        overlap = a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
        assert not overlap or a.last < b.first or b.last < a.first
    assert "<svg" in tw.Explanation(summary).html() or not summary.steps


def test_a_module_with_dynamic_shapes_needs_arguments():
    module = tw.parse(one_op("negate", "f32[?,3]", "f32[?,3]"))
    assert report(module, normal(1, 3))["steps"][0]["bytes_read"] == 3 * 4
    padded = "x0 is padded from [7, 3] to the capacity [512, 3]"
    assert report(module, normal(7, 3))["dynamic"] == [padded]
    with pytest.raises(tw.ArgumentError, match="takes 1 argument"):
        tw.explain(module)
    with pytest.raises(tw.ArgumentError, match="no option 'device'"):
        tw.explain(module, device="cuda")
    with pytest.raises(tw.ArgumentError, match="not str"):
        tw.explain("model.mlir")


def test_a_sparse_program_is_explained_for_its_entries():
    module = tw.load(Path(__file__).parents[1] / "cases" / "linalg" / "08_csr_matvec.mlir")
    matrix = scipy.sparse.csr_array(np.eye(3, 4, dtype=np.float32))
    assert report(module, matrix, normal(4), normal(3))["stats"]["kernels"] == 1
    with pytest.raises(tw.ArgumentError, match="takes 3 arguments"):
        tw.explain(module)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


NAME = "</title></svg><script>x</script>' onload='y [bold red]&amp;"
NAMED = """
func.func @"NAME"(%a: tensor<64x64xf32> loc("NAME"), %b: tensor<64x64xf32> loc("\\22 on=\\1B[2J"))
    -> (tensor<64x64xf32>, tensor<64x64xf32>) {
  %0 = stablehlo.dot %a, %b : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
      loc("NAME")
  %1 = stablehlo.dot %0, %0 : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
      loc("<img src=x>\\1B[2J":3:1)
  return %1, %a : tensor<64x64xf32>, tensor<64x64xf32>
}""".replace("NAME", NAME)


def test_names_stay_text_in_the_page():
    page = Page(tw.explain(tw.parse(NAMED)).html())
    assert NAME in page.text and "<img src=x>\\x1b[2J" in page.text and '" on=' in page.text
    assert page.tags.isdisjoint({"script", "img", "link", "iframe"}) and "svg" in page.tags
    assert not [name for name, _ in page.attributes if name.startswith(("on", "src"))]
    targets = {f"#{value}" for name, value in page.attributes if name == "id"}
    assert {value for name, value in page.attributes if name == "href"} <= targets


def test_names_stay_text_in_the_terminal():
    text = tw.explain(tw.parse(NAMED)).text(stages=True, code=True, width=400)
    assert NAME in text and "<img src=x>\\x1b[2J:3" in text and "\x1b" not in text


def test_a_program_cannot_have_another_file_quoted(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("not for the report\n")
    (
        path := tmp_path / "program.mlir"
    ).write_text(f"""func.func @main(%x: tensor<9xf32>) -> tensor<9xf32> {{
        %0 = stablehlo.negate %x : tensor<9xf32> loc("{notes}":1:1)
        %1 = stablehlo.sine %0 : tensor<9xf32>
        return %1 : tensor<9xf32> }}""")
    sources = report(tw.load(path))["steps"][0]["sources"]
    quoted = {Path(source["file"]).name: source["text"] for source in sources}
    assert quoted == {"notes.txt": "", "program.mlir": "%1 = stablehlo.sine %0 : tensor<9xf32>"}
