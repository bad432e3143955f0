"""`dataclasses.replace` for the kernel IR's records, on which it took a twentieth of a compile.

This one does not call `__init__`, so it is only for records that have no `__post_init__`.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["replace"]

if TYPE_CHECKING:
    from dataclasses import replace
else:

    def replace(record: Any, /, **changes: Any) -> Any:
        new, old = object.__new__(type(record)), record.__dict__
        new.__dict__.update({name: old[name] for name in record.__dataclass_fields__}, **changes)
        return new
