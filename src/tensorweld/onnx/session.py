"""`InferenceSession`, with the calling convention of ONNX Runtime's."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError
from tensorweld.frontends import onnx
from tensorweld.frontends.onnx.contents import Contents
from tensorweld.ir.gc import gc_paused
from tensorweld.onnx.binding import IOBinding, OrtValue, view_of
from tensorweld.onnx.options import TARGETS, Providers, SessionOptions, quoted, target_for
from tensorweld.runtime.cancellation import cancelled_when
from tensorweld.runtime.forks import no_fork

if TYPE_CHECKING:
    from tensorweld.compiler.executable import Executable
    from tensorweld.compiler.saved.loading import SavedExecutable
    from tensorweld.frontends.protocol import SourceProgram
    from tensorweld.runtime.abi import Stats


@dataclass(frozen=True)
class NodeArg:
    """An input or output. In `shape`, a dynamic dimension is its name, or None if it has none."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A compiled model, from a path, bytes or a `ModelProto`, or a folder that `save` wrote.

    Any number of threads may run it. A model with dynamic dimensions is compiled when it is run,
    once for each bucket of sizes.

    Of ONNX Runtime's arguments, `sess_options.intra_op_num_threads` stands for `threads`, and
    `providers` for `target`: the CPU if it is listed, and else the first GPU. Initializers that
    were added to `sess_options` take the place of the model's.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: Any = None,
        *,
        target: str | None = None,
        threads: int | None = None,
        numerics: str = "default",
        tune: bool | float = False,
    ) -> None:
        self._target = target_for(providers, provider_options) if target is None else target
        self._session_options = SessionOptions() if sess_options is None else sess_options
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        """Under ONNX Runtime's name, since optimum reads it."""
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", None) or None
        self._options: dict[str, Any] = {"threads": threads, "tune": tune, "numerics": numerics}
        self._latest: Executable | SavedExecutable
        if is_path and os.path.isdir(path_or_bytes):
            self._latest, self._described = self._open_saved(path_or_bytes)
            self._file = os.fspath(path_or_bytes)
        else:
            self._model = _read(path_or_bytes, sess_options)
            self._latest = self._compile(self._model)
            self._file, self._described = self._model.module.file, self._model.describe_model()
        self._names = tuple(name for name, _, _ in self._described["inputs"])
        self._executables = {self._names: self._latest}
        """By the names of their inputs: a run may feed initializers too."""
        self._input_names = frozenset(self._names)
        self._positions = {x.name: at for at, x in enumerate(self.get_outputs())}

    def _open_saved(self, folder: str | os.PathLike[str]) -> tuple[SavedExecutable, dict[str, Any]]:
        from tensorweld.compiler.saved.loading import load_executable

        options = self._session_options
        if _is_foreign(options) or getattr(options, "initializers", None):
            raise ArgumentError(
                f"{folder} is compiled already, so it takes no initializers, nor ONNX Runtime's "
                "SessionOptions, which may hold some: pass threads="
            )
        saved = load_executable(folder, self._options["threads"])
        numerics = saved.manifest["numerics"]
        is_as_saved = self._options["numerics"] in ("default", numerics)
        if self._target != "cpu" or self._options["tune"] or not is_as_saved:
            compiled = f"is compiled already, for the CPU and with numerics={numerics!r}"
            raise ArgumentError(
                f"{folder} {compiled}: target, tune and numerics cannot change that"
            )
        if saved.manifest["onnx"] is None:
            raise ArgumentError(f"{folder} was saved from no ONNX model: use load_executable")
        return saved, saved.manifest["onnx"] | {"overridable": []}

    def _compile(self, program: SourceProgram, target: str | None = None) -> Executable:
        from tensorweld.compiler.executable import compile
        from tensorweld.compiler.module import Module

        return compile(Module(program), target or self._target, **self._options)

    def __repr__(self) -> str:
        return f"<tensorweld.onnx.InferenceSession of {self._file}>"

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them. A sequence is a list, and an empty optional None."""
        if run_options is not None:
            if hasattr(run_options, "add_active_adapter"):
                from tensorweld.onnx.foreign_options import check_no_adapter

                check_no_adapter(run_options)
            with cancelled_when(lambda: run_options.terminate):
                return self.run(output_names, input_feed)
        positions = None if output_names is None else self._output_positions(output_names)
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            kind = type(input_feed).__name__
            raise ArgumentError(f"the inputs must be a dict from names to arrays, not {kind}")
        names = self._names
        if input_feed.keys() != self._input_names:
            names = self._inputs_for(input_feed)
        self._latest = executable = self._executables[names]
        results = executable(*map(input_feed.get, names))
        return [results[at] for at in positions] if positions else list(results)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[OrtValue]:
        feed = {name: view_of(value) for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feed, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, IOBinding):
            return iobinding.run_in(self, run_options)
        from tensorweld.onnx import foreign_binding

        return foreign_binding.run_in(self, self._echo, iobinding, run_options)

    @property
    def _sess(self) -> Any:
        """What `onnxruntime.IOBinding(session)` reads."""
        return self._echo._sess

    @cached_property
    def _echo(self) -> Any:
        from tensorweld.onnx import foreign_binding

        return foreign_binding.echo_session(self.get_inputs(), self.get_outputs())

    def save(
        self,
        folder: str | os.PathLike[str],
        cpu: str | None = None,
        shapes: Mapping[str, Any] | None = None,
    ) -> None:
        """As `Executable.save`. No initializer of a saved model can be overridden."""
        self._executables[self._names].save(folder, cpu, shapes)

    def get_inputs(self) -> list[NodeArg]:
        return self._listed("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._listed("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default. A run that feeds one has code of its own."""
        return self._listed("overridable")

    def _listed(self, kind: str) -> list[NodeArg]:
        return [NodeArg(name, type_, list(shape)) for name, type_, shape in self._described[kind]]

    def get_providers(self) -> list[str]:
        named = [provider for provider, target in TARGETS.items() if target == self._target]
        return named or [self._target]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        options = {} if self._target == "cpu" else {"device_id": "0"}
        return dict.fromkeys(self.get_providers(), options)

    def set_providers(self, providers: Providers = None, provider_options: Any = None) -> None:
        """For another target, the model is compiled again."""
        if (target := target_for(providers, provider_options)) == self._target:
            return
        if not hasattr(self, "_model"):
            raise ArgumentError(f"{self._file} is compiled already, for the CPU")
        self._latest = self._compile(self._model, target)
        self._target, self._executables = target, {self._names: self._latest}

    def get_session_options(self) -> Any:
        return self._session_options

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self._described["metadata"]))

    @property
    def stats(self) -> Stats:
        """Kernels, allocations, copies and scratch bytes, of the latest run's code."""
        return self._latest.stats

    def _output_positions(self, given: Iterable[str]) -> list[int]:
        is_listed = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        names = list(given) if is_listed else []
        if not is_listed or not all(isinstance(name, str) for name in names):
            raise ArgumentError("run takes a list of output names or None, and then the inputs")
        if unknown := [name for name in names if name not in self._positions]:
            problem = f"has no output {quoted(unknown)}, only {quoted(self._positions)}"
            raise ArgumentError(f"{self._file} {problem}")
        return [self._positions[name] for name in names]

    def _inputs_for(self, feed: Mapping[str, Any]) -> tuple[str, ...]:
        known = [x.name for x in (*self.get_inputs(), *self.get_overridable_initializers())]
        if unknown := [name for name in feed if name not in known]:
            problem = f"has no input {quoted(unknown)}, only {quoted(self._names)}"
            raise ArgumentError(f"{self._file} {problem}")
        required = (x.name for x in self.get_inputs() if not x.type.startswith("optional"))
        if missing := [name for name in required if name not in feed]:
            raise ArgumentError(f"{self._file} also needs the input {quoted(missing)}")
        names = tuple(dict.fromkeys([*self._names, *filter(feed.__contains__, known)]))
        if names not in self._executables:
            model = getattr(self._model, "program", self._model)
            self._executables[names] = self._compile(model.with_inputs(map(model.ports.get, names)))
        return names


def _is_foreign(options: Any) -> bool:
    return hasattr(options, "add_initializer") and not isinstance(options, SessionOptions)


def _read(source: Any, options: Any) -> Any:
    """A program, or the outline of one."""
    from tensorweld.onnx.outline import open_model

    with no_fork(), gc_paused():
        if isinstance(source, str | os.PathLike):
            contents = Contents.load(source)
        elif isinstance(source, bytes | bytearray | memoryview) or onnx.is_onnx(source):
            contents = Contents.parse(source)
        else:
            kind = type(source).__name__
            raise ArgumentError(f"a model is a path, bytes or a ModelProto, not {kind}")
        if _is_foreign(options):
            onnx.check_readable(contents.file)
            from tensorweld.onnx.foreign_options import added_initializers

            contents.added = added_initializers(options, contents)
        elif isinstance(options, SessionOptions):
            contents.added = {name: view_of(x).copy() for name, x in options.initializers.items()}
        return open_model(contents) if contents.path else onnx.read(contents)
