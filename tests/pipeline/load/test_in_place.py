"""A load reaches the very memory that the next step computes with, also where CUDA would keep hold of it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import dist_tiedsave as dts
from tests.support.models import llama
from tests.support.ranks import run
from tests.support.training import batch


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
def test_a_resume_fills_the_step_counts_that_a_captured_graph_would_hold(tmp_path, kind):
    def after(steps):
        model = torch.nn.Linear(2, 2)
        optimizer = kind(model.parameters())
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        tensors = [value for state in optimizer.state.values() for value in state.values()]
        return dts.Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}), tensors

    (first, saved), (second, held) = after(5), after(2)
    first.save(5)
    second.resume()
    torch.testing.assert_close(held, saved, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp1_computes_with_the_loaded_weights_where_its_shard_is_a_copy(tmp_path, ranks):
    def work(rank):
        dist.init_process_group("gloo")
        model = FullyShardedDataParallel(llama(1), device_id=torch.device("cpu"), use_orig_params=True)
        model.check_is_root()
        flat = model._handle.flat_param
        flat._local_shard = flat._local_shard.clone()  # as CPU offload does, to pin it
        dts.load_model(model, tmp_path)
        with torch.no_grad():
            return model(**batch(0)).logits

    dts.save_model(llama(0), tmp_path)
    torch.testing.assert_close(run(work, ranks)[0], llama(0)(**batch(0)).logits)
