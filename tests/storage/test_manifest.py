"""The manifest shows damage to itself."""

import json

import pytest
import torch

import dist_tiedsave as dts
from tests.support.histories import Job


def test_no_flipped_bit_changes_what_is_resumed(tmp_path):
    Job(tmp_path).save(3)
    path, live = tmp_path / "checkpoint-3/tiedsave.json", Job(tmp_path)
    intact = json.dumps(json.loads(path.read_text())).encode()
    digits = [index for index, byte in enumerate(intact) if chr(byte).isdigit()]
    for index in digits:
        path.write_bytes(intact[:index] + bytes([intact[index] ^ 1]) + intact[index + 1 :])
        with pytest.raises(dts.DamagedError, match=r"tiedsave\.json"):
            live.resume(path.parent)
    assert len(digits) > 100 and live.mark != 3


def test_a_manifest_saved_again_by_an_editor_or_a_formatter_is_the_same(tmp_path):
    def start():
        live = Job(tmp_path)
        scheduler = torch.optim.lr_scheduler.LambdaLR(live.optimizer, lambda step: 1.0)
        return dts.Checkpointer(tmp_path, {"model": live.model, "optimizer": live.optimizer, "scheduler": scheduler})

    start().save(3)
    path = tmp_path / "checkpoint-3/tiedsave.json"
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    assert "1.0," in text
    path.write_bytes(text.replace("\t1.0,", "\t1,").replace("\n", "\r\n").encode("utf-8-sig"))
    assert start().resume().step == 3


@pytest.mark.parametrize(("key", "value"), [("ranks", 10**15), ("optimizers", 10**15), ("global_step", 10**30)])
def test_a_count_over_its_limit_is_refused_and_the_weights_still_load(tmp_path, key, value):
    Job(tmp_path).save(3)
    path, live = tmp_path / "checkpoint-3/tiedsave.json", Job(tmp_path)
    manifest = json.loads(path.read_text())
    manifest["state"][key] = value
    manifest.pop("checksums", None)
    path.write_text(json.dumps(manifest))
    with pytest.raises(dts.DamagedError, match=rf"tiedsave\.json has a malformed state.*<= .*{key}"):
        live.resume()
    dts.load_model(live.model, path.parent)
    assert live.mark == 3
