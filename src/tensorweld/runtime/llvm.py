"""LLVM text to machine code, and machine code into this process."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import llvmlite
from llvmlite import binding

from tensorweld.cached import cached_property
from tensorweld.ir.machine import Machine
from tensorweld.runtime.abi import QUICKLY, NativeProgram
from tensorweld.runtime.cache import ObjectCache
from tensorweld.runtime.forks import no_fork
from tensorweld.runtime.host import available_cores, host_machine
from tensorweld.runtime.once import once
from tensorweld.version import __version__

# The generator vectorizes, unrolls and hoists for itself, so these only tidy up after it.
_PASSES = (
    "always_inliner",
    "global_dead_code_eliminate",
    "sroa",
    "instruction_combine",
    "simplify_cfg",
    "dead_code_elimination",
)
_CODEGEN_LEVEL = 2
_SWITCH_SECONDS = 1e-4
_LIBRARIES_IN_A_LINKER = 32
_library_numbers = itertools.count()


class Library:
    """Code linked into this process. It is unmapped when this object is dropped."""

    def __init__(self, code: str | Iterable[bytes], exports: Iterable[str]) -> None:
        """The code is LLVM text, or object files."""
        builder = binding.JITLibraryBuilder().add_current_process()
        for image in [compile_object(code)] if isinstance(code, str) else code:
            builder.add_object_img(image)
        for name in exports:
            builder.export_symbol(name)
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_IN_A_LINKER)
        self._tracker = builder.link(linker, f"tensorweld.{number}")
        self._drop = weakref.finalize(self, _unmap, self._tracker, linker)
        self._drop.atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])

    def pin(self) -> None:
        """Keep the code until the process ends, for threads that outlive the interpreter."""
        self._drop.detach()
        self._tracker.detach()  # LLVM's side of it keeps the linker


def _unmap(tracker: Any, linker: Any) -> None:
    with no_fork():
        tracker.close()


def assembly(text: str, cpu: Machine | None = None) -> str:
    """The machine code for any processor, as text."""
    with _optimized(text, cpu or host_machine()) as (machine, module):
        return str(machine.emit_assembly(module))


def compile_objects(
    program: NativeProgram, cpu: Machine | None = None, prefix: str = ""
) -> tuple[bytes, ...]:
    with CodeGenerator(cpu, prefix) as llvm:
        return llvm.objects_of(program)


class CodeGenerator:
    """Compiles modules on the other cores while this thread emits more, and then on all."""

    def __init__(self, cpu: Machine | None = None, prefix: str = "") -> None:
        objects = ObjectCache.default()  # Another thread would not see that this one is bisecting.
        self._compile = functools.partial(compile_object, objects=objects, cpu=cpu, prefix=prefix)
        self._jobs: dict[str, Future[bytes]] = {}
        self._exits = ExitStack()

    def __enter__(self) -> CodeGenerator:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @cached_property
    def _pool(self) -> ThreadPoolExecutor | None:
        if (cores := available_cores()) == 1:
            return None
        self._exits.enter_context(_quick_switches())
        pool = ThreadPoolExecutor(cores - 1, "tensorweld")
        self._exits.callback(pool.shutdown, cancel_futures=True)
        return pool

    def start(self, text: str) -> None:
        if text not in self._jobs and self._pool:
            with suppress(RuntimeError):  # no more threads, or the interpreter is ending
                self._jobs[text] = self._pool.submit(self._compile, text)

    def objects_of(self, program: NativeProgram) -> tuple[bytes, ...]:
        parts = program.partitions or (program.llvm,)
        for text in parts[:-1]:
            self.start(text)
        by_size = sorted(parts, key=len, reverse=True)
        waiting = (x for x in by_size if x not in self._jobs or self._jobs[x].cancel())
        done = {text: self._compile(text) for text in waiting}
        return tuple(done.get(text) or self._jobs[text].result() for text in parts)


@contextmanager
def _quick_switches() -> Iterator[None]:
    """A module takes some fifty calls of LLVM, after each of which its thread waits for the GIL."""
    if (usual := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        if usual > 2 * _SWITCH_SECONDS:
            sys.setswitchinterval(usual)


def compile_object(
    text: str,
    objects: ObjectCache | None = None,
    cpu: Machine | None = None,
    prefix: str = "",
) -> bytes:
    """The prefix goes before every function's name, so that several programs can be linked."""
    cpu, level = cpu or host_machine(), 0 if text.startswith(QUICKLY) else _CODEGEN_LEVEL
    compiler = (__version__, llvmlite.__version__, binding.llvm_version_info)
    recipe = (compiler, _PASSES, level, cpu.triple, cpu.name, cpu.feature_flags, prefix)
    key = hashlib.sha256(f"{recipe}\n{text}".encode()).hexdigest()
    objects = objects or ObjectCache.default()
    code = objects.get(key)
    if code is None:
        with _optimized(text, cpu, level) as (machine, module):
            for function in module.functions if prefix else ():
                if not function.name.startswith("llvm."):
                    function.name = prefix + function.name
            code = _emit_object(machine, module)
        objects.put(key, code)
    return code


def _emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object` without llvmlite's global lock: a private context needs none."""
    api = binding.ffi.lib
    emit = api.LLVMPY_TargetMachineEmitToMemory
    with binding.ffi.OutputString() as error:
        buffer = getattr(emit, "_cfn", emit)(machine, module, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    code = ctypes.string_at(api.LLVMPY_GetBufferStart(buffer), api.LLVMPY_GetBufferSize(buffer))
    api.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@contextmanager
def _optimized(text: str, cpu: Machine, level: int = _CODEGEN_LEVEL) -> Iterator[tuple[Any, Any]]:
    # LLVM 22's SROA may join vector stores before one of them is computed, if they are not in
    # address order (llvm-project pull request 189680). Such a program keeps its stack slots.
    cut = _PASSES.index("sroa") + 1
    for first in (_PASSES[:cut], _PASSES[: cut - 1]):
        # A context keeps every type and constant that it has seen, so each compile has its own.
        with (
            _target_machine(cpu, level) as machine,
            binding.create_context() as context,
            binding.parse_assembly(text, context) as module,
        ):
            module.triple = cpu.triple
            module.data_layout = str(machine.target_data)
            module.verify()
            _run_passes(first, machine, module)
            if "sroa" not in first or _is_valid(module):
                _run_passes(_PASSES[cut:], machine, module)
                yield machine, module
                return


def _run_passes(names: Iterable[str], machine: Any, module: Any) -> None:
    with (
        binding.create_pipeline_tuning_options() as tuning,
        binding.create_pass_builder(machine, tuning) as pass_builder,
    ):
        passes = binding.create_new_module_pass_manager()
        for name in names:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, pass_builder)
        # Closing it frees nothing, since its class inherits an empty `_dispose` before this one.
        binding.newpassmanagers.NewPassManager._dispose(passes)
        passes.detach()


def _is_valid(module: Any) -> bool:
    try:
        module.verify()
    except RuntimeError:
        return False
    return True


def _target_machine(cpu: Machine, level: int) -> Any:
    _initialize()
    return binding.Target.from_triple(cpu.triple).create_target_machine(
        cpu.name, cpu.feature_flags, opt=level, reloc="pic", codemodel="small"
    )


@once
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker keeps 9 kB of each library that it ever had, so they are replaced now and then."""
    _initialize()
    # JITLink keeps an object's sections together, as the small code model needs.
    return binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
