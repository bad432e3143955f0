"""The releases of JAX that are tested. Its private interfaces change in any release."""

import re
import warnings

from tensorweld.errors import UnsupportedError

OLDEST, NEWEST = "0.10.2", "0.12.2"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def check_version(package: str, version: str) -> None:
    """Refuse an older jax or jaxlib, and warn of a newer one, which may well work."""
    problem = (
        f"{package} {version} is installed, but tensorweld is tested with {OLDEST} to {NEWEST}; "
        f"run pip install 'jax>={OLDEST},<={NEWEST}'"
    )
    if _release(version) < _release(OLDEST):
        raise UnsupportedError(problem)
    if _release(version) > _release(NEWEST):
        warnings.warn(problem, RuntimeWarning, stacklevel=1)
