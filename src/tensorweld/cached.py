"""`cached_property` without the lock that Python 3.11's has.

That lock is one for all instances. Threads would wait for each other's compiles, and a child that
is forked while another thread holds it would wait for ever.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            # This replaces what an override's call of `super()` has stored.
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value
