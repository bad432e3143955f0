"""Rules and lowerings are imported on demand."""

from support.native_programs import run_script
from tensorweld.legalize.driver import LOWERINGS
from tensorweld.legalize.lowering import AFTER_SPLITTING, BEFORE_SPLITTING
from tensorweld.rewrites.rule import BUILT_IN, registered_rules


def test_each_rule_is_imported_for_every_op_that_it_may_fire_on():
    for rule in registered_rules().values():
        if not (rule.is_built_in and rule.default):
            continue
        if triggers := BUILT_IN.triggers().get(rule.apply.__module__):
            for op in rule.ops:
                for operands in [[kind] for kind in rule.trigger.fed_by] or [[]]:
                    assert any(x.matches(op, operands) for x in triggers), (rule.name, op)
        else:  # Tables of identities share one function, and are imported for any op.
            assert rule.apply.__module__.endswith("identities"), rule.name


def test_each_lowering_is_imported_for_its_op():
    LOWERINGS.load_all()
    for op, lowering in [*BEFORE_SPLITTING.items(), *AFTER_SPLITTING.items()]:
        assert any(x.matches(op, ()) for x in LOWERINGS.triggers()[lowering.__module__]), op


def test_a_program_without_loops_or_gathers_imports_none_of_their_rules():
    script = """
        import sys
        from tensorweld.ir import ops
        from tensorweld.ir.module import Graph
        from tensorweld.ir.region import Region, parameters
        from tensorweld.ir.types import F32, TensorType
        from tensorweld.rewrites import optimize_graph

        (x,) = parameters([TensorType((3,), F32)])
        print(optimize_graph(Graph(Region((x,), (ops.Neg(ops.Neg(x)),)))).main.results[0] is x)
        print([name for name in sys.modules if ".rewrites.control" in name or "live_lanes" in name])
    """
    assert run_script(script).split() == ["True", "[]"]
