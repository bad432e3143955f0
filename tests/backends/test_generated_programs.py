"""Native code against the interpreter, on generated programs."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import native
from support.programs import ALL_KINDS, programs

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)
CHECKED = st.sampled_from([True, True, False])
"""Checked code keeps no tensor in registers, so plain code must be run too."""
NARROWER = st.sampled_from([(), ("avx512f",), ("avx512f", "avx2")])


@SEEDED
@given(
    programs(max_extent=70, kinds=ALL_KINDS),
    st.sampled_from(["default", "strict"]),
    st.booleans(),
    CHECKED,
)
def test_native_code_agrees_with_the_interpreter(program, numerics, rewrites, checked):
    options = {"numerics": numerics, "rewrites": rewrites, "checked": checked}
    program.check(native.run(program.graph, program.inputs, **options))


@SEEDED
@given(programs(max_extent=20, kinds=ALL_KINDS), NARROWER, st.sets(st.integers(0, 7)), CHECKED)
def test_tiles_vector_widths_and_donation_change_no_result(program, missing, donated, checked):
    options = {
        "machine": native.small_machine(*missing),
        "donate": sorted(n for n in donated if n < len(program.inputs)),
        "threads": 3,
        "checked": checked,
    }
    with native.short_chains():
        program.check(native.run(program.graph, program.inputs, **options))
