"""Kernels against their references, for `archkiln check` and for the tests."""
