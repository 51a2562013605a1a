"""Helpers shared by the model tests."""

import pytest


def mark_slow(*values):
    """Return `values` as parameters that run only in the slow tier."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
