"""An export under AutoTP and AutoEP, beside the stock way to the same `from_pretrained` folder."""

from pathlib import Path

import torch
import torch.distributed as dist

import dist_tiedsave as dts
from benchmarks.contenders import FLOOR, OURS, write_own
from benchmarks.measure import Contender, compare
from benchmarks.models import llama, mixtral, randomize
from tests.support import parallel, ranks


def gather_experts(engine: object) -> dict[str, torch.Tensor]:
    """DeepSpeed has no export for AutoEP. This is the least that a script has to do: gather, fuse and rename."""
    found = {}
    state = engine.module.state_dict()
    for name, value in state.items():
        if name.endswith(("experts.w1", "experts.w2")):
            own = value if name.endswith("w2") else torch.cat([value, state[name[:-1] + "3"]], dim=1)
            whole = own.new_empty(dist.get_world_size(), *own.shape) if dist.get_rank() == 0 else None
            dist.gather(own, None if whole is None else list(whole))
            if whole is not None:
                found[name[:-2] + ("down_proj" if name.endswith("w2") else "gate_up_proj")] = whole.flatten(0, 1)
        elif not name.endswith(("experts.w3", "gate.gate.weight")):
            found[name.replace("router.gate", "gate")] = value
    return found


def measure(kind: str, scale: float, scratch: Path, rounds: int) -> dict[str, dict]:
    """On 2 ranks under ZeRO-0, in bf16. One layer of the experts has 176 MB."""

    def work(rank: int) -> dict[str, dict]:
        model = llama(scale, torch.bfloat16) if kind == "autotp" else mixtral(8, 1024, 3584, 3, torch.bfloat16)
        randomize([param.data for param in model.parameters()])
        engine = parallel.start(f"{kind}:2:0", precision="bf16", model=model).model

        def stock(folder: Path) -> None:
            state_dict = engine._consolidated_16bit_state_dict() if kind == "autotp" else gather_experts(engine)
            if rank == 0:
                model.save_pretrained(folder, state_dict=state_dict)

        own = [param.detach() for param in model.parameters() if rank == 0 or is_split(param)]
        contenders = [
            Contender(OURS, lambda folder: dts.save_model(engine, folder)),
            Contender("gather + save_pretrained", stock),
            Contender(FLOOR, lambda folder: write_own(own, folder)),
        ]
        return compare(contenders, scratch, rounds)

    return ranks.run(work, 2, limit=3600)[0]


def is_split(param: torch.Tensor) -> bool:
    return getattr(param, "tensor_model_parallel", False) or not getattr(param, "allreduce", True)
