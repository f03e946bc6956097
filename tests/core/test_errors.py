"""An UnsupportedError keeps its cause apart from its remedy, wherever it travels."""

import pickle

import pytest
import torch
import torch.distributed as dist

import dist_tiedsave as dts
from dist_tiedsave.transfer.job_store import Failure, report_failure

CAUSE, REMEDY = "St. John's layer is sparse", "Make it dense. Then save again."


def test_a_cause_with_a_full_stop_in_it_stays_whole(tmp_path):
    with pytest.raises(dts.UnsupportedError) as raised:
        dts.save_file({"no. 1": torch.eye(2).to_sparse()}, tmp_path / "out.safetensors")
    assert raised.value.cause == "no. 1 is sparse or nested, which safetensors cannot hold"
    assert str(raised.value) == "no. 1 is sparse or nested, which safetensors cannot hold. Make it dense first."


def test_text_alone_is_the_message_and_the_cause():
    error = dts.UnsupportedError(f"{CAUSE}.")
    assert (str(error), error.args, error.cause, error.remedy) == (f"{CAUSE}.", (f"{CAUSE}.",), CAUSE, None)


def test_cause_and_remedy_survive_pickling():
    error = pickle.loads(pickle.dumps(dts.UnsupportedError(f"{CAUSE}.", remedy=REMEDY)))
    assert (str(error), error.cause, error.remedy) == (f"{CAUSE}. {REMEDY}", CAUSE, REMEDY)


def test_a_rank_that_was_cut_off_gets_the_cause_and_the_remedy():
    store = dist.HashStore()
    report_failure(store, "save", Failure("UnsupportedError", f"On rank 1: {CAUSE}. {REMEDY}", REMEDY))
    with pytest.raises(dts.UnsupportedError) as raised:
        report_failure(store, "save", Failure("RankError", "A rank died.")).raise_from(None)
    error = raised.value
    assert (str(error), error.cause) == (f"On rank 1: {CAUSE}. {REMEDY}", f"On rank 1: {CAUSE}")
