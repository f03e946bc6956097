"""All the training state in a checkpoint of stock Accelerate, Trainer or DeepSpeed, or of another tool.

Accelerate numbers its models, optimizers and schedulers. The others have one of each.

| kind               | model 0                          | optimizer 0                   |
|--------------------|----------------------------------|-------------------------------|
| plain              | model.safetensors, or an adapter | optimizer.bin or optimizer.pt |
| deepspeed          | the folder of a tag              | the same                      |
| FULL_STATE_DICT    | pytorch_model_fsdp.bin           | optimizer.bin                 |
| SHARDED_STATE_DICT | pytorch_model_fsdp_0/            | optimizer_0/                  |
"""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dist_tiedsave.core.errors import UnsupportedError
from dist_tiedsave.core.names import ADAPTER, numbered
from dist_tiedsave.core.tensors import TensorSpec
from dist_tiedsave.foreign.checkpoint import Checkpoint
from dist_tiedsave.foreign.dcp import DcpFiles
from dist_tiedsave.foreign.detect import WeightSource
from dist_tiedsave.foreign.optimizer_state import SavedOptimizer, from_state_dict
from dist_tiedsave.foreign.pickles import load_pickle, read_pickles
from dist_tiedsave.foreign.read import read_safetensors, read_source
from dist_tiedsave.foreign.stock_folder import Kind, deepspeed_tag, ranks_with_rng_files
from dist_tiedsave.foreign.subfolders import main_weights, sentence_modules
from dist_tiedsave.foreign.verl import VerlFiles
from dist_tiedsave.foreign.zero import ZeroFiles, client_state_in
from dist_tiedsave.foreign.zero_whole import ZeroCheckpoint
from dist_tiedsave.format.run_state import PLAIN, EngineName, Names
from dist_tiedsave.hosts import FrontEnd
from dist_tiedsave.hosts.accelerate import ACCELERATE
from dist_tiedsave.hosts.deepspeed import DEEPSPEED
from dist_tiedsave.hosts.other_tools import DCP_SCRIPT, OTHER_TOOLS, VERL
from dist_tiedsave.hosts.trainer import TRAINER
from dist_tiedsave.storage import disk
from dist_tiedsave.storage.folder import open_folder
from dist_tiedsave.storage.records import read_progress

# The weights, the optimizer state and the schedulers, and what only their engine needs.
_IN_STOCK_RUN = re.compile(
    r"(pytorch_)?model(_\d+)?([-.].*|/.*)?|(.*/)?adapter_model\..*|pytorch_model_fsdp.*|global_step\d+.*"
    r"|optimizer(_\d+)?(\.pt|\.bin|/.*)|scheduler(_\d+)?\.(pt|bin)|latest.*|zero_to_\w+\.py|\.?tiedsave.*"
)


@dataclass(frozen=True)
class SavedScheduler:
    state: dict[str, Any]
    # Accelerate may step it once for each process. An engine's or Trainer's is stepped once.
    is_accelerates: bool = False


@dataclass
class StockRun:
    front_end: FrontEnd
    ranks: int
    engine: EngineName = PLAIN
    # Each model's weights, by the stem that they would have in one of our checkpoints of that model alone.
    models: list[dict[str, Checkpoint]] = field(default_factory=list)
    # Each optimizer, with the number of the model whose names it has.
    optimizers: list[tuple[int, SavedOptimizer]] = field(default_factory=list)
    schedulers: list[SavedScheduler] = field(default_factory=list)
    # What a script has called them, where it saved them under keys of its own.
    names: Names | None = None
    # The optimizer steps done, where something other than the optimizer has counted them.
    step: int | None = None
    client_state: dict[str, Any] = field(default_factory=dict)
    # Where the config and the tokenizer are, if not at the root.
    side_folder: Path | None = None
    # What the user should know of how it was read.
    notes: list[str] = field(default_factory=list)


def read_stock_run(path: Path, front_end: FrontEnd, kind: Kind, *, lazy: bool) -> StockRun:
    """With `lazy`, a piece of torch.distributed.checkpoint is looked up only when it is used."""
    if kind == "per rank":
        raise UnsupportedError(f"{path} holds FSDP's per-rank files, which do not record where their pieces belong.")
    if front_end in OTHER_TOOLS:
        return _read_verl(path) if front_end is VERL else _read_dcp_script(path, lazy=lazy)
    run = StockRun(front_end, ranks_with_rng_files(path, front_end))
    if front_end.progress_file:
        run.step = read_progress(path, front_end)[0]
    for file in _series(lambda n: path / front_end.scheduler_file(n)):
        run.schedulers.append(SavedScheduler(load_pickle(file), is_accelerates=front_end is ACCELERATE))

    if kind == "deepspeed":
        _read_deepspeed(run, path)
    elif kind == "SHARDED_STATE_DICT":
        run.engine = EngineName.FSDP
        folders = _series(lambda n: path / f"pytorch_model_fsdp_{n}")
        run.models = [{"model": DcpFiles(folder, lazy=lazy).weights()} for folder in folders]
        for number, folder in enumerate(_series(lambda n: path / f"optimizer_{n}")):
            found = list(DcpFiles(folder, lazy=lazy).optimizers().values())
            if len(found) != 1:
                raise UnsupportedError(f"{folder} was written by an optimizer that has a state_dict() of its own.")
            run.optimizers.append((number, found[0]))
    elif kind == "FULL_STATE_DICT":
        run.engine = EngineName.FSDP
        files = list(_series(lambda n: path / f"{numbered('pytorch_model_fsdp', n)}.bin"))
        run.models = [{"model": read_pickles(file)} for file in files]
        run.optimizers = list(enumerate(_pickled_optimizers(path, "bin")))
    else:
        run.models = list(itertools.takewhile(bool, (plain_weights(path, n) for n in itertools.count())))
        run.optimizers = [(0, saved) for saved in _pickled_optimizers(path, "pt" if front_end is TRAINER else "bin")]

    scaler = load_pickle(path / "scaler.pt") if disk.exists(path / "scaler.pt") else {}
    if run.optimizers and scaler.get("scale"):
        run.optimizers[0][1].counters["cur_scale"] = scaler["scale"]
    return run


def other_files(path: Path, front_end: FrontEnd) -> list[str]:
    """What a StockRun leaves out: the random states, Trainer's state, registered objects and whatever hooks wrote."""
    if front_end is DEEPSPEED or front_end in OTHER_TOOLS:
        return []  # DeepSpeed's folder may be a whole run's, and nothing here reads the other tools' small files
    return [name for name in disk.files_under(path) if not _IN_STOCK_RUN.fullmatch(name)]


def plain_weights(path: Path, number: int) -> dict[str, Checkpoint]:
    """Empty if that model has none here, as when a hook has saved it in a way of its own."""
    folder, stem = open_folder(path), numbered("model", number)
    if not number and (modules := _sentence_weights(path)):
        return modules
    places = [stem]
    if number:
        places.append(f"{stem}/model")  # where our bare hook puts a further model
    for stored in places:
        if folder.has_set(stored):
            return {"model": read_safetensors(folder, folder.listing(stored))}
    for name in (f"{numbered('pytorch_model', number)}.bin", f"{numbered('pytorch_model', number)}.bin.index.json"):
        if disk.exists(path / name):
            return {"model": read_pickles(path / name)}
    if number:
        return {}
    adapters = {}
    for subfolder in ("", *(file.parent.name for file in disk.glob(path, f"*/{ADAPTER}.*"))):
        stem = posixpath.join(subfolder, ADAPTER)
        if folder.has_set(stem):
            adapters[stem] = read_safetensors(folder, folder.listing(stem))
        elif disk.exists(path / f"{stem}.bin"):
            adapters[stem] = read_pickles(path / f"{stem}.bin")
    return adapters


def _sentence_weights(path: Path) -> dict[str, Checkpoint]:
    """sentence-transformers' Trainer saves each module into its own folder."""
    weights = {}
    for module in sentence_modules(path):
        if source := main_weights(path / module.folder):
            stem = ADAPTER if ADAPTER in (source.stem, source.path.stem) else "model"
            weights[posixpath.join(module.folder, stem)] = read_source(source)
    return weights


def _read_deepspeed(run: StockRun, path: Path) -> None:
    first = deepspeed_tag(path)
    assert first
    further = _series(lambda n: path / f"pytorch_model_{n + 1}") if run.front_end is ACCELERATE else ()
    for number, tag in enumerate([first, *further]):
        files = ZeroFiles(tag)
        checkpoint = ZeroCheckpoint(files)
        run.models.append({"model": checkpoint.weights(masters=False)})
        if optimizer := checkpoint.optimizer():
            run.optimizers.append((number, optimizer))
        if number == 0:
            run.engine, run.ranks = EngineName.of_zero(files.stage), files.ranks
            run.client_state = client_state_in(files.state) if run.front_end is DEEPSPEED else {}
            run.step = files.state["global_steps"] if run.step is None else run.step
        # Stock Trainer also writes the engine's scheduler to a file, and so does Accelerate if it has wrapped it.
        if (own := files.state.get("lr_scheduler")) is not None and not any(own == s.state for s in run.schedulers):
            run.schedulers.append(SavedScheduler(own))


def _read_verl(path: Path) -> StockRun:
    files = VerlFiles(path)
    weights = files.weights()
    run = StockRun(VERL, files.ranks, EngineName.FSDP, [{"model": weights}], step=files.step())
    run.side_folder = WeightSource("verl", path, path).side_folder
    if optimizer := files.optimizer(weights):
        run.optimizers.append((0, optimizer))
    if scheduler := files.scheduler():
        run.schedulers.append(SavedScheduler(scheduler))
    return run


def _read_dcp_script(path: Path, *, lazy: bool) -> StockRun:
    files = DcpFiles(path, lazy=lazy)
    weights, named_optimizers, schedulers = files.weights(), files.optimizers(), files.schedulers()
    optimizers = list(named_optimizers.values())
    if weights.branches:
        # The optimizers' names prove which of several state dicts is the model that they train.
        states = [item for optimizer in optimizers for item in optimizer.states.items()]
        moments = [(name, value) for name, state in states for value in state.values() if isinstance(value, TensorSpec)]
        weights = weights.where_names_prove({name: moment.shape for name, moment in moments})
    run = StockRun(DCP_SCRIPT, files.ranks, EngineName.FSDP, [{"model": weights}], notes=weights.note_of_beside())
    run.optimizers = [(0, optimizer) for optimizer in optimizers]
    # torchtitan saves the position alone. With the rates, a resume can tell whether the live schedule is the same.
    rates = [group.options["lr"] for optimizer in optimizers for group in optimizer.groups]
    run.schedulers = [SavedScheduler({"_last_lr": rates} | state) for state in schedulers.values()]
    if len(optimizers) > 1 or len(schedulers) > 1:
        run.names = Names(["model"], list(named_optimizers), list(schedulers))
    return run


def _pickled_optimizers(path: Path, suffix: str) -> Iterator[SavedOptimizer]:
    for file in _series(lambda n: path / f"{numbered('optimizer', n)}.{suffix}"):
        yield from_state_dict(load_pickle(file), file, [file])


def _series(path_of: Callable[[int], Path]) -> Iterator[Path]:
    """Stock numbers its files from 0, with no gaps."""
    return itertools.takewhile(disk.exists, map(path_of, itertools.count()))
