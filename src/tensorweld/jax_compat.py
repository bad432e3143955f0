"""The one way to JAX's private modules and to jaxlib, and the releases that are tested.

Each name is imported on first use, so that reading StableHLO needs jaxlib alone.
"""

import functools
import importlib
import pkgutil
import re
import warnings
from typing import Any

from tensorweld.errors import UnsupportedError

OLDEST, NEWEST = "0.10.2", "0.12.2"

_PATHS = {
    path.rpartition(".")[2]: path
    for package, names in {
        "jax._src": "checkify compiler core dispatch effects shard_map sharding_impls "
        "source_info_util xla_bridge",
        "jax._src.array": "ArrayImpl",
        "jax._src.export": "serialization_generated",
        "jax._src.interpreters": "ad batching mlir partial_eval pxla",
        "jax._src.lax": "eval_jaxpr",
        "jax._src.state": "discharge",
        "jaxlib": "version xla_client",
        "jaxlib.mlir": "ir passmanager _mlir_libs._jax_mlir_ext",
        "jaxlib.mlir.dialects": "chlo func mhlo sdy stablehlo",
    }.items()
    for path in (f"{package}.{name}" for name in names.split())
}


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    package = _PATHS[name].partition(".")[0]
    check_version(package, importlib.import_module(package).__version__)
    return pkgutil.resolve_name(_PATHS[name])


@functools.cache
def check_version(package: str, version: str) -> None:
    """Refuse an older jax or jaxlib, and warn of a newer one, which may well work."""
    oldest, release, newest = (
        [*map(int, re.findall(r"\d+", x)[:3])] for x in (OLDEST, version, NEWEST)
    )
    problem = (
        f"{package} {version} is installed, but tensorweld is tested with {OLDEST} to {NEWEST}; "
        f"run pip install 'jax>={OLDEST},<={NEWEST}'"
    )
    if release < oldest:
        raise UnsupportedError(problem)
    if release > newest:
        warnings.warn(problem, RuntimeWarning, stacklevel=1)


def host_callbacks(lowered: Any) -> tuple[Any, ...]:
    return tuple(lowered._lowering.compile_args["host_callbacks"])
