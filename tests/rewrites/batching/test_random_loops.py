"""Random loops, optimized, against the originals on the interpreter."""

import random

import numpy as np
import pytest

from support.loops import random_program
from support.well_formed import verify_region
from tensorweld.ir.numerics import Numerics
from tensorweld.rewrites.driver import rewrite
from tensorweld.rewrites.report import Report
from tensorweld.rewrites.rule import registered_rules

pytestmark = pytest.mark.filterwarnings("error::tensorweld.rewrites.report.RewriteWarning")
FISSION = "greedy_while_loop_batch_fission"


@pytest.mark.parametrize(("share", "native"), [(1, False), (1, True), (0.6, False), (0.6, True)])
def test_any_selection_of_rules_keeps_the_results(share, native):
    report, defaults = Report(), [rule for rule in registered_rules().values() if rule.default]
    for seed in range(80):
        region, inputs = random_program(seed)
        rng = random.Random(seed)
        rules = [rule for rule in defaults if rng.random() < share or rule.name == FISSION]
        optimized = rewrite(region, rules, Numerics.STRICT, native, report)
        verify_region(optimized)
        for got, wanted in zip(optimized.evaluate(*inputs), region.evaluate(*inputs)):
            np.testing.assert_array_equal(got, wanted, f"random_program({seed})")
    assert report.counts[FISSION] > 10
