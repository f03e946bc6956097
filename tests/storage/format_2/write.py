"""The runs that wrote all other files in this folder. The tests resume them.

Those files stand for the first release of format version 2, so they are never written again. This was the command:

    python -m tests.storage.format_2.write
"""

from tests.support import environment  # noqa: F401

# isort: split
import json
from pathlib import Path

from tests.storage.format_1.write import SAVED_AT, STEPS, tiny_llama
from tests.support.models import digest
from tests.support.ranks import run
from tests.support.training import job, linear_decay

HERE = Path(__file__).parent
# ZeRO-2 cuts one flat buffer of all parameters into stripes, and FSDP2 cuts each parameter.
RANKS = {"zero2": 3, "fsdp2": 2}


def tiny_job(engine, seed):
    return job(engine, model=tiny_llama, seed=seed, scheduler=linear_decay(40))


def write(engine):
    def work(rank):
        live = tiny_job(engine, 0)
        live.train(range(SAVED_AT))
        live.accelerator.save_state(HERE / engine)
        return {"weights": digest(live.weights()), "losses": live.train(range(SAVED_AT, STEPS))}

    return run(work, RANKS[engine])[0]


if __name__ == "__main__":
    (HERE / "recorded.json").write_text(json.dumps({engine: write(engine) for engine in RANKS}, indent=2) + "\n")
