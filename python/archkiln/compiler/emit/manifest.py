"""The manifest: what was built and the rules of each function, for the runtime and the verifier."""

from dataclasses import asdict
from typing import Any

from archkiln.compiler.emit.host import schedule_names
from archkiln.compiler.plan import Plan
from archkiln.runtime.manifest import MANIFEST_FORMAT


def planned_manifest(plan: Plan, left_out: dict[str, str], cross_run: bool) -> dict[str, Any]:
    """Targets, schedules and instances are listed in the order of their ids in the dispatch."""
    return {
        "format": MANIFEST_FORMAT,
        "cross_run": cross_run,
        "features": plan.matrix.features,
        "targets": [asdict(target) for target in plan.targets],
        "left_out": left_out,
        "ops": plan.ops,
        "functions": {
            launch.name: {
                "ops": sorted(launch.ops),
                "arguments": {argument.name: argument.values for argument in launch.arguments},
                "before_stream": sum(not argument.after_stream for argument in launch.arguments),
                "rules": [(rule.reason, rule.condition.text) for rule in launch.rules],
            }
            for launch in plan.launches.values()
        },
        "schedules": schedule_names(plan),
        "instances": [
            {
                "name": instance.name,
                "op": instance.kernel.op,
                "kernel": instance.kernel.name,
                "schedule": instance.schedule.name,
                "axes": instance.labels,
                "builds": {target: asdict(build) for target, build in instance.builds.items()},
            }
            for instance in plan.instances
        ],
    }
