"""The run that wrote `quantized/` and `quantized.json`. As the rest of this folder, they are never written again.

python -m tests.storage.format_2.write_quantized
"""

import json
from pathlib import Path

import torch

import dist_tiedsave as dts
from tests.support.models import digest

HERE = Path(__file__).parent


def tiny_run():
    """bitsandbytes quantizes the state of the matrix, and not that of the bias."""
    from bitsandbytes.optim import AdamW8bit

    model = torch.nn.Linear(64, 65)
    return {"model": model, "optimizer": AdamW8bit(model.parameters())}


def digest_of_state(live):
    states = live["optimizer"].state.items()
    tensors = {f"{key}/{param.ndim}": value for param, state in states for key, value in state.items() if key != "step"}
    return digest(dict(sorted(tensors.items())))


if __name__ == "__main__":
    live = tiny_run()
    for _ in range(3):
        live["model"](torch.randn(4, 64)).square().sum().backward()
        live["optimizer"].step()
    dts.Checkpointer(HERE / "quantized", live).save(3)
    (HERE / "quantized.json").write_text(json.dumps(digest_of_state(live)) + "\n")
