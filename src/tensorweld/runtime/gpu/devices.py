"""Opens each device once in a process. A driver's package is imported only when it is asked for."""

from __future__ import annotations

import importlib
import os
import threading

from tensorweld.errors import UnsupportedError
from tensorweld.runtime.gpu.abi import Dialect
from tensorweld.runtime.gpu.device import DEVICE_VARIABLE, Device

_opened: dict[tuple[Dialect, str], Device] = {}
_lock = threading.Lock()


def open_device(dialect: Dialect) -> Device:
    """The device of this kind that `TENSORWELD_DEVICE` names, or else the first."""
    wanted = os.environ.get(DEVICE_VARIABLE, "").strip()
    with _lock:
        if (dialect, wanted) not in _opened:
            try:
                driver = importlib.import_module(f"{__package__}.{dialect}")
            except ImportError as error:
                install = f"pip install '.[{dialect}]'"
                raise UnsupportedError(
                    f"the target '{dialect}' needs a package that does not load ({error}): "
                    f"run {install} in tensorweld's checkout"
                ) from None
            _opened[dialect, wanted] = driver.open_device(wanted)
        return _opened[dialect, wanted]
