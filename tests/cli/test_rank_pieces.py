"""Safetensors files from torch's HuggingFaceStorageWriter, which may hold one rank's pieces under whole names."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

import dist_tiedsave as dts
from tests.support.cli import text
from tests.support.models import assert_same, llama, weights
from tests.support.ranks import run

pytestmark = pytest.mark.skipif(not hasattr(dcp, "QuantizedHuggingFaceStorageReader"), reason="needs torch 2.9")


def test_pieces_are_refused_under_any_name_and_whole_tensors_are_read(tmp_path):
    def work(rank):
        torch.distributed.init_process_group("gloo")
        state = fully_shard(llama(tied=False)).state_dict()
        for folder, joins in (("pieces", False), ("joined", True)):
            writer = dcp.HuggingFaceStorageWriter(
                str(tmp_path / folder), save_distributed=True, enable_consolidation=joins
            )
            dcp.save(state, storage_writer=writer)

    run(work)
    files = sorted((tmp_path / "pieces").glob("*.safetensors"))
    renamed = [shutil.copy(file, tmp_path / f"{rank}.safetensors") for rank, file in enumerate(files)]
    for path in (tmp_path / "pieces", *files, *renamed):
        for command in (["verify", path], ["consolidate", path, tmp_path / "out"]):
            printed = text(*command, status=2)
            assert "DCP_SHARDING_INFO" in printed and "enable_consolidation=True" in printed
    for path in (tmp_path / "pieces", *files):
        with pytest.raises(dts.UnsupportedError, match="only one rank's pieces"):
            dts.load_model(llama(tied=False), path)

    dcp.save(weights(llama(tied=False)), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "whole")))
    for folder in ("whole", "joined"):
        model = llama(1, tied=False)
        text("verify", tmp_path / folder)
        text("consolidate", tmp_path / folder, tmp_path / f"from {folder}")
        dts.load_model(model, tmp_path / f"from {folder}")
        assert_same(weights(model), weights(llama(tied=False)))
