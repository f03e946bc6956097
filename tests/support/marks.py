"""Keeps `make test` short: it runs some cases of a matrix, and `make sweep` the rest."""

import itertools

import pytest


def matrix(*axes, quick):
    """Every combination of the axes. Those that are not in `quick` are marked for the sweep."""
    cases = list(itertools.product(*axes))
    assert set(quick) <= set(cases)
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.sweep) for case in cases]
