"""`dataclass` for the modules that every compile loads, where the usual one took a tenth of it.

That one generates and compiles six methods for each class as it is defined. Here five are generic,
and `__init__` is compiled when the first instance is made. It knows neither slots nor keyword-only
fields. The classes are real dataclasses, for `replace`, `fields` and `match`.
"""

import dataclasses
import operator
from typing import TYPE_CHECKING, Any, NoReturn

__all__ = ["dataclass"]


def _define(cls: Any, frozen: bool, eq: bool, has_repr: bool) -> Any:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or else one is made from its signature
    is_derived = dataclasses.is_dataclass(cls.__base__)
    dataclasses.dataclass(cls, init=False, repr=False, eq=False, frozen=frozen and is_derived)
    cls.__dataclass_params__.frozen = frozen  # A subclass must agree with it.

    def first_init(self: Any, /, *arguments: Any, **named: Any) -> None:
        cls.__init__ = init = _compile_init(cls, frozen)
        init(self, *arguments, **named)

    methods: dict[str, Any] = {"__init__": first_init} | ({"__repr__": _repr} if has_repr else {})
    if frozen:
        methods |= {"__setattr__": _refuse, "__delattr__": _refuse}
    if eq:
        key = operator.attrgetter(
            "__class__", *(x.name for x in dataclasses.fields(cls) if x.compare)
        )
        methods["__eq__"] = lambda x, y: key(x) == key(y) if type(x) is type(y) else NotImplemented
        methods["__hash__"] = (lambda x: hash(key(x))) if frozen else None
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    return cls


def _compile_init(cls: Any, frozen: bool) -> Any:
    scope: dict[str, Any] = {"MISSING": dataclasses.MISSING}
    params, lines = ["self"], ["_own = self.__dict__" if frozen else "pass"]
    for field in dataclasses.fields(cls):
        name = value = field.name
        scope[f"_{name}_default"], scope[f"_{name}_factory"] = field.default, field.default_factory
        if has_factory := field.default_factory is not dataclasses.MISSING:
            value = f"_{name}_factory() if {name} is MISSING else {name}"
        is_optional = has_factory or field.default is not dataclasses.MISSING
        params.append(f"{name}=_{name}_default" if is_optional else name)
        lines.append(f"_own[{name!r}] = {value}" if frozen else f"self.{name} = {value}")
    lines += ["self.__post_init__()"] if hasattr(cls, "__post_init__") else []
    exec(f"def __init__({', '.join(params)}): {'; '.join(lines)}", scope)
    scope["__init__"].__qualname__ = f"{cls.__qualname__}.__init__"
    return scope["__init__"]


def _repr(self: Any) -> str:
    shown = (f"{x.name}={getattr(self, x.name)!r}" for x in dataclasses.fields(self) if x.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: Any, name: str, *value: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")


if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls=None, /, *, frozen=False, eq=True, repr=True):
        def define(cls):
            return _define(cls, frozen, eq, repr)

        return define if cls is None else define(cls)
