"""Which releases of JAX are taken, and which version of XLA's FFI the handler states."""

import ctypes
import tomllib
from pathlib import Path

import pytest

from support.native_programs import run_script
from tensorweld import UnsupportedError
from tensorweld.jax import ffi, handler
from tensorweld.jax_compat import NEWEST, OLDEST, check_version
from tensorweld.runtime.process import link


def test_the_tested_releases_are_those_that_pip_takes():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    bounded = {f"{name}>={OLDEST},<={NEWEST}" for name in ("jax", "jaxlib")}
    assert bounded <= set(project["dependencies"])


@pytest.mark.filterwarnings("error")
def test_an_older_release_is_refused_and_a_newer_one_warned_of():
    for version in OLDEST, "0.11.0", NEWEST, f"{NEWEST}.1":
        check_version("jax", version)
    with pytest.raises(UnsupportedError, match=r"jax 0\.9\.12 is installed.*pip install"):
        check_version("jax", "0.9.12")
    with pytest.warns(RuntimeWarning, match=r"jax 1\.0\.0\.dev1 is installed"):
        check_version("jax", "1.0.0.dev1")


def test_jit_and_parse_check_the_release():
    lines = run_script("""
        import jax, jaxlib, tensorweld as tw
        jax.__version__ = jaxlib.__version__ = "0.4.1"
        for use in lambda: tw.jit(abs), lambda: tw.parse("func.func @main() { return }"):
            try:
                use()
            except tw.UnsupportedError as error:
                print(error)
        """).splitlines()
    assert [line.split(" is installed")[0] for line in lines] == ["jax 0.4.1", "jaxlib 0.4.1"]


def test_the_handler_states_its_own_version_of_the_ffi():
    metadata = ffi.Metadata()
    query = ffi.MetadataExtension(type=ffi.METADATA_EXTENSION, metadata=ctypes.pointer(metadata))
    frame = ffi.CallFrame(extension=ctypes.addressof(query))
    handle = link(handler.handle, variables=[handler.registry])().address("handle")
    assert not ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handle)(ctypes.addressof(frame))
    assert (metadata.version.major, metadata.version.minor) == (0, 3)
