"""Decides whether `register` made a script worse."""

import dataclasses
import functools

import dist_tiedsave as dts
from tests.differential import files
from tests.differential.observe import observe
from tests.differential.scripts import script_of

# An engine's flat buffers are aligned otherwise than a loaded model's, which moves the last bits of a product.
ROUNDING = 1e-6


def faults(stock, ours, *, rewrites_weights=False):
    """Each way in which our outcome is worse than stock's.

    Where the script `rewrites_weights` after a save, stock's resume is no measure. Ours has to be exact, and may keep
    a second copy of the weights for that.
    """
    if stock.losses is None:
        return []
    if ours.losses is None:
        return [f"train: {ours.errors['train']}"]
    found = []
    if (ours.losses, ours.weights) != (stock.losses, stock.weights):
        found.append("train: the losses or the final weights are not stock's")
    if ours.save_format is None and "checkpoint" not in ours.errors:
        found.append("checkpoint: it has no manifest, so it is not ours")
    found += [f"{step}: {error}" for step, error in ours.errors.items() if _passes(stock, step)]
    for step, allowed in (("reload", ROUNDING), ("resume", 0)):
        theirs, mine = getattr(stock, step), getattr(ours, step)
        if theirs is not None and mine is not None and mine > max(theirs, allowed):
            found.append(f"{step}: off by {mine:.1e}, and stock's by {theirs:.1e}")
    if rewrites_weights and ours.resume != 0:
        found.append(f"resume: after the weights were rewritten, {ours.errors.get('resume') or 'it is not exact'}")
    if ours.files:
        found += files.differences(stock.files, ours.files, may_have_second_copy=rewrites_weights)
    return found


def _passes(outcome, step):
    if step in ("reload", "resume"):
        return getattr(outcome, step) is not None
    return step not in outcome.errors


def compare(case, folder, limit=90):
    """One case's record. Where stock cannot train there is nothing to keep, and our half is not run."""
    stock = observe(case, folder / "stock", None, limit)
    record = {"case": case.name, "stock": dataclasses.asdict(stock), "ours": None, "faults": []}
    if stock.losses is not None:
        ours = observe(case, folder / "ours", functools.partial(dts.register, **case.options), limit)
        if ours.losses == stock.losses and ours.weights != stock.weights:
            # A stock save may itself change the weights, as it does when it runs CPT's encoder.
            unsaved = observe(case, folder / "stock with no checkpoint", None, limit, only_trains=True)
            stock = dataclasses.replace(stock, weights=unsaved.weights)
        rewrites_weights = case.axis == "save" and script_of(case).rewrites_weights
        record |= {"ours": dataclasses.asdict(ours), "faults": faults(stock, ours, rewrites_weights=rewrites_weights)}
    return record
