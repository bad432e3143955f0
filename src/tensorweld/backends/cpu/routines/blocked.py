"""LU, Cholesky and triangular solves of one matrix, in panels that the threads share out.

Each element's terms are summed in one order, whichever thread takes its panel. `shared` is the
workspace for the panels, or None if one thread does it all and so can use its scratch.
"""

from __future__ import annotations

from dataclasses import replace

from tensorweld.backends.cpu.routines.code import Variable
from tensorweld.backends.cpu.routines.lanes import note_failure, spoil
from tensorweld.backends.cpu.routines.panels import Panels, Tile, by_columns, by_rows, eliminate
from tensorweld.backends.cpu.routines.values import Int, Number
from tensorweld.backends.cpu.routines.views import View, clear, copy

_LU_BLOCK = 48
"""The columns that one thread factors before all apply them: the depth of each update."""
_FEW_ROWS = 4


def _reciprocal(x: Number) -> Number:
    return x.reciprocal


def _work(tile: Tile, a: View, rows: int, terms: int) -> int:
    return rows * terms * tile.vectors * len(a.planes) ** 2


def _pack_triangle(upper: View, tile: Tile, n: int, shared: View | None) -> Panels:
    packed = Panels.of(upper, tile, n, n, shared)
    for task in upper.code.parallel(packed.count, packed.count, n * tile.width // 2):
        p = _interleaved(task, packed.count)
        packed.pack(p, upper, (p + 1) * tile.width)
    return packed


def _interleaved(task: Int, count: int) -> Int:
    """From both ends in turn, so that a range of a triangle's panels is an even share of it."""
    return task // 2 + task % 2 * (count - 1 - task // 2 * 2)


def solve(
    lower: View, b: View, x: View, n: int, columns: int, is_unit: bool, shared: View | None
) -> None:
    """Forward substitution. Each task packs some columns of b, solves for them and unpacks them."""
    code, tile = b.code, Tile.of(b, columns)
    factors, count = by_columns(_pack_triangle(lower.T, tile, n, shared)), tile.count(columns)
    span = 0, n + -n % tile.rows
    for p in code.parallel(count, count, _work(tile, b, n, n) // 2):
        own = replace(Panels.of(b, tile, n, 1, None), columns=columns)
        own.pack(p, b, slot=0)
        eliminate(own.view.at(0), tile, factors, span, span, None if is_unit else _reciprocal)
        own.unpack(p, x, slot=0)


def solve_vector(lower: View, b: View, x: View, n: int, is_unit: bool) -> None:
    """The same for one column. It reads the matrix once, as it lies, a few rows at a time."""
    code, own, size = b.code, b.temporary(n), _FEW_ROWS
    runs_along_rows, whole = abs(lower.strides[1]) == 1, own.vectors(size)
    if min(lower.strides) < 0:  # Both then run backwards, and LLVM drops the shuffles.
        own = own.reversed(0, n)
        whole = own.vectors(size)
    for i in code.range(n):
        own[i] = b[i]

    def block(i: Int, rows: int) -> None:
        totals = [own[i + r] for r in range(rows)]
        if runs_along_rows:
            sums = [Variable(whole.zero) for _ in totals]
            for k in code.range(0, i, size):
                known = whole[k]
                for r, total in enumerate(sums):
                    total.value = total.value.plus_product(lower.vectors(size)[i + r, k], known)
            totals = [first - total.value.sum for first, total in zip(totals, sums)]
        for r in range(rows):
            for k in range(r):
                totals[r] = totals[r].minus_product(lower[i + r, i + k], totals[k])
            totals[r] = totals[r] if is_unit else totals[r] / lower[i + r, i + r]
            own[i + r] = x[i + r] = totals[r]
        if not runs_along_rows:
            totals = [total.widened(size) for total in totals]
            for k in code.range(i + rows, n, size):
                rest = whole[k]
                for r, known in enumerate(totals):
                    rest = rest.minus_product(lower.vectors(size, 0)[k, i + r], known)
                whole[k] = rest

    # The odd rows go where they leave only whole vectors.
    odd = n % size
    first = 0 if runs_along_rows else odd
    if first:
        block(0, odd)
    for i in code.range(first, first + n - odd, size):
        block(i, size)
    if odd and not first:
        block(n - odd, odd)


def cholesky(upper: View, result: View, n: int, shared: View | None) -> Number:
    """U^H U, by blocks of rows: first the diagonal block, then the panels to its right."""
    code, tile = upper.code, Tile.of(upper, n)
    packed, width = _pack_triangle(upper, tile, n, shared), tile.width
    factors, count = by_columns(replace(packed, view=packed.view.conj)), packed.count
    info = Variable(code.number(0, "i32"))
    for step in code.range(count):
        first, panel = step * width, packed.view.at(step)
        rows = first, first + width
        eliminate(panel, tile, factors, rows, (0, first), None)
        block, size = panel.shifted(first), packed.real_columns(step)
        for k in code.range(size):
            note_failure(info, ~(block[k, k].real > 0), first + k)
            root, x = block[k, k].real.sqrt, block.vectors(tile.lanes)
            row = [x[k, j] * root.reciprocal for j in tile.starts]
            for j, value in zip(tile.starts, row):
                columns = tile.columns(root, j)
                x[k, j] = (columns > k).choose(value, columns.eq(k).choose(root, 0))
            for i in code.range(k + 1, size):
                factor = block[k, i].conj
                for j, value in zip(tile.starts, row):
                    x[i, j] = x[i, j].minus_product(factor, value)
        for task in code.parallel(count - 1 - step, count - 1, _work(tile, upper, width, n // 4)):
            panel = packed.view.at(count - 1 - task)
            eliminate(panel, tile, factors, rows, (0, rows[1]), lambda x: x.real.reciprocal)
    for p in code.parallel(count, count, n * width):
        packed.unpack(p, result, (p + 1) * width)
        rest = result.shifted((p + 1) * width, p * width)
        clear(rest, code.max(n - (p + 1) * width, 0), packed.real_columns(p))
    for _ in code.when(failed := info.value.ne(0)):
        spoil(result.T, n, failed)
    return info.value


def solve_symmetric(lower: View, b: View, x: View, n: int, shared: View | None) -> None:
    """The symmetric x for which `lower @ x` has the lower triangle of b.

    It is forward substitution, in which the elements above the diagonal are those already found.
    """
    code, tile = b.code, Tile.of(b, n)
    triangle, width = _pack_triangle(lower.T, tile, n, shared), tile.width
    packed = Panels.of(b, tile, n, n, triangle.after(shared))
    factors, count = by_columns(triangle), packed.count
    for step in code.range(count):
        first, own, size = step * width, packed.view.at(step), packed.real_columns(step)
        rows, right = (first, first + width), b.shifted(first)
        for p in code.parallel(step, count - 1, _work(tile, b, width, n // 3)):
            panel = packed.view.at(p)
            clear(panel.shifted(first + size), width - size, width)
            copy(panel.shifted(first), right.shifted(0, p * width), size, width)
            eliminate(panel, tile, factors, rows, (0, rows[1]), _reciprocal)
            copy(own.shifted(p * width), panel.shifted(first).T, width, width)
        block, square = own.shifted(first), triangle.view.at(step).shifted(first).T
        clear(block, width, width)
        copy(block, right.shifted(0, first), size, size)
        eliminate(own, tile, factors, rows, (0, first), None)
        for i in code.range(size):
            for j in code.range(i + 1):
                total = Variable(block[i, j])
                for k in code.range(i):
                    total.value = total.value.minus_product(square[i, k], block[k, j])
                block[i, j] = block[j, i] = total.value / square[i, i]
    for p in code.parallel(count, count, n * width):
        packed.unpack(p, x)


def lu(a: View, result: View, pivots: View, m: int, n: int, shared: View | None) -> Number:
    """With partial pivoting. One thread factors a block of panels, and then all apply it."""
    code, tile, least = a.code, Tile.of(a, n), min(m, n)
    packed, width = Panels.of(a, tile, m, n, shared), tile.width
    count, factored, info = packed.count, tile.count(least), Variable(code.number(0, "i32"))
    group, bottom = (
        factored if least <= 2 * _LU_BLOCK else -(-_LU_BLOCK // width),
        m + -m % tile.rows,
    )

    def swap_rows(p: Int, start: Int, stop: Int) -> None:
        x = packed.view.at(p).vectors(tile.lanes)
        for k in code.range(start * width, code.min(stop * width, least)):
            other = pivots[k].counter - 1
            for j in tile.starts:
                x.swap((k, j), (other, j))

    def apply(p: Int, start: Int, stop: Int) -> None:
        """The steps of these panels, to a later one."""
        swap_rows(p, start, stop)
        terms = start * width, code.min(stop * width, bottom)
        eliminate(packed.view.at(p), tile, by_rows(packed), (terms[0], bottom), terms, None)

    for p in code.parallel(count, count, m * width):
        packed.pack(p, a)
    for start in code.range(0, factored, group):
        stop = code.min(start + group, factored)
        for p in code.range(start, stop):
            apply(p, start, p)
            _factor_panel(packed, p, least, pivots, info)
            for earlier in code.range(start, p):
                swap_rows(earlier, p, p + 1)
        work = _work(tile, a, m // 2, group * width)
        for task in code.parallel(count - stop, count - min(group, factored), work):
            apply(count - 1 - task, start, stop)
    for p in code.parallel(count, count, m * width):
        swap_rows(p, (p // group + 1) * group, factored)
        packed.unpack(p, result)
    return info.value


def _factor_panel(packed: Panels, p: Int, least: int, pivots: View, info: Variable) -> None:
    """The pass that eliminates one column also finds the pivot of the next."""
    code, tile, m = packed.code, packed.tile, packed.rows
    panel, first = packed.view.at(p), p * tile.width
    x, best, chosen = (
        panel.vectors(tile.lanes),
        Variable(panel.zero.size.bits),
        Variable(code.number(first)),
    )

    def consider(i: Int, column: Int) -> None:
        size = panel[i, column].size.bits
        wins = size > best.value
        best.value, chosen.value = wins.choose(size, best.value), wins.choose(i, chosen.value)

    for i in code.range(first, m):
        consider(i, 0)
    for at, start in enumerate(tile.starts):
        for column in code.range(start, code.min(least - first, start + tile.lanes)):
            k, other = first + column, chosen.value.counter
            pivots[k] = other + 1
            for j in tile.starts:
                x.swap((k, j), (other, j))
            is_zero = panel[k, column].size.eq(0)
            note_failure(info, is_zero, k)
            pivot = is_zero.choose(1, panel[k, column])
            inverse, columns = pivot.reciprocal, tile.columns(pivot, start)
            is_later, is_own = columns > column, columns.eq(column)
            row, following = (
                [x[k, j] for j in tile.starts[at:]],
                code.min(column + 1, tile.width - 1),
            )
            best.value, chosen.value = 0, k + 1
            for i in code.range(k + 1, m):
                factor = panel[i, column] * inverse if pivot.im else panel[i, column] / pivot
                new = [x[i, j].minus_product(factor, y) for j, y in zip(tile.starts[at:], row)]
                new[0] = is_later.choose(new[0], is_own.choose(factor, x[i, start]))
                for j, value in zip(tile.starts[at:], new):
                    x[i, j] = value
                consider(i, following)
