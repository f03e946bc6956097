"""What the sweep's fork server does once, so that each of its thousand ranks need not."""

from tests.support import preload  # noqa: F401

# isort: split
import contextlib
import gc
import tempfile

from accelerate.state import AcceleratorState, PartialState
from sentence_transformers import SentenceTransformerTrainer  # noqa: F401
from trl import DPOTrainer, GRPOTrainer, RewardTrainer, SFTTrainer  # noqa: F401

from tests.differential import around_saves, cases, compare, scripts  # noqa: F401

# Libraries import and cache much at their first use. This stock run makes no process group, which a fork would break.
with tempfile.TemporaryDirectory() as _folder, contextlib.redirect_stdout(None):
    PartialState(cpu=True)
    _case = cases.BY_NAME["peft/lora/single"]
    _script = scripts.script_of(_case)
    _trainer = _script.trainer(0, scripts.common_arguments(_case, _folder))
    _trainer.train()
    _script.reload(f"{_folder}/checkpoint-{scripts.STEPS}")
AcceleratorState._reset_state(reset_partial_state=True)
gc.collect()
gc.freeze()
