"""Generated programs with dynamic axes equal their static forms, with the padding poisoned."""

import pytest

from support.programs_dynamic import compare


@pytest.mark.parametrize("first", range(0, 40, 5))
def test_dynamic_axes_change_no_result(first):
    assert sum(map(compare, range(first, first + 5))) >= 15
