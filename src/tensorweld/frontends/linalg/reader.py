"""Reads functions, regions and ops. `formats.py` has each op's custom syntax."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xdsl.utils.exceptions import DiagnosticException
from xdsl.utils.exceptions import ParseError as SyntaxProblem

from tensorweld.errors import LimitError, ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.linalg import symbols
from tensorweld.frontends.linalg.attributes import AttributeReader
from tensorweld.frontends.linalg.syntax import (
    NEXT_OPERAND,
    LinalgBlock,
    Operation,
    Source,
    SsaValue,
    Type,
)

Format = Callable[["Reader", Operation], Sequence[Type]]
"""Reads what follows an op's name into the op, and returns the types of its results."""

TERMINATORS = (
    "func.return", "linalg.yield", "scf.yield", "scf.condition", "tensor.yield", "tm_tensor.yield",
    "iree_linalg_ext.yield",
)  # fmt: skip
_SYNONYMS = {
    "module": "builtin.module",
    "return": "func.return",
    "call": "func.call",
    "flow.tensor.constant": "arith.constant",
    "util.unfoldable_constant": "arith.constant",
    "util.initializer.return": "func.return",
    **{f"{own}.{op}": f"func.{op}" for own in ("util", "ml_program") for op in ("func", "return")},
    "util.call": "func.call",
    "ml_program.global": "util.global",
    "ml_program.global_load": "util.global.load",
    "ml_program.global_load_const": "util.global.load",
    "ml_program.global_store": "util.global.store",
}


def read(text: str, file: str, formats: Mapping[str, Format]) -> Source:
    """Ops that have no format are refused, in generic syntax too."""
    reader = None
    try:
        reader = Reader(text, file, formats)
        return reader.source()
    except SyntaxProblem as error:
        raise (reader.as_error(error) if reader else ParseError(f"{file}:1: {error.msg}")) from None
    except RecursionError:
        raise LimitError(f"{file}: the text is nested too deep") from None
    except (DiagnosticException, ValueError, TypeError, OverflowError, AssertionError) as error:
        raise ParseError(f"{reader.location() if reader else file}: {error}") from None


class Reader(AttributeReader):
    def __init__(self, text: str, file: str, formats: Mapping[str, Format]) -> None:
        super().__init__(text, file)
        self._formats = formats
        self._names: dict[str, Sequence[SsaValue]] = {}
        self._scopes: list[list[str]] = [[]]
        self._scopes_outside = 1
        self._op_count = 0
        self._in_module = True

    def source(self) -> Source:
        pending = []
        while self.token:
            if self.token[0] in "#!":
                alias = self.take()
                self.skip("=")
                self.attribute_aliases[alias] = self.parse_attribute()
            else:
                pending.append(self._definition())
        return symbols.collect(self.file, pending)

    def _definition(self) -> Operation:
        """An op of a module. One that cannot be read is skipped, and is an error only if needed."""
        start, depth, text = self.pos, len(self._scopes), self.lexer.input.content
        is_module = self.token in ("module", "builtin.module", '"builtin.module"')
        try:
            return self._operation()
        except (UnsupportedError, SyntaxProblem) as problem:
            if not (end := symbols.end_of_op(text, start)) or end == start or is_module:
                raise
            error = self.as_error(problem) if isinstance(problem, SyntaxProblem) else problem
        while len(self._scopes) > depth:
            self._close_scope()
        self._in_module = True
        self._resume_from(end)
        return symbols.unreadable(
            Operation(symbols.UNREADABLE, self.location(start)), text[start:end], error
        )

    def as_error(self, problem: SyntaxProblem) -> ParseError:
        return ParseError(f"{self.location(problem.span.start)}: {problem.msg}")

    def operand(self) -> SsaValue:
        place, text = self.pos, self.label()
        number = self.take()[1:] if self.token[:1] == "#" and self.token[1:].isdigit() else "0"
        if int(number) >= len(self._names.get(text, ())):
            self.raise_error(f"{text}{f'#{number}' * (number != '0')} is not defined", place)
        return self._names[text][int(number)]

    def operands(self) -> list[SsaValue]:
        """Any number, between commas."""
        return self.listed("", self.operand) if self.token.startswith("%") else []

    def label(self) -> str:
        if not self.token.startswith("%"):
            self.raise_error(f"expected a value, not {self.token[:40] or 'the end'}")
        return self.take()

    def parameter(self) -> SsaValue:
        text = self.label()
        self.skip(":")
        name = SsaValue(self.type(), text)
        self.parse_optional_location()
        return name

    def mixed_values(self, op: Operation, opener: str = "[") -> tuple[int, ...]:
        """A list of numbers and values. The values join the op's operands."""

        def item() -> int:
            if not self.token.startswith("%"):
                return self.parse_integer()
            op.operands.append(self.operand())
            return NEXT_OPERAND

        return tuple(self.listed(opener, item))

    def types(self) -> list[Type]:
        return self.listed("(" if self.token == "(" else "", self.type)

    def arrow(self) -> list[Type]:
        if not self.accept("->"):
            return []
        return self.listed("(", self.type) if self.token == "(" else [self.type()]

    def check(self, names: Sequence[SsaValue], types: Sequence[Type]) -> None:
        if len(names) != len(types):
            self.raise_error(f"there are {len(types)} types for {len(names)} values")
        for name, type_ in zip(names, types):
            if name.type != type_:
                self.raise_error(f"{name.text} is {name.type}, but is used as {type_}")

    def typed_operands(self) -> list[SsaValue]:
        if names := self.operands():
            self.skip(":")
            self.check(names, self.listed("", self.type))
        return names

    def signature(self, op: Operation) -> list[Type]:
        """`: (operand types) -> result types`."""
        self.skip(":")
        self.check(op.operands, self.listed("(", self.type))
        return self.arrow()

    def region(self, params: Sequence[SsaValue] = ()) -> LinalgBlock:
        start = self.pos
        self.skip("{")
        limits.allow_nesting(len(self._scopes) - self._scopes_outside, self.location())
        self._scopes.append([])
        if self.token.startswith("^"):
            self.take()
            params = self.listed("(", self.parameter) if self.token == "(" else params
            self.skip(":")
        for param in params:
            self._define(param.text, [param], start)
        block = LinalgBlock(list(params), [], [])
        while not self.accept("}"):
            if self.token.startswith("^"):
                raise UnsupportedError(f"{self.location()}: a region must have only one block")
            if (
                op := self._definition() if self._in_module else self._operation()
            ).name in TERMINATORS:
                block.results = op.operands
                self.skip("}")
                break
            block.ops.append(op)
        self._close_scope()
        return block

    def _close_scope(self) -> None:
        for text in self._scopes.pop():
            del self._names[text]

    def _define(self, text: str, names: Sequence[SsaValue], place: int) -> None:
        if self._names.setdefault(text, names) is not names:
            self.raise_error(f"{text} is defined twice", place)
        self._scopes[-1].append(text)
        for name in names:
            name.text = text

    def _result_group(self) -> tuple[str, int]:
        return self.label(), self.parse_integer() if self.accept(":") else 1

    def _operation(self) -> Operation:
        start, groups = self.pos, []
        if self.token.startswith("%"):
            groups = self.listed("", self._result_group)
            self.skip("=")
        place, quoted = self.location(), self.parse_optional_str_literal()
        name = quoted or self.parse_identifier(context_msg=" as the name of an op")
        op = Operation(_SYNONYMS.get(name, name), place)
        if op.name not in self._formats:
            raise UnsupportedError(f"{place}: {op.name[:80]} is not supported")
        if op.name == "func.func":
            self._scopes_outside = len(self._scopes)
        self._op_count += op.name not in (*TERMINATORS, "func.func", "builtin.module")
        limits.check_op_count(self._op_count, place)
        was_in_module, self._in_module = self._in_module, op.name == "builtin.module"
        types = self._generic(op) if quoted else self._formats[op.name](self, op)
        self._in_module = was_in_module
        op.results = [SsaValue(type_) for type_ in types]
        self.parse_optional_location()
        if groups and (bound := sum(count for _, count in groups)) != len(types):
            self.raise_error(f"{op.name} has {len(types)} results, not {bound}", start)
        taken = 0
        for text, count in groups:
            self._define(text, op.results[taken : taken + count], start)
            taken += count
        return op

    def _generic(self, op: Operation) -> list[Type]:
        op.operands = self.listed("(", self.operand)
        if self.accept("<"):
            op.attributes |= self.dictionary()
            self.skip(">")
        if self.token == "(":
            op.regions = self.listed("(", self.region)
        op.attributes |= self.dictionary()
        return self.signature(op)
