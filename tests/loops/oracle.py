"""Says how a run with restarts differs from the unbroken one. Each of its starts has a trace for each rank."""

import itertools

TOLERANCE = 1e-9


def wrong_samples(script, unbroken, starts):
    """The first difference, or None."""
    if not script.keeps_ranks:
        return _not_once_per_epoch(script, starts)
    for rank, whole in enumerate(unbroken):
        expected = [(batch.step, batch.ids) for batch in whole.batches]
        seen = [(batch.step, batch.ids) for traces in starts for batch in traces[rank].batches]
        for index, (wanted, got) in enumerate(itertools.zip_longest(expected, seen)):
            if wanted != got:
                return f"batch {index} of rank {rank} has the step and ids {got}, and in the unbroken run {wanted}"
    return None


def wrong_weights(script, unbroken, starts):
    """Other ranks draw other dropout masks, and the random states of a loader's workers are not saved."""
    if not script.keeps_ranks or (script.workers and script.random_collator):
        return None
    for rank, (whole, last) in enumerate(zip(unbroken, starts[-1], strict=True)):
        gap = max(abs(one - other) for one, other in zip(whole.weights, last.weights, strict=True))
        if not gap <= TOLERANCE:
            return f"the samples are right, but the weights of rank {rank} are off by {gap:.1e}"
    return None


def _not_once_per_epoch(script, starts):
    """Only padding may repeat samples. It begins in the batch that completes the epoch, and is less than a batch."""
    epochs = _epochs(script, starts)
    for number, batches in enumerate(epochs):
        ids = []
        for batch in batches:
            ids += batch
            if _covered(script, ids) < min(len(ids), script.rows):
                repeated = sorted({one for one in ids if ids.count(one) > 1})
                return f"epoch {number} repeats {repeated} while other samples are still to come"
        is_cut_short = script.max_steps and number == len(epochs) - 1
        if _covered(script, ids) < script.rows and not is_cut_short:
            return f"epoch {number} has {len(ids)} samples, and lacks {sorted(set(range(script.rows)) - set(ids))}"
        if script.source in ("sequential", "stream", "datasets") and not script.reshuffled and 0 not in ids:
            return f"epoch {number} has a fixed order, and has left out its first sample"
        if len(ids) >= script.rows + max(script.ranks) * script.batch_size:
            return f"epoch {number} has {len(ids)} samples for {script.rows} rows"
    if not script.max_steps and len(epochs) != script.epochs:
        return f"there are {len(epochs)} epochs for {script.epochs}"
    return None


def _covered(script, ids):
    """A weighted sampler draws with replacement, so only the number of its samples is known."""
    return len(ids) if script.source == "weighted" else len(set(ids))


def _epochs(script, starts):
    """Each epoch's batches, those of all ranks joined. A start's first pass goes on with an epoch that is not whole."""
    epochs = []
    for traces in starts:
        together = zip(*(trace.batches for trace in traces), strict=False)
        for number, (_, one_pass) in enumerate(itertools.groupby(together, lambda batches: batches[0].in_pass)):
            if number or not epochs or _covered(script, list(itertools.chain(*epochs[-1]))) >= script.rows:
                epochs.append([])
            epochs[-1] += [[one for batch in batches for one in batch.ids] for batches in one_pass]
    return epochs
