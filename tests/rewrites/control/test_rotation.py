from support.loops import fori, nodes_of, total, until, write
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops

X, Y, N = arg("f64[2048]"), arg("f64[2048]"), arg("i32[]")


def spread(scalar):
    return ops.broadcast(scalar, X.shape)


def test_a_sum_of_carries_is_taken_where_they_are_computed():
    def body(i, x, previous, y):
        return ops.Tanh(x + spread(total((x - previous) * y))), x

    loop = until(N, body, [X, -X], [Y])
    for trips in (0, 3):
        results = assert_rewrites("rotate_reductions", loop, inputs={N: trips}, native=True)
    (rotated,) = nodes_of(results, ops.While)
    assert total((X - -X) * Y) in rotated.inits
    assert_unchanged("rotate_reductions", loop)


def test_a_sum_stays_where_no_pass_would_be_saved():
    def shares_its_terms(i, x):
        return ops.Exp(x) / spread(total(ops.Exp(x)))

    def updates_one_element(i, x):
        return write(x, ops.reshape(total(x), (1,)), i)

    for body in shares_its_terms, updates_one_element:
        assert_unchanged("rotate_reductions", fori(9, body, [X]), native=True)
    assert_unchanged(
        "rotate_reductions", fori(2, lambda i, x: x - spread(total(x)), [X]), native=True
    )
