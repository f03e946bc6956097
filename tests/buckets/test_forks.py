"""obstore hangs in a process that was forked after its parent had used it."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

import dist_tiedsave as dts
from tests.support.ranks import run


def in_forked_worker(read):
    return list(DataLoader([0], num_workers=1, multiprocessing_context="fork", timeout=30, collate_fn=lambda _: read()))


def test_a_dataset_reads_through_obstore_in_forked_workers_after_a_save(bucket):
    def work(rank):
        import obstore

        def read():
            import obstore.exceptions

            store = obstore.store.S3Store(bucket.name, client_options={"allow_http": True})
            with pytest.raises(obstore.exceptions.AlreadyExistsError):
                obstore.put(store, "sample", b"other", mode="create")
            return bytes(obstore.get(store, "sample").bytes())

        bucket.use()
        dts.save_file({"a": torch.ones(1)}, bucket / "one")
        from obstore.exceptions import BaseError

        assert BaseError is obstore.exceptions.BaseError
        return in_forked_worker(read)

    bucket.put("sample", b"text")
    assert run(work, 1) == [[b"text"]]


def test_a_forked_worker_loads_from_a_bucket_after_a_save(bucket):
    def work(rank):
        bucket.use()
        dts.save_file({"a": torch.ones(1)}, bucket / "one")
        return in_forked_worker(lambda: dts.load_file(bucket / "one")["a"].item())

    assert run(work, 1) == [[1.0]]


def test_where_no_copy_of_obstore_can_be_loaded_a_save_works_and_a_fork_is_refused(bucket):
    def work(rank):
        def refuse(name):
            raise PermissionError(name)

        os.memfd_create = refuse
        bucket.use()
        dts.save_file({"a": torch.ones(1)}, bucket / "one")
        with pytest.raises(Exception, match=r"This process was forked.*spawn"):
            in_forked_worker(lambda: dts.load_file(bucket / "one"))

    run(work, 1)
