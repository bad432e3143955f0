"""ONNX Runtime's option objects and providers. A session takes ONNX Runtime's own as well."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorweld.errors import ArgumentError, Error, UnsupportedError

TARGETS = {
    "CUDAExecutionProvider": "cuda",
    "ROCMExecutionProvider": "hip",
    "CPUExecutionProvider": "cpu",
}
Providers = Sequence[str | tuple[str, Any]] | None


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """`intra_op_num_threads` is the number of threads. The other fields steer only ONNX Runtime."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: Any = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: Any = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    initializers: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def add_initializer(self, name: str, value: Any) -> None:
        """An `OrtValue` in place of the model's own. A session copies it when it is made."""
        if name in self.initializers:
            raise ArgumentError(f"the options already have an initializer {name!r}")
        self.initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise ArgumentError(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values):
            self.add_initializer(name, value)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


@dataclass(slots=True)
class RunOptions:
    """Set `terminate`, from any thread, to stop the runs that were given these options."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise ArgumentError(f"the options have no entry {key!r}")
    return entries[key]


def get_available_providers() -> list[str]:
    """Those whose device opens, with the CPU last."""
    from tensorweld.runtime.gpu.abi import Dialect
    from tensorweld.runtime.gpu.devices import open_device

    def opens(target: str) -> bool:
        try:
            return target == "cpu" or bool(open_device(Dialect(target)))
        except Error:
            return False

    return [provider for provider, target in TARGETS.items() if opens(target)]


def target_for(providers: Providers, provider_options: Sequence[Any] | None) -> str:
    """The CPU if it is listed, and else the first GPU."""
    listed = [providers] if isinstance(providers, str) else providers or ()
    given = dict(x if isinstance(x, tuple | list) else (x, None) for x in listed)
    given |= {name: x for name, x in zip(given, provider_options or ()) if x}
    known = [name for name in given if name in TARGETS]
    if given and not known:
        problem = f"none of the providers {quoted(given)} has a target"
        raise UnsupportedError(f"{problem}: list one of {quoted(TARGETS)}, or pass target=")
    if not known or "CPUExecutionProvider" in known:
        return "cpu"
    if str(device := (given[known[0]] or {}).get("device_id", 0)) != "0":
        raise UnsupportedError(f"device_id={device} is not read: set TENSORWELD_DEVICE={device}")
    return TARGETS[known[0]]


def quoted(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"
