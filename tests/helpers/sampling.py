"""Tests that would take too long on all their cases take a sample, unless MINIFW_ALL_CASES is set."""

import os

ALL_CASES = bool(os.environ.get("MINIFW_ALL_CASES"))


def sample(cases, every):
    return cases if ALL_CASES else cases[::every]
