"""A rank that runs one start after another, each with objects of its own."""

import contextlib
import gc
import traceback

import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed

import dist_tiedsave as dts
from tests.loops import by_hand, with_trainer
from tests.loops.model import Model
from tests.loops.starts import Killed, Trace


def serve(connection, rank, ranks):
    if ranks > 1:
        dist.init_process_group("gloo")
    while True:
        connection.send(run(connection.recv(), rank))
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        gc.collect()  # ends the workers of a loader that was left in the middle of a pass


def run(start, rank):
    trace = Trace()
    set_seed(start.seed(rank))
    model = Model(trace.note)
    front_end = with_trainer if start.script.front_end == "trainer" else by_hand
    try:
        with contextlib.ExitStack() as cleanup:
            front_end.train(start, rank, trace, model, cleanup)
    except Killed:
        trace.end = "killed"
    except Exception as error:
        traceback.print_exc()
        names_a_way_on = "fresh=" in str(error) or "strict=False" in str(error)
        is_refusal = isinstance(error, dts.MismatchError) and names_a_way_on and not trace.batches
        trace.end, trace.message = "refused" if is_refusal else "failed", f"{type(error).__name__}: {error}"
    trace.weights = model.weights()
    return trace
