"""The architecture sweep's results as a Markdown page."""

from collections import defaultdict

from tests.support.reports import table, versions


def exact(results):
    return [r for r in results.values() if "config" in r and not r.get("failure") and not r.get("reload_fault")]


def _by_cause(results, key):
    causes = defaultdict(list)
    for name, found in results.items():
        if found.get(key):
            causes[found[key]].append(name)
    return table(["classes", "cause"], [[", ".join(names), cause] for cause, names in causes.items()])


def page(results, sharded):
    passed = exact(results)
    counts = [
        ["in the causal, seq2seq, masked and image-text auto tables", len(results)],
        ["built small", sum("config" in found for found in results.values())],
        ["exact through `from_pretrained` and `load_model`", len(passed)],
        ["of those, with the logits compared", sum(found["runs"] for found in passed)],
        ["of those, with a converted layout", sum(found["converted"] for found in passed)],
        ["of those, where stock's own save is not exact", sum(bool(found["stock_fault"]) for found in passed)],
        ["also tried under ZeRO-3 and FSDP2 on 3 ranks", len(sharded)],
    ]
    return f"""# Architectures

`make sweep-architectures` writes this page. [Reports](README.md) says what it checks.
It ran on the CPU with {versions(["torch", "deepspeed", "transformers"])}.

{table(["classes", "count"], counts)}

Those tried under ZeRO-3 and FSDP2: {", ".join(sharded) or "none"}.

## Failed

{_by_cause(results, "failure")}

## Stock's own save does not reload exactly

{_by_cause(results, "stock_fault")}

## Neither does ours

{_by_cause(results, "reload_fault")}

## Not built small, and so unchecked

{_by_cause(results, "unbuilt")}
"""
