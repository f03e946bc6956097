"""A script's data: numbered rows, behind its sampler or stream."""

import math
import random

import datasets
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.loops.scripts import SHARDS


class Stream(IterableDataset):
    def __init__(self, rows, seed):
        self.rows, self.seed, self.epoch = rows, seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rows, worker = list(self.rows), get_worker_info()
        if self.seed is not None:
            random.Random(self.seed + self.epoch).shuffle(rows)
        return iter(rows[worker.id :: worker.num_workers] if worker else rows)


class Buckets:
    """A batch sampler that puts rows of like length together. A row's index stands for its length."""

    drop_last = False

    def __init__(self, count, batch_size, seed):
        self.count, self.batch_size, self.seed, self.epoch = count, batch_size, seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return math.ceil(self.count / self.batch_size)

    def __iter__(self):
        order = random.Random(self.seed + self.epoch).sample(range(self.count), self.count)
        for bucket in _chunks(order, 3 * self.batch_size):
            yield from _chunks(sorted(bucket), self.batch_size)


def _chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def collate(rows):
    ids = torch.tensor([row["id"] for row in rows])
    return {"ids": ids, "inputs": ids.double()[:, None] / 20}


def collate_with_noise(rows):
    """Draws from the global generator, as a collator for masked language modelling does."""
    batch = collate(rows)
    return batch | {"inputs": batch["inputs"] + torch.rand(len(rows), 1)}


def collator(script):
    return collate_with_noise if script.random_collator else collate


def held_out():
    return [{"id": index} for index in range(5)]


def dataset(script, rank, ranks):
    if not script.splits_by_hand:
        rank, ranks = 0, 1
    rows = [{"id": index} for index in range(script.rows)]
    if script.source == "datasets":
        stream = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=SHARDS)
        if script.reshuffled:
            stream = stream.shuffle(seed=script.seed, buffer_size=5)
        return split_dataset_by_node(stream, rank, ranks) if ranks > 1 else stream
    if script.source == "stream":
        return Stream(rows[rank::ranks], script.seed if script.reshuffled else None)
    return rows[rank::ranks]


def weighted(rows):
    return WeightedRandomSampler([1 + row["id"] % 3 for row in rows], len(rows))


def loader(script, rank, ranks, epoch=0):
    """Returns the loader, and the part of it that the script tells each epoch's number, if any."""
    rows = dataset(script, rank, ranks)
    options = {"batch_size": script.batch_size, "drop_last": script.drop_last}
    takes_epoch = rows if script.reshuffled else None
    if script.source == "shuffled":
        options["shuffle"] = True
    elif script.source == "generator":
        options |= {"shuffle": True, "generator": torch.Generator().manual_seed(script.seed + epoch)}
    elif script.source == "weighted":
        options["sampler"] = weighted(rows)
    elif script.source == "distributed":
        takes_epoch = options["sampler"] = DistributedSampler(rows, ranks, rank, seed=script.seed)
    elif script.source == "batch sampler":
        takes_epoch = Buckets(len(rows), script.batch_size, script.seed)
        options = {"batch_sampler": takes_epoch}
    # Accelerate makes a stateful loader of a plain one.
    kind = StatefulDataLoader if script.stateful and script.front_end != "accelerate" else DataLoader
    return kind(rows, collate_fn=collator(script), num_workers=script.workers, **options), takes_epoch
