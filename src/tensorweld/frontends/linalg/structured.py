"""The `linalg` ops. Each is indexing maps and a scalar body, from which a loop nest is made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap

from tensorweld.frontends.linalg import arithmetic, named, nests, sparse
from tensorweld.frontends.linalg.importer import Importer, Item, all_of, handles
from tensorweld.frontends.linalg.nests import LoopNest, Output
from tensorweld.frontends.linalg.sparse import Sparse
from tensorweld.frontends.linalg.syntax import LinalgBlock, Operation, shape_error, unsupported
from tensorweld.frontends.linalg.vectorization import IterationSpace, element, new_loops
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.shape import are_axes, other_axes
from tensorweld.ir.region import parameters
from tensorweld.ir.types import BOOL, TensorType, scalar_type

Body = Callable[..., Sequence[Value]]


def _loops(maps: Sequence[AffineMap], operands: Sequence[Item]) -> dict[Value, int]:
    """Each loop takes its extent from the axes that it alone indexes."""
    if len(maps) != len(operands) or len({(m.num_dims, m.num_symbols) for m in maps}) != 1:
        raise ValueError(f"it needs {len(operands)} indexing maps over the same loops")
    if maps[0].num_symbols:
        raise ValueError("an indexing map cannot have symbols")
    extents: dict[int, int] = {}
    for at, (mapping, operand) in enumerate(zip(maps, operands)):
        if len(mapping.results) != len(operand.shape):
            raise shape_error(f"the map {mapping} does not index operand {at}, a {operand.type}")
        for x, extent in zip(mapping.results, operand.shape):
            if isinstance(x, AffineDimExpr) and extents.setdefault(x.position, extent) != extent:
                earlier = f"has {extents[x.position]} trips by an earlier one"
                raise shape_error(
                    f"operand {at} is {operand.type}, but loop {x.position} {earlier}"
                )
    if missing := set(range(maps[0].num_dims)) - extents.keys():
        raise ValueError(f"no operand gives the extent of loop {min(missing)}")
    return new_loops(extents[loop] for loop in range(len(extents)))


def _check_bounds(
    space: IterationSpace, positions: Sequence[Value], operand: Item, at: int
) -> None:
    for axis, (position, extent) in enumerate(zip(positions, operand.shape)):
        if (form := space.linear(position)) and form.start is not None:
            low, high = (form.start + end for end in space.reach(form))
        else:
            table = space.table(position, space.axes_of([position]))
            assert table is not None
            low, high = table.min(), table.max()
        if low < 0 or high >= extent:
            reach = f"from {low} to {high} along axis {axis}"
            raise shape_error(f"operand {at} is {operand.type}, but its map goes {reach}")


def structured(
    importer: Importer,
    op: Operation,
    operands: Sequence[Item],
    maps: Sequence[AffineMap],
    body: Body,
) -> Sequence[Item]:
    count = len(operands) - len(op.results)
    if any(turned := [isinstance(x, Sparse) and x.by_columns for x in operands]):
        _loops(maps, operands)
        operands = [
            x.transposed if isinstance(x, Sparse) and t else x for x, t in zip(operands, turned)
        ]
        maps = [AffineMap(m.num_dims, 0, m.results[::-1]) if t else m for m, t in zip(maps, turned)]
        made = zip(structured(importer, op, operands, maps, body), turned[count:])
        return [x.transposed if isinstance(x, Sparse) and t else x for x, t in made]
    ins, outs, loops = operands[:count], operands[count:], _loops(maps, operands)
    if not all(loops.values()):
        return outs
    places = [arithmetic.apply_map(mapping, list(loops)) for mapping in maps]
    space = IterationSpace(loops)
    for at, operand in enumerate(operands):
        _check_bounds(space, places[at], operand, at)
    scalars: list[Value] = list(parameters(scalar_type(x.type.dtype) for x in operands))
    reads = []
    for at, operand in enumerate(ins):
        if isinstance(operand, Sparse):
            reads.append(sparse.Read(scalars[at], operand, places[at]))
        else:
            scalars[at] = element(operand, places[at])
    news, checks = importer.in_region(_inside, importer, loops, lambda: body(*scalars))
    if [new.type for new in news] != [old.type for old in scalars[count:]]:
        raise shape_error(f"{op.name} must yield one element for each of its outs")
    tensors = [x.values if isinstance(x, Sparse) else x for x in outs]
    nest = LoopNest(loops, list(map(Output, tensors, places[count:], scalars[count:], news)))
    if not any(isinstance(operand, Sparse) for operand in operands):
        return _lower(importer, nest, checks)
    if checks:
        raise unsupported(f"cf.assert in a {op.name} on sparse tensors")
    results: list[Item] = []
    for out, output in zip(outs, nest.outputs):
        if output.new in nest.dependents([x.old for x in nest.outputs if x is not output])[0]:
            raise unsupported(
                f"{op.name} on sparse tensors, with results that depend on each other,"
            )
        part = LoopNest(loops, [output])
        if isinstance(out, Sparse):
            results.append(sparse.sparse_result(part, reads, out, importer.sizes))
        else:
            results.append(sparse.dense_result(part, reads, importer.sizes))
    return results


def _inside(importer: Importer, loops: Iterable[Value], body: Body) -> Sequence[Value]:
    outer, importer.loops = importer.loops, list(loops)
    try:
        return body()
    finally:
        importer.loops = outer


def _lower(importer: Importer, nest: LoopNest, checks: Sequence[Value]) -> Sequence[Value]:
    """The body's checks are one more output, with an element for each point."""
    if not checks:
        return nests.lower(nest, importer.sizes, importer.keeps_order)
    (old,), shape = parameters([scalar_type(BOOL)]), tuple(nest.loops.values())
    output = Output(ops.Undefined(TensorType(shape, BOOL)), tuple(nest.loops), old, all_of(checks))
    *results, passed = _lower(importer, LoopNest(nest.loops, [*nest.outputs, output]), ())
    importer.checks.append(ops.reduce(ops.And, passed, range(passed.rank)))
    return results


def generate(importer: Importer, type_: TensorType, block: LinalgBlock) -> Value:
    """A tensor whose elements the block computes from their positions."""
    loops, (old,) = new_loops(type_.shape), parameters([scalar_type(type_.dtype)])
    (new,), checks = importer.in_region(importer.run, block, list(loops))
    output = Output(ops.Undefined(type_), tuple(loops), old, new)
    return _lower(importer, LoopNest(loops, [output]), checks)[0]


def projection(rank: int, axes: Iterable[int]) -> AffineMap:
    return AffineMap(rank, 0, tuple(map(AffineExpr.dimension, axes)))


def _without(op: Operation, rank: int) -> AffineMap:
    if not are_axes(op["dimensions"], rank):
        raise shape_error(f"{list(op['dimensions'])} are not dimensions of a tensor of rank {rank}")
    return projection(rank, other_axes(rank, op["dimensions"]))


@handles("linalg.index")
def _index(importer: Importer, op: Operation) -> Value:
    if not 0 <= op["dim"] < len(importer.loops):
        raise ValueError(f"there is no loop {op['dim']} around it")
    return importer.loops[int(op["dim"])]


@handles("linalg.generic", "linalg.map", "linalg.reduce", sparse=True)
def _with_region(importer: Importer, op: Operation, *operands: Item) -> Sequence[Item]:
    (block,), rank, outs = op.regions, len(operands[0].shape), len(op.results)
    maps = [projection(rank, range(rank))] * len(operands)
    if op.name == "linalg.generic":
        maps = op["indexing_maps"]
        if maps and len(op["iterator_types"]) != maps[0].num_dims:
            raise ValueError(f"it needs an iterator type for each of {maps[0].num_dims} loops")
    elif op.name == "linalg.reduce":
        maps[-outs:] = [_without(op, rank)] * outs
    omits_outs = op.name == "linalg.map" and len(block.params) < len(operands)

    def body(*scalars: Value) -> Sequence[Value]:
        return importer.run(block, scalars[:-1] if omits_outs else scalars)

    return structured(importer, op, operands, maps, body)


@handles("linalg.transpose", "linalg.broadcast", sparse=True)
def _view(importer: Importer, op: Operation, x: Item, out: Item) -> Sequence[Item]:
    rank = len(out.shape)
    if op.name == "linalg.broadcast":
        source = _without(op, rank)
    elif sorted(op["permutation"]) == list(range(rank)):
        source = projection(rank, map(op["permutation"].index, range(rank)))
    else:
        raise shape_error(f"{list(op['permutation'])} does not permute the axes of {out.type}")
    maps = source, projection(rank, range(rank))
    return structured(importer, op, (x, out), maps, lambda x, _: [x])


@handles("sparse_tensor.convert", sparse=True)
def _convert(importer: Importer, op: Operation, x: Item) -> Sequence[Item]:
    """One sparse format serves for all until the result is returned."""
    if op.results[0].type.is_sparse == isinstance(x, Sparse):
        return [x]
    if isinstance(x, Value):
        return [sparse.compressed(x, importer.sizes)]
    maps = [projection(2, range(2))] * 2
    return structured(importer, op, (x, ops.splat(0, x.type)), maps, lambda x, _: [x])


@handles(*named.OPS, sparse=True)
def _named(importer: Importer, op: Operation, *operands: Item) -> Sequence[Item]:
    maps, body = named.define(op, [len(x.shape) for x in operands])
    return structured(importer, op, operands, maps, lambda *xs: [importer.sizes.folded(body(*xs))])


@handles("linalg.softmax")
def _softmax(importer: Importer, op: Operation, x: Value, out: Value) -> Value:
    axis = op["dimension"]
    if x.type != out.type or not 0 <= axis < x.rank:
        raise shape_error(f"there is no softmax from {x.type} to {out.type} along axis {axis}")

    def along_axis(monoid: type[ops.Binary], terms: Value) -> Value:
        return ops.broadcast_over(ops.reduce(monoid, terms, [axis]), [axis], x)

    weights = ops.Exp(x - along_axis(ops.Max, x))
    return weights / along_axis(ops.Add, weights)
