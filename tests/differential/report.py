"""The sweep's records as a Markdown page."""

from collections import defaultdict

from tests.differential.cases import AXES, CASES, ENGINES
from tests.differential.compare import ROUNDING
from tests.support.reports import table, versions

PACKAGES = ["torch", "accelerate", "deepspeed", "transformers", "peft", "trl", "sentence-transformers"]
PACKAGES += ["bitsandbytes", "torchao", "schedulefree"]
FORMATS = {1: "portable", 2: "own optimizer files", 3: "stock weights"}


def shortfalls(outcome):
    """What a run that trained does not do exactly."""
    found = [f"{step} fails" for step in outcome["errors"]]
    for step, allowed in (("reload", ROUNDING), ("resume", 0)):
        if outcome[step] is not None and outcome[step] > allowed:
            found.append(f"{step} is not exact")
    return ", ".join(found)


def is_exact(outcome):
    return outcome["losses"] is not None and not shortfalls(outcome)


def _counts(label, records):
    both = [record for record in records if record["ours"]]
    exact = [sum(is_exact(record[side]) for record in both) for side in ("stock", "ours")]
    by_format = [sum(record["ours"]["save_format"] == save_format for record in both) for save_format in (1, 2, 3)]
    return [label, len(records), len(both), *exact, *by_format, sum(bool(record["faults"]) for record in records)]


def counts(records):
    rows = [_counts(axis, [r for r in records if r["case"].startswith(f"{axis}/")]) for axis in AXES]
    rows += [_counts(engine, [r for r in records if r["case"].endswith(f"/{engine}")]) for engine in ENGINES]
    header = ["", "cases", "stock trains", "stock is exact", "we are exact", *FORMATS.values(), "worse"]
    return table(header, [*rows, _counts("**all**", records)])


def _grouped(header, records, cells):
    """A row for each distinct `cells(record)`, which names its cases as `axis/value (engines)`."""
    groups = defaultdict(lambda: defaultdict(list))
    for record in records:
        script, _, engine = record["case"].rpartition("/")
        groups[cells(record)][script].append(engine)
    rows = [
        [*key, ", ".join(f"`{script}` ({', '.join(engines)})" for script, engines in scripts.items())]
        for key, scripts in sorted(groups.items())
    ]
    return table([*header, "cases"], rows)


def worse(records):
    return _grouped(["fault"], [r for r in records if r["faults"]], lambda r: ("; ".join(r["faults"]),))


def fallbacks(records):
    found = [record for record in records if record["ours"] and record["ours"]["save_format"] in (2, 3)]
    return _grouped(
        ["falls back to", "reason"], found, lambda r: (FORMATS[r["ours"]["save_format"]], r["ours"]["reason"])
    )


def page(records):
    inexact = [r for r in records if r["ours"] and (shortfalls(r["stock"]) or shortfalls(r["ours"]))]
    sides = _grouped(
        ["stock", "ours"], inexact, lambda r: tuple(shortfalls(r[s]) or "exact" for s in ("stock", "ours"))
    )
    untrained = [record for record in records if not record["ours"]]
    causes = _grouped(["error"], untrained, lambda r: (r["stock"]["errors"]["train"][:90],))
    return f"""# With and without `register`

`make sweep-differential` writes this page. [Reports](README.md) says what it checks.
It has {len(records)} of the {len(CASES)} cases, run on the CPU with {versions(PACKAGES)}.

A run is exact if it checkpoints, exports, reloads with the live outputs, and resumes to the same final weights.

{counts(records)}

## Worse than stock

{worse(records)}

## Cases that fall back

{fallbacks(records)}

## Cases in which either side is not exact

{sides}

## Cases that stock cannot train here

{causes}
"""
