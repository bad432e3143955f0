import random

import pytest

from support.movement import Movements
from support.rewriting import assert_evaluate_alike, region_of
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import F32, I32
from tensorweld.rewrites.costs import cost_of
from tensorweld.rewrites.driver import rewrite
from tensorweld.rewrites.report import Report
from tensorweld.rewrites.selection import select_rules

FAMILIES = ("movement", "views", "folding")


@pytest.mark.parametrize("native", [False, True])
def test_random_programs_settle_keep_their_bits_and_do_no_more_work(native):
    rules = [r for r in select_rules()[0] if r.apply.__module__.split(".")[2] in FAMILIES]
    for seed in range(native, 400, 2):
        rng, report = random.Random(seed), Report()
        before = region_of(Movements(rng, rng.choice([F32, I32])).grow(rng.randint(2, 9)))
        after = rewrite(before, rules, Numerics.STRICT, native, report)
        assert not report.unfinished, seed
        assert cost_of(after.nodes).work <= cost_of(before.nodes).work, seed
        assert_evaluate_alike(before, after)
