"""`archkiln tune`. A project's `workloads` module needs only `Workload`."""

from archkiln.tuning.workload import Workload

__all__ = ["Workload"]
