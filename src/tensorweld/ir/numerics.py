"""How far a transformation may depart from the program's floating-point arithmetic."""

from enum import StrEnum


class Numerics(StrEnum):
    STRICT = "strict"
    DEFAULT = "default"
    FAST = "fast"

    @property
    def reorders(self) -> bool:
        """Whether the terms of a sum may be reordered and a multiply contracted into an add."""
        return self is not Numerics.STRICT

    def permits(self, needed: "Numerics") -> bool:
        return self is needed or self is Numerics.FAST or needed is Numerics.STRICT
