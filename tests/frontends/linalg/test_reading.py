import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import tensorweld as tw
from support.linalg import check, check_text, floats, function, generic
from tensorweld.cli import main
from tensorweld.frontends.linalg import is_linalg

CASES = Path(__file__).parents[2] / "cases" / "linalg"
A = floats(4, 3)

GENERIC_SYNTAX = """
#all = affine_map<(d0, d1) -> (d0, d1)>
"builtin.module"() ({
  "func.func"() <{arg_attrs = [{}, {bufferization.writable = true}], sym_name = "rows",
                  function_type = (tensor<4x3xf32>, tensor<2xf32>) -> tensor<2xf32>}> ({
  ^bb0(%arg0: tensor<4x3xf32> loc("x"), %arg1: tensor<2xf32> loc(#later)):
    %0 = "arith.constant"() <{value = 1 : index}> : () -> index
    %1 = "tensor.extract_slice"(%arg0, %0) <{operandSegmentSizes = array<i32: 1, 1, 0, 0>,
      static_offsets = array<i64: -9223372036854775808, 0>, static_sizes = array<i64: 2, 3>,
      static_strides = array<i64: 2, 1>}> : (tensor<4x3xf32>, index) -> tensor<2x3xf32>
    %2 = "linalg.generic"(%1, %arg1) <{indexing_maps = [#all, affine_map<(d0, d1) -> (d0)>],
      iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>],
      operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%x: f32, %sum: f32):
      %3 = "arith.addf"(%x, %sum) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32
      "linalg.yield"(%3) : (f32) -> () loc(callsite(#later at "f.py":1:2 to :9))
    }) : (tensor<2x3xf32>, tensor<2xf32>) -> tensor<2xf32>
    "func.return"(%2) : (tensor<2xf32>) -> ()
  }) : () -> ()
}) : () -> ()
#later = loc(unknown)
"""


def test_generic_syntax():
    assert check_text(GENERIC_SYNTAX, [A, floats(2)], [floats(2) + A[1::2].sum(1)]).allocs == 0


def test_literals():
    weights = np.float32([1.5, -2])
    body = f"""%r = arith.constant dense<"0x{weights.tobytes().hex()}"> : !r
      %s = arith.constant dense_resource<blob> : !s
      %t = arith.constant dense<[[true, false]]> : !t
      %u = arith.constant dense<[255, -1]> : !u"""
    expected = weights, weights, np.array([[True, False]]), np.int8([-1, -1])
    section = f'dialect_resources: {{builtin: {{blob: "0x04000000{weights.tobytes().hex()}"}}}}'
    check_text(function(body, [], expected) + f"\n{{-#\n{section}\n#-}}", [], expected)


def test_affine_maps_divide_by_symbols():
    body = """%x = affine.apply
      affine_map<(d)[s] -> ((-d) floordiv s * s + (-d) mod s * 100)>(%a)[%b]
      %r = tensor.from_elements %x : !r"""
    text = function(body, ["index", "index"], ["tensor<1xindex>"])
    check_text(text, [np.array(7), np.array(3)], [np.array([-9 + 200])])


def test_the_format_is_told_by_ops_and_not_by_comments_or_names():
    assert not is_linalg(b'// linalg.matmul\n%0 = stablehlo.add %a, %a loc("linalg.norm")')
    assert is_linalg(b'{mhlo.sharding = ""} %0 = arith.addf %a, %a loc("stablehlo.add")')


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("%r = linalg.winograd_input_transform", tw.UnsupportedError, "winograd_input_transform"),
        ('%r = "memref.alloc"() : () -> !a', tw.UnsupportedError, "memref.alloc is not"),
        ("%r = tensor.cast %a : !a to memref<4x3xf32>", tw.UnsupportedError, "memref<4x3xf32>"),
        (
            "%e = tensor.empty() : tensor<4x3xf32, "
            "#sparse_tensor.encoding<{map = (i, j) -> (j : dense, i : structured[2, 4])}>>",
            tw.UnsupportedError,
            r"only matrices in CSR.*i : structured",
        ),
        ("%r = func.call @main(%a) : (!a) -> !a", tw.UnsupportedError, "recursion"),
        (
            "%n = scf.for %i = %c0 to %c3 step %c1 iter_args(%k = %c1) -> index { "
            "%e = tensor.empty(%k) : tensor<?xf32> %l = arith.addi %k, %k : index "
            "scf.yield %l : index } %r = tensor.cast %a : !a to !a",
            tw.UnsupportedError,
            "computes from its carries",
        ),
        ("%r = arith.addf %a, %missing : !a", tw.ParseError, "%missing is not defined"),
        ("%r = arith.addf %a : !a", tw.ParseError, "arith.addf"),
        ("%r = arith.divsi %a, %a : !a", tw.ParseError, "not defined on f32"),
        (
            "%i = arith.divf %c0, %c0 : index %r = arith.negf %a : !a",
            tw.ParseError,
            "not defined on i64",
        ),
        ("%i = arith.constant dense<[255, 256]> : tensor<2xi8>", tw.ParseError, "256 does not fit"),
        ("%a = arith.addf %a, %a : !a", tw.ParseError, "defined twice"),
        ("%r = linalg.add ins(%a, %zero : !a, !a)", tw.ParseError, "%zero is f32"),
        (
            "%r = linalg.matmul ins(%a, %a : !a, !a) outs(%a : !a) -> !a",
            tw.ShapeError,
            "operand 1 is f32.4,3.",
        ),
        (
            generic("i + 1, j | i, j", "a", "a", "linalg.yield %x : f32"),
            tw.ShapeError,
            "from 1 to 4 along axis 0",
        ),
        (
            "%r = tensor.extract_slice %a[1, 0] [4, 3] [1, 1] : !a to !a",
            tw.ShapeError,
            "1 to 4 are outside",
        ),
    ],
)
def test_a_fault_is_named_with_its_line(body, error, message):
    with pytest.raises(error, match=rf"<input>:7:.*{message}"):
        check(body, [A], A)


def test_a_program_with_any_token_missing_is_read_or_refused():
    words, refused = (CASES / "07_tiled_loop.mlir").read_text().split("\n#id")[1].split(" "), 0
    for at in (at for at, word in enumerate(words) if word.strip()):
        try:
            tw.parse("#id" + " ".join(words[:at] + words[at + 1 :]))
        except tw.Error:
            refused += 1
    assert refused > 150


def test_without_xdsl_the_error_names_the_extra():
    script = f"""import sys; sys.modules["xdsl"] = None; sys.path[:] = {sys.path!r}
import tensorweld as tw
try: tw.load({str(CASES / "02_inplace_update.mlir")!r})
except tw.UnsupportedError as error: print(error)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ".[linalg]" in done.stdout


def test_dynamic_shapes_have_no_stablehlo_form():
    module = tw.load(CASES / "01_unread_outs_chain.mlir")
    assert "linalg.generic" in str(module)
    with pytest.raises(tw.UnsupportedError, match="a StableHLO form only for fixed shapes"):
        tw.optimize(module)


def test_the_command_line_takes_and_gives_sparse_matrices(tmp_path, capsys):
    matrix = scipy.sparse.csr_array(np.float32([[1, 0, 0, 2], [0, 0, 0, 0], [0, 3, 4, 0]]))
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    np.save(tmp_path / "s.npy", np.float32([2, 3, 4, 5]))
    command = ["run", str(CASES / "09_sparse_outs.mlir"), "-i", f"A={tmp_path / 'a.npz'}"]
    command += ["-i", f"scale={tmp_path / 's.npy'}"]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["results"][0]["data"] == [2, 10, 9, 16]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "-o", str(tmp_path / "out.npz")])
    assert scipy.sparse.load_npz(tmp_path / "out.npz").toarray()[2, 2] == 16


def test_explain_makes_up_a_sparse_matrix(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["explain", str(CASES / "08_csr_matvec.mlir")])
    assert "1 kernel, 0 copies" in capsys.readouterr().out
