"""Our `dataclass` behaves as the usual one does."""

import dataclasses
import pickle
from dataclasses import field

import pytest

from tensorweld.dataclass import dataclass


@dataclass(frozen=True)
class Point:
    x: int
    y: int = 2
    note: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Named(Point):
    name: str = "p"


@dataclass
class Bag:
    items: list = field(default_factory=list)

    def __post_init__(self):
        self.count = len(self.items)


def test_a_frozen_one_is_a_value():
    point = Point(1, note="a")
    assert point == Point(x=1, y=2) == pickle.loads(pickle.dumps(point))
    assert len({point, Point(1), Point(1, 3), Named(1)}) == 3
    assert repr(Named(1, name="q")) == "Named(x=1, y=2, name='q')"
    assert dataclasses.astuple(dataclasses.replace(point, y=5)) == (1, 5, "a")
    assert Point.__match_args__ == ("x", "y", "note")
    with pytest.raises(dataclasses.FrozenInstanceError):
        point.x = 3
    with pytest.raises(TypeError, match=r"Point.__init__.*'x'"):
        Point()


def test_a_mutable_one_has_its_own_defaults_and_no_hash():
    first, second = Bag(), Bag()
    first.items += [1]
    assert (second.items, Bag([1, 2]).count) == ([], 2)
    assert first == Bag([1]) != second
    with pytest.raises(TypeError, match="unhashable"):
        hash(first)
