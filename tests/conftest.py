"""Settings for every test."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest

from support.rule_coverage import RuleCoverage
from tensorweld.compiler import cache


def pytest_addoption(parser):
    parser.addoption("--list-skipped", type=Path, help="list the skipped tests, for `pytest @FILE`")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--list-skipped"):
        skipped = sorted({report.nodeid for report in terminalreporter.stats.get("skipped", ())})
        path.write_text("".join(f"{name}\n" for name in skipped))


def pytest_configure(config):
    # SciPy computes expected values, and its threads would spin against the other workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    config.pluginmanager.register(RuleCoverage())
    # A shell's background job ignores Ctrl-C, and the children that tests interrupt would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of compiled code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_programs(request):
    """A test that patches a stage must not get another's programs, nor leave its own to others."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "cache_key", partial(cache.cache_key, request.node.nodeid))
        yield
