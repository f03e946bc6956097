"""A training job, and every way of saving and loading it."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch.distributed.checkpoint import state_dict as dcp_state

import dist_tiedsave as dts
from benchmarks.measure import Contender, compare
from benchmarks.models import randomize
from tests.support import engines

OURS, FLOOR = "dist_tiedsave", "floor: own bytes"
CHUNK = 8 << 20


class Training:
    """ZeRO-3 in bf16, or FSDP2 or DDP in fp32, after one step of AdamW if it is to `train`."""

    def __init__(self, engine: str, build: Callable, *, train: bool = True, optimize: bool = True) -> None:
        self.is_zero, self.is_ddp = engine == "zero3", engine in ("ddp", "single")
        zero = {"stage3_gather_16bit_weights_on_model_save": True, "sub_group_size": 10**9}
        zero |= {"reduce_bucket_size": 5_000_000, "stage3_param_persistence_threshold": 100_000}
        self.accelerator = engines.start(engine, "bf16" if self.is_zero else "no", zero=zero)
        model = build(torch.bfloat16 if self.is_zero else torch.float32)
        self.optimizer = None
        if not dist.is_initialized():  # the timing has barriers, also for one process
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if optimize:
            randomize([param.data for param in model.parameters()])
            self.model, self.optimizer = engines.prepare(self.accelerator, engine, model)
        else:
            self.model = self.accelerator.prepare(model)
            randomize(self.own_weights())
        if train:
            self.step()

    def step(self) -> None:
        tokens = torch.randint(64, (1, 8), device=self.accelerator.device)
        self.accelerator.backward(self.model(input_ids=tokens, labels=tokens).loss)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def stock_save(self, folder: Path) -> None:
        Accelerator.save_state(self.accelerator, str(folder))

    def own_weights(self) -> list[torch.Tensor]:
        return [param.ds_tensor.detach() if self.is_zero else self._own(param) for param in self.model.parameters()]

    def _own(self, value: torch.Tensor) -> torch.Tensor:
        """Under DDP, an even share."""
        if self.is_ddp:
            return value.detach().view(-1).tensor_split(dist.get_world_size())[dist.get_rank()]
        return value.to_local().detach()

    def own_state(self) -> list[torch.Tensor]:
        """An even share of the tensors that we write. Under ZeRO the weights are there beside their masters."""
        return self.least_state() + (self.own_weights() if self.is_zero else [])

    def least_state(self) -> list[torch.Tensor]:
        """What resuming needs."""
        moments = [value for state in self.optimizer.state.values() for value in state.values() if value.ndim]
        if self.is_zero:
            return [tensor.detach() for tensor in (*self.model.optimizer.fp32_partitioned_groups_flat, *moments)]
        return self.own_weights() + [self._own(moment) for moment in moments]

    def for_dcp(self, *, state: bool) -> dict:
        """It knows nothing of ZeRO, so there it is given each rank's flat tensors, which only this job could read."""
        if self.is_zero:
            tensors = self.least_state() if state else self.own_weights()
            return {f"{dist.get_rank()}.{number}": tensor for number, tensor in enumerate(tensors)}
        if not state:
            return {"model": dcp_state.get_model_state_dict(self.model)}
        return dict(zip(("model", "optimizer"), dcp_state.get_state_dict(self.model, self.optimizer), strict=True))


def chunks(tensors: list[torch.Tensor]):
    return (part for tensor in tensors for part in tensor.view(-1).view(torch.uint8).split(CHUNK))


def write_own(tensors: list[torch.Tensor], folder: Path, *, tuned: bool = True) -> None:
    """No format and no checksum. If `tuned`, with the same preallocation and early write-back as ours."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / str(dist.get_rank()), "wb", buffering=0) as file:
        if tuned:
            os.posix_fallocate(file.fileno(), 0, sum(tensor.nbytes for tensor in tensors))
        for part in chunks(tensors):
            file.write(part.cpu().numpy())
            if tuned:
                os.posix_fadvise(file.fileno(), max(0, file.tell() - 4 * CHUNK), 4 * CHUNK, os.POSIX_FADV_DONTNEED)
        os.fsync(file.fileno())


def read_own(tensors: list[torch.Tensor], folder: Path) -> None:
    with open(folder / str(dist.get_rank()), "rb", buffering=0) as file:
        for part in chunks(tensors):
            on_cpu = part.cpu()
            file.readinto(on_cpu.numpy())
            part.copy_(on_cpu)


def export(live: Training, *, peers: bool = True) -> list[Contender]:
    accelerator, model = live.accelerator, live.model

    def save_pretrained(folder: Path) -> None:
        state_dict = accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            accelerator.unwrap_model(model).save_pretrained(folder, state_dict=state_dict)

    ours_and_floor = [
        Contender(OURS, lambda folder: dts.save_model(model, folder)),
        Contender(FLOOR, lambda folder: write_own(live.own_weights(), folder)),
    ]
    others = [
        Contender(f"{FLOOR}, untuned", lambda folder: write_own(live.own_weights(), folder, tuned=False)),
        Contender(f"{OURS}, writers=1", lambda folder: dts.save_model(model, folder, writers=1)),
        Contender("accelerator.save_model", lambda folder: accelerator.save_model(model, folder)),
        Contender("get_state_dict + save_pretrained", save_pretrained),
        Contender("torch DCP", lambda folder: dcp.save(live.for_dcp(state=False), checkpoint_id=folder)),
    ]
    return ours_and_floor + others * peers


def measure_state(live: Training, scratch: Path, rounds: int) -> dict[str, dict]:
    accelerator, stock_save = live.accelerator, live.stock_save

    def dcp_save(folder: Path) -> None:
        dcp.save(live.for_dcp(state=True), checkpoint_id=folder)

    def dcp_load(folder: Path) -> None:
        state = live.for_dcp(state=True)
        dcp.load(state, checkpoint_id=folder)
        if not live.is_zero:
            dcp_state.set_state_dict(
                live.model, live.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )

    def floor_save(folder: Path) -> None:
        write_own(live.own_state(), folder)

    results = {}
    with dts.register(accelerator):
        saves = {OURS: accelerator.save_state, "stock": stock_save, "torch DCP": dcp_save, FLOOR: floor_save}
        results["save_state"] = compare([Contender(*item) for item in saves.items()], scratch, rounds)
        loads = [
            Contender(OURS, accelerator.load_state, accelerator.save_state),
            Contender("stock", lambda folder: Accelerator.load_state(accelerator, str(folder)), stock_save),
            Contender("torch DCP", dcp_load, dcp_save),
            Contender(FLOOR, lambda folder: read_own(live.own_state(), folder), floor_save),
        ]
        results["load_state"] = compare(loads, scratch, rounds)
    return results


def measure_saves(live: Training, scratch: Path, rounds: int) -> dict[str, dict]:
    with dts.register(live.accelerator):
        saves = [Contender(OURS, live.accelerator.save_state), Contender("stock", live.stock_save)]
        return compare(saves, scratch, rounds)
