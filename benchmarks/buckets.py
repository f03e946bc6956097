"""Exports to MinIO on loopback, and loads from it. It shares this machine's cores and disk with the ranks."""

import shutil
from functools import partial
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dist_tiedsave as dts
from benchmarks.contenders import CHUNK, OURS, Training, chunks
from benchmarks.measure import Contender, Place, compare
from benchmarks.models import llama
from tests.support import ranks
from tests.support.buckets import Bucket, Server
from tests.support.proxy import Proxy

RAW = "floor: raw parallel upload"
PARTS_IN_FLIGHT = 8


class InBucket(Place):
    """A contender's folder gives its name to a prefix."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def size(self, folder: Path) -> int:
        return sum(self._bucket.sizes(f"{folder.name}/").values())

    def clear(self, folder: Path) -> None:
        client = self._bucket.client()
        for name in self._bucket.sizes(f"{folder.name}/"):
            client.delete_object(Bucket=self._bucket.name, Key=f"{folder.name}/{name}")


def exports(live: Training, bucket: Bucket) -> list[Contender]:
    """Ours and the floor come first."""
    import obstore

    def raw(folder: Path) -> None:
        store = obstore.store.S3Store(bucket.name, client_options={"allow_http": True})
        key = f"{folder.name}/{dist.get_rank()}"
        with obstore.open_writer(store, key, buffer_size=CHUNK, max_concurrency=PARTS_IN_FLIGHT) as writer:
            for part in chunks(live.own_weights()):
                writer.write(part.cpu().numpy().data)

    def stock_then_upload(folder: Path) -> None:
        live.accelerator.save_model(live.model, folder)
        if live.accelerator.is_main_process:
            bucket.upload(folder, folder.name)
            shutil.rmtree(folder)

    return [
        Contender(OURS, lambda folder: dts.save_model(live.model, bucket / folder.name)),
        Contender(RAW, raw),
        Contender("accelerator.save_model, then boto3", stock_then_upload),
        Contender(
            "torch DCP through fsspec",
            lambda folder: dcp.save(live.for_dcp(state=False), checkpoint_id=bucket / folder.name),
        ),
    ]


def downloaded_bytes(live: Training, bucket: Bucket) -> int:
    """What one load fetches on all ranks, as proxies count it. They are slow, so this load is not timed."""
    dts.save_model(live.model, bucket / "counted")
    with Proxy(bucket.endpoint) as proxy:
        Bucket(proxy.endpoint, bucket.name).use()
        dts.load_model(live.model, bucket / "counted")
        bucket.use()
    by_rank: list = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, sum(request.received for request in proxy.requests))
    return sum(by_rank)


def measure(engine: str, scale: float, scratch: Path, rounds: int, *, peers: bool, count: int) -> dict[str, dict]:
    """The tables, by task. The load's bytes are those that it downloads."""

    def work(rank: int) -> dict[str, dict]:
        live, place = Training(engine, partial(llama, scale), train=False, optimize=False), InBucket(bucket.use())
        contenders = exports(live, bucket)
        found = {"export to a bucket": compare(contenders if peers else contenders[:2], scratch, rounds, place)}
        load = Contender(OURS, lambda folder: dts.load_model(live.model, bucket / folder.name), contenders[0].run)
        found["load from a bucket"] = compare([load], scratch, rounds, place)
        if peers:
            found["load from a bucket"][OURS]["bytes"] = downloaded_bytes(live, bucket)
        return found

    with Server(scratch / "minio", minio=True) as server:
        bucket = Bucket.new(server.endpoint)
        found = ranks.run(work, count, limit=3600)[0]
    shutil.rmtree(scratch / "minio")
    return found
