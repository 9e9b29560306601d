"""A tuned file's content: new rules in front of those that it had, written as TOML."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from archkiln.compiler.plan import Instance
from archkiln.tuning.races import Races
from archkiln.tuning.ranges import condition
from archkiln.tuning.search import Finding

Json = dict[str, Any]
_HEADING = """\
# Written by `archkiln tune`. Where op.toml chooses `replace`, the first rule that holds runs `use`.
# Times are microseconds for the whole call, with cold caches."""
_CODE_AND_COMMENT = re.compile(r"""((?:"(?:[^"\\]|\\.)*"|'[^']*'|[^#])*)(.*)""")


def rule_of(finding: Finding, races: Races, run: str) -> Json:
    found, sites = finding.range, list(finding.timings)
    instances = (races.instance(site, found.new) for site in sites)
    names = sorted({instance.name for instance in instances if isinstance(instance, Instance)})
    return {
        "replace": found.old.name,
        "use": found.new.name,
        "when": condition(found, sites[0].kernel, sites),
        **({"max_cost_percent": found.max_cost_percent} if found.max_cost_percent else {}),
        "run": run,
        "images": {name: races.images[name].digest for name in names},
        "times": [
            {
                "given" if site in found.wins else "held_out": str(site.trial),
                "before": round(timing.before, 2),
                "after": round(timing.after, 2),
                "noise_percent": round(100 * timing.noise, 1),
            }
            for site, timing in finding.timings.items()
        ],
    }


def merged(
    old: Json, findings: Sequence[Finding], races: Races, setting: Json, alone: bool
) -> Json:
    """The `runs` and `kernels` of the file. What no rule refers to any more is left out.

    `alone` says that no other file serves this card.
    """
    run = "r" + sha256(json.dumps(setting).encode()).hexdigest()[:6]
    kernels = {}
    for name in dict.fromkeys([*old.get("kernels", {}), *races.discarded]):
        before = old.get("kernels", {}).get(name, {})
        own = [finding for finding in findings if finding.range.wins[0].kernel.name == name]
        fresh = [rule_of(finding, races, run) for finding in own]
        kept = [rule for rule in before.get("rules", []) if not _superseded(rule, fresh)]
        # A rule that keeps op.toml's choice is only there to hold off a later one.
        contested = {rule["replace"] for rule in [*fresh, *kept] if rule["use"] != rule["replace"]}
        rules = [rule for rule in [*fresh, *kept] if rule["replace"] in contested or not alone]
        schedules = before.get("schedules", {}) | {
            new.name: {"variant": new.variant, **new.parameters}
            for finding in own
            for new in [finding.range.new]
            if new.tuned or new not in finding.range.wins[0].kernel.schedules
        }
        used = {n: schedules[n] for n in sorted({rule["use"] for rule in rules} & schedules.keys())}
        if rules:
            kernels[name] = {"schedules": used, "rules": rules}
    cited = {rule.get("run") for kernel in kernels.values() for rule in kernel["rules"]}
    runs = {
        name: made for name, made in (old.get("runs", {}) | {run: setting}).items() if name in cited
    }
    return {"runs": runs, "kernels": kernels}


def _superseded(rule: Json, fresh: Sequence[Json]) -> bool:
    """Whether newer rules have won at every shape that it was found at."""

    def given(rules: Sequence[Json]) -> set[str]:
        same = (other for other in rules if other["replace"] == rule["replace"])
        return {time["given"] for r in same for time in r.get("times", []) if "given" in time}

    return bool(given([rule])) and given([rule]) <= given(fresh)


def toml_text(content: Json) -> str:
    top = {key: value for key, value in content.items() if not isinstance(value, dict)}
    sections = [(_HEADING, top)]
    sections += [(f"[runs.{_key(name)}]", run) for name, run in content["runs"].items()]
    for name, kernel in content["kernels"].items():
        if kernel["schedules"]:
            sections.append((f"[kernels.{name}.schedules]", kernel["schedules"]))
        sections += [(f"[[kernels.{name}.rules]]", rule) for rule in kernel["rules"]]
    blocks = ("\n".join([heading, *_pairs(items)]) for heading, items in sections)
    return "\n\n".join(blocks) + "\n"


def with_comments(text: str, old: str) -> str:
    """Each of the old text's comments goes above its line, or to the end if that line is gone."""
    lines = text.splitlines()
    places = {line.strip(): index for index, line in enumerate(lines)}
    counts = Counter(line.strip() for line in lines)
    above: dict[int, list[str]] = defaultdict(list)
    waiting: list[str] = []
    for line in old.splitlines():
        code, comment = (part.strip() for part in _CODE_AND_COMMENT.findall(line)[0])
        if comment and comment not in _HEADING.splitlines():
            waiting.append(comment)
        # A line that several rules have does not tell which is meant, so the next one is asked.
        if code and counts[code] < 2:
            above[places.get(code, len(lines))] += waiting
            waiting = []
    above[len(lines)] += waiting
    return "\n".join(x for index, line in enumerate([*lines, ""]) for x in (*above[index], line))


def _pairs(items: Json) -> list[str]:
    return [f"{_key(key)} = {_value(value)}" for key, value in items.items()]


def _key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else _value(key)


def _value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list):
        return "".join(["[\n", *(f"    {_value(item)},\n" for item in value), "]"])
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", r"\u007f")
