"""Translates a small subset of Python to LLVM.

Every value is a signed 64-bit word. One that is a pointer also has a ctypes type, taken from a
parameter's annotation, a field's declaration or `view`; that gives `.field` and `[index]` their
meaning. Every load acquires and every store releases. Global names are resolved once: integers
are constants, Python functions are translated in turn, and those of `libc` are linked. Division
truncates, and `and`, `or` and `not` give 0 or 1.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import inspect
import itertools
from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from tensorweld.ir.machine import Machine
from tensorweld.runtime.native import primitives
from tensorweld.runtime.native.primitives import Intrinsic, Variable

_ARITHMETIC: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem",
    ast.LShift: "shl", ast.RShift: "ashr", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
}  # fmt: skip
_COMPARISONS: dict[type, str] = {
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge",
}  # fmt: skip


def translate(functions: Sequence[Callable[..., object]], cpu: Machine) -> str:
    module = _Module(cpu, functions)
    for function in functions:
        module.symbol(function)
    return "\n".join(module.definitions.values())


class _Module:
    def __init__(self, cpu: Machine, exported: Sequence[object]) -> None:
        self.cpu = cpu
        self.exported = exported
        self.definitions: dict[object, str] = {}

    def symbol(self, function: Any) -> str:
        """The LLVM name of a function, which is defined on first use."""
        name = function.name if isinstance(function, Intrinsic) else function.__name__
        key = function if isinstance(function, FunctionType) else name
        if key not in self.definitions:
            self.definitions[key] = f"declare i64 @{name}(...)"
            if isinstance(function, Intrinsic):
                self.definitions[key] = function.definition(self.cpu)
            elif isinstance(function, FunctionType):
                self.definitions[key] = _Function(self, function).definition()
        return f"@{name}"

    def variable(self, variable: Variable) -> str:
        contents = f"[{ctypes.sizeof(variable.record)} x i8] zeroinitializer"
        self.definitions[variable] = f"@{variable.name} = global {contents}, align 128"
        return f"@{variable.name}"


@cache
def _syntax(module: ModuleType) -> dict[str, ast.FunctionDef]:
    body = ast.parse(inspect.getsource(module)).body
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef)}


class _Word(NamedTuple):
    operand: str
    pointee: Any = None


def _element(ctype: Any) -> Any:
    """What a pointer to `ctype` points to: arrays decay, as in C."""
    return ctype._type_ if issubclass(ctype, ctypes.Array) else ctype


class _Function:
    def __init__(self, module: _Module, function: FunctionType) -> None:
        self.module = module
        self.function = function
        self.lines: list[str] = []
        self.variables: dict[str, Any] = {}
        self.loop_exits: list[str] = []
        self.numbers = itertools.count()

    def definition(self) -> str:
        source = inspect.getmodule(self.function)
        assert source is not None
        syntax = _syntax(source)[self.function.__name__]
        for param in syntax.args.args:
            assert param.annotation is not None
            self.bind(param.arg, _Word(f"%{param.arg}.in", _element(self.static(param.annotation))))
        self.block(syntax.body)
        params = ", ".join(f"i64 %{param.arg}.in" for param in syntax.args.args)
        linkage = "" if self.function in self.module.exported else "internal "
        header = f"define {linkage}i64 @{syntax.name}({params}) nounwind {{"
        slots = [f"%{name} = alloca i64" for name in self.variables]
        return "\n".join([header, *slots, *self.lines, "ret i64 0", "}"])

    # Statements

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.value(value))
            case ast.AugAssign(target, operator, value):
                self.assign(target, self.value(ast.BinOp(target, operator, value)))
            case ast.Return(value):
                self.leave(f"ret i64 {self.value(value).operand if value else 0}")
            case ast.Break():
                self.leave(f"br label %{self.loop_exits[-1]}")
            case ast.If(test, then, otherwise):
                self.choose(test, lambda: self.block(then), lambda: self.block(otherwise))
            case ast.While(test, body, []):
                self.loop(test, body)
            case ast.For(ast.Name() as index, ast.Call(ast.Name("range"), [stop]), body, []):
                self.assign(index, _Word("0"))
                step = ast.AugAssign(index, ast.Add(), ast.Constant(1))
                self.loop(ast.Compare(index, [ast.Lt()], [stop]), [*body, step])
            case _:
                raise self.outside_subset(node)

    def choose(
        self, test: ast.expr, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        yes, no, after = self.label(), self.label(), self.label()
        self.branch(test, yes, no)
        for label, arm in ((yes, then), (no, otherwise)):
            self.lines.append(f"{label}:")
            arm()
            self.lines.append(f"br label %{after}")
        self.lines.append(f"{after}:")

    def loop(self, test: ast.expr, body: Sequence[ast.stmt]) -> None:
        head, first, after = self.label(), self.label(), self.label()
        self.lines += [f"br label %{head}", f"{head}:"]
        self.branch(test, first, after)
        self.lines.append(f"{first}:")
        self.loop_exits.append(after)
        self.block(body)
        self.lines += [f"br label %{head}", f"{self.loop_exits.pop()}:"]

    def branch(self, test: ast.expr, yes: str, no: str) -> None:
        truth = self.emit(f"icmp ne i64 {self.value(test).operand}, 0")
        self.lines.append(f"br i1 {truth}, label %{yes}, label %{no}")

    def leave(self, terminator: str) -> None:
        self.lines += [terminator, f"{self.label()}:"]

    def bind(self, name: str, word: _Word) -> None:
        self.variables.setdefault(name, word.pointee)
        self.lines.append(f"store i64 {word.operand}, ptr %{name}")

    def assign(self, target: ast.expr, word: _Word) -> None:
        if isinstance(target, ast.Name):
            return self.bind(target.id, word)
        address, ctype = self.place(target)
        size = ctypes.sizeof(ctype)
        stored = (
            word.operand if size == 8 else self.emit(f"trunc i64 {word.operand} to i{8 * size}")
        )
        pointer = self.emit(f"inttoptr i64 {address} to ptr")
        self.lines.append(f"store atomic i{8 * size} {stored}, ptr {pointer} release, align {size}")

    # Expressions

    def value(self, node: ast.expr) -> _Word:
        match node, self.static(node):
            case _, int(number):
                return _Word(str(int(number)))
            case _, FunctionType() as function:
                return _Word(self.emit(f"ptrtoint ptr {self.module.symbol(function)} to i64"))
            case _, Variable() as variable:
                address = self.emit(f"ptrtoint ptr {self.module.variable(variable)} to i64")
                return _Word(address, variable.record)
            case ast.Name(name), None:
                return _Word(self.emit(f"load i64, ptr %{name}"), self.variables[name])
            case ast.Attribute() | ast.Subscript(), None:
                return self.load(self.place(node))
            case ast.Call(callee, arguments, []), _:
                return self.call(callee, arguments)
            case ast.BinOp(left, operator, right), _:
                return _Word(self.binary(_ARITHMETIC[type(operator)], left, right))
            case ast.Compare(left, [operator], [right]), _:
                truth = self.binary(f"icmp {_COMPARISONS[type(operator)]}", left, right)
                return _Word(self.emit(f"zext i1 {truth} to i64"))
            case ast.UnaryOp(ast.USub(), operand), _:
                return _Word(self.binary("sub", ast.Constant(0), operand))
            case ast.UnaryOp(ast.Not(), operand), _:
                return self.select(operand, ast.Constant(0), ast.Constant(1))
            case ast.IfExp(test, then, otherwise), _:
                return self.select(test, then, otherwise)
            case ast.BoolOp(operator, operands), _:
                is_and = isinstance(operator, ast.And)
                if not operands:
                    return _Word(str(int(is_and)))
                arms = [ast.BoolOp(operator, operands[1:]), ast.Constant(not is_and)]
                return self.select(operands[0], *(arms if is_and else arms[::-1]))
        raise self.outside_subset(node)

    def binary(self, instruction: str, left: ast.expr, right: ast.expr) -> str:
        return self.emit(
            f"{instruction} i64 {self.value(left).operand}, {self.value(right).operand}"
        )

    def select(self, test: ast.expr, then: ast.expr, otherwise: ast.expr) -> _Word:
        result = ast.Name(self.label())
        self.choose(
            test,
            lambda: self.assign(result, self.value(then)),
            lambda: self.assign(result, self.value(otherwise)),
        )
        return self.value(result)

    def call(self, callee: ast.expr, arguments: Sequence[ast.expr]) -> _Word:
        function = self.static(callee)
        if function is primitives.ref:
            return self.place(arguments[0])
        if function is primitives.view:
            return _Word(self.value(arguments[1]).operand, _element(self.static(arguments[0])))
        if function is primitives.stack:
            ctype = self.static(arguments[0])
            count = self.value(arguments[1]).operand if arguments[1:] else 1
            memory = self.emit(f"alloca [{ctypes.sizeof(ctype)} x i8], i64 {count}, align 16")
            return _Word(self.emit(f"ptrtoint ptr {memory} to i64"), ctype)
        if function is None:
            target = self.emit(f"inttoptr i64 {self.value(callee).operand} to ptr")
        else:
            is_builtin = inspect.isbuiltin(function)
            target = self.module.symbol(primitives.BUILTINS[function] if is_builtin else function)
        words = ", ".join(f"i64 {self.value(argument).operand}" for argument in arguments)
        return _Word(self.emit(f"call i64 {target}({words})"))

    def place(self, node: ast.expr) -> _Word:
        """The address and the type of a field or an element."""
        match node:
            case ast.Attribute(owner, field):
                base, record = self.value(owner)
                ctype, offset = dict(record._fields_)[field], getattr(record, field).offset
            case ast.Subscript(owner, index):
                base, ctype = self.value(owner)
                offset = self.binary("mul", index, ast.Constant(ctypes.sizeof(ctype)))
            case _:
                raise self.outside_subset(node)
        return _Word(self.emit(f"add i64 {base}, {offset}"), ctype)

    def load(self, place: _Word) -> _Word:
        address, ctype = place
        if issubclass(ctype, ctypes.Structure | ctypes.Array):
            return _Word(address, _element(ctype))
        size = ctypes.sizeof(ctype)
        pointer = self.emit(f"inttoptr i64 {address} to ptr")
        loaded = self.emit(f"load atomic i{8 * size}, ptr {pointer} acquire, align {size}")
        word = loaded if size == 8 else self.emit(f"sext i{8 * size} {loaded} to i64")
        return _Word(word, ctype._type_ if issubclass(ctype, ctypes._Pointer) else None)

    def static(self, node: ast.expr) -> Any:
        """The object that a literal or a dotted global name stands for, else None."""
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name) if name not in self.variables:
                scope = self.function.__globals__
                return scope[name] if name in scope else getattr(builtins, name)
            case ast.Attribute(owner, name):
                found = self.static(owner)
                return None if isinstance(found, Variable | None) else getattr(found, name)
        return None

    def emit(self, instruction: str) -> str:
        name = f"%{self.label()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def label(self) -> str:
        return f"t.{next(self.numbers)}"

    def outside_subset(self, node: ast.AST) -> SyntaxError:
        return SyntaxError(f"{self.function.__name__}: {ast.unparse(node)} cannot be native code")
