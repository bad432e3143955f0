"""A pytest plugin: a run of all of tests/rewrites fails unless it tested every built-in rule.

`assert_rewrites` records the rule that it saw fire, and `assert_unchanged` the one that it saw
decline. The records travel in each test's report, and so reach the controller under pytest-xdist.
"""

from pathlib import Path

import pytest

_REWRITES = Path(__file__).resolve().parents[1] / "rewrites"
_FILTERS = "keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "collectonly"
_PROPERTY = "rules"

recorded = []
"""By the test that is running: "fired" or "declined", and a rule's name."""


class RuleCoverage:
    def __init__(self):
        self._seen = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        if call.when == "call" and call.excinfo is None and recorded:
            item.user_properties.append((_PROPERTY, recorded.copy()))
        recorded.clear()

    def pytest_runtest_logreport(self, report):
        self._seen.update(map(tuple, dict(report.user_properties).get(_PROPERTY, ())))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        result = yield
        if _is_whole_run(session.config) and not session.testsfailed and (gaps := self._gaps()):
            session.testsfailed += 1
            session.config.get_terminal_writer().line("\n\n" + "\n".join(gaps), red=True)
        return result

    def _gaps(self):
        from tensorweld.rewrites.rule import registered_rules

        return [
            f"FAILED rule coverage: {name} {outcome} in no test"
            for name, rule in registered_rules().items()
            for outcome in ("fired", "declined")
            if rule.is_built_in and (outcome, name) not in self._seen
        ]


def _is_whole_run(config):
    if hasattr(config, "workerinput") or any(config.getoption(name, None) for name in _FILTERS):
        return False
    return any(_REWRITES.is_relative_to(Path(path).resolve()) for path in config.args)
