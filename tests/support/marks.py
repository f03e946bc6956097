"""Sorts tests between `make quick`, `make test` and `make sweep`."""

import functools
import inspect
import itertools
import multiprocessing
import subprocess

import pytest

from tests.support import ranks

_STARTERS = (ranks.run, subprocess, multiprocessing)


def sweep(*values):
    """One case of a parametrized test, which `make test` leaves to the sweep."""
    return pytest.param(*values, marks=pytest.mark.sweep)


def matrix(*axes, quick):
    """Every combination of the axes. Those that are not in `quick` are marked for the sweep."""
    cases = list(itertools.product(*axes))
    assert all(case in cases for case in quick)
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.sweep) for case in cases]


def starts_processes(item):
    """Whether a test or one of its fixtures names `ranks.run` or `subprocess`, itself or through the tests' helpers.

    It reads code and runs none. A wrong answer only moves a test into `make quick` or out of it.
    """
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    return any(map(_leads_to_a_starter, [item.function, *fixtures]))


@functools.cache
def _leads_to_a_starter(function):
    pending, seen = [function], set()
    while pending:
        value = pending.pop()
        if any(value is starter for starter in _STARTERS):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            pending += _used_by(value)
    return False


def _used_by(value):
    """The methods of one of the tests' classes, or the globals of one of their functions."""
    if not callable(value) or not str(getattr(value, "__module__", "")).startswith("tests."):
        return []
    if inspect.isclass(value):
        return list(vars(value).values())
    function = inspect.unwrap(value)
    if not inspect.isfunction(function):
        return []
    names = _names_in(function.__code__)
    used = [function.__globals__.get(name) for name in names]
    helpers = [module for module in used if inspect.ismodule(module) and module.__name__.startswith("tests.")]
    return used + [getattr(module, name, None) for module in helpers for name in names]


def _names_in(code):
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))
