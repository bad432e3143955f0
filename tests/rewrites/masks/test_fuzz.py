"""Random masks, gathers and scatters keep their bits under all the rules together."""

import warnings

import pytest

from support.masks import MaskPrograms
from support.rewriting import assert_evaluate_alike, region_of
from tensorweld.ir.numerics import Numerics
from tensorweld.rewrites.driver import rewrite
from tensorweld.rewrites.indexing import affine, algebra, layouts, live_lanes
from tensorweld.rewrites.masks import boxes, ranges
from tensorweld.rewrites.report import Report
from tensorweld.rewrites.selection import select_rules

(ALL_RULES,) = select_rules()
OWN_RULES = [r for r in ALL_RULES if r.apply.__module__.split(".")[2] in ("masks", "indexing")]


def check(seed, report=None):
    """Half the programs meet only these families, so that folding does not hide their rules."""
    before = region_of(MaskPrograms(seed).program())
    rules = OWN_RULES if seed % 2 else ALL_RULES
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error")
        if seed % 3 == 0:
            for module in (affine, algebra, boxes, ranges, layouts, live_lanes):
                patch.setattr(module, "HEAVY", 4)
            patch.setattr(affine, "_FEWEST_CUT", 4)
        after = rewrite(before, rules, Numerics.STRICT, seed % 5 == 0, report or Report())
    assert_evaluate_alike(before, after)
    return before, after


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_rewriting_keeps_results(first):
    for seed in range(first, first + 100):
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
