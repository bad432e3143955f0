"""Element types."""

import copy
import pickle

from tensorweld.ir.types import DTYPES


def test_a_type_keeps_its_identity_through_a_pickle_and_a_copy():
    for dtype in DTYPES.values():
        assert pickle.loads(pickle.dumps(dtype)) is dtype
        assert copy.deepcopy(dtype) is dtype
