"""Marks single cases of a parametrized test as slow, by their ids. `make test` leaves them to `make test-all`.

`slow_cases("zero3-*")` marks the cases that match, and `slow_except("llama", "*-gpt2")` all others.
"""

from fnmatch import fnmatchcase

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """This hook sees all the cases of a function, whichever of them the command line selects."""
    made = yield
    if isinstance(made, list) and made:
        _mark(made)
    return made


def _mark(items):
    for mark in [mark for mark in items[0].iter_markers() if mark.name in ("slow_cases", "slow_except")]:
        test, ids = items[0].nodeid.partition("[")[0], {item: item.callspec.id for item in items}
        named = set()
        for pattern in mark.args:
            if not (matches := {item for item in items if fnmatchcase(ids[item], pattern)}):
                pytest.fail(f"{test}: {pattern!r} in {mark.name} matches none of {list(ids.values())}", pytrace=False)
            named |= matches
        slow = named if mark.name == "slow_cases" else set(items) - named
        if len(slow) == len(items):
            pytest.fail(f"{test}: {mark.name} leaves no case to `make test`", pytrace=False)
        for item in slow:
            item.add_marker(pytest.mark.slow)


def selected(request, name):
    """The values that a parameter has in this module's selected tests, for a fixture that runs them all at once."""
    cases = (item for item in request.session.items if item.module is request.module and name in item.fixturenames)
    return [item.callspec.params[name] for item in cases]
