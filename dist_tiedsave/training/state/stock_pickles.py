"""The pickles of optimizers and schedulers that a framework loads with weights_only=True, and may then refuse.

| a file holds                                       | then                                                       |
|----------------------------------------------------|------------------------------------------------------------|
| numpy's scalars and arrays                         | it loads                                                   |
| a plain object from the optimizer's own package    | it loads, and none of the class's code runs                |
| anything else that torch does not know             | the save is refused                                        |
| the same, where the script can load it in full     | the save says what the load will need                      |
"""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from dist_tiedsave.compat.numpy import harmless_globals
from dist_tiedsave.core.errors import UnsupportedError, abbreviate
from dist_tiedsave.core.log import warn_once
from dist_tiedsave.engines.optimizer import innermost
from dist_tiedsave.hosts import Role
from dist_tiedsave.storage import disk
from dist_tiedsave.training.run import Run
from dist_tiedsave.transfer.job_store import world

_CODE_THAT_UNPICKLES = ("__new__", "__reduce__", "__reduce_ex__", "__setstate__", "__del__", "__slots__")


def check_scheduler_file(run: Run, name: str, data: bytes) -> None:
    """For the file that we write of a scheduler."""
    if run.front_end.role_of(name) is Role.SCHEDULER:
        _refuse_or_mention(run, name, _unknown_globals(io.BytesIO(data)))


def check_stock_files(run: Run, folder: Path) -> None:
    """Once the stock save has written the optimizers and the schedulers into `folder`."""
    for name, unknown in _unknown_in(run, folder).items():
        _refuse_or_mention(run, name, unknown - harmless_globals().keys() - _own_classes(run, unknown).keys())


def _refuse_or_mention(run: Run, name: str, unknown: set[str]) -> None:
    if not unknown or run.has_own_unpickling:
        return
    cause = f"{name} holds {abbreviate(sorted(unknown))}, which a resume does not read, since it has weights_only=True"
    remedy = "If you trust them, pass them to torch.serialization.add_safe_globals at the start of the script."
    # Accelerate's load_state takes options for torch.load, which do not reach FSDP's optimizer files.
    is_fsdps = run.engine.is_fsdp and run.front_end.role_of(name) is Role.OPTIMIZER
    if is_fsdps or not run.front_end.unpickles_objects_in_full:
        raise UnsupportedError(f"This checkpoint could not be resumed, so it is not saved: {cause}", remedy=remedy)
    if world()[0] == 0:
        warn_once(f'{cause}. {remedy} Or resume with load_kwargs={{"weights_only": False}}.')


@contextmanager
def readable(run: Run, folder: Path) -> Iterator[None]:
    """Around the stock load of the files that `check_stock_files` has passed."""
    unknown = set[str]().union(*_unknown_in(run, folder).values())
    made: list[tuple[Any, type]] = []
    allowed = {name: _stand_in(cls, made) for name, cls in _own_classes(run, unknown).items()}
    if unknown & harmless_globals().keys():
        allowed |= harmless_globals()
    already = torch.serialization.get_safe_globals()  # the end of the block would take these off the list too
    added: list[Any] = [(value, name) for name, value in allowed.items() if (value, name) not in already]
    with torch.serialization.safe_globals(added):
        yield
    for instance, cls in made:
        instance.__class__ = cls  # one with no attributes is given no state


def _stand_in(cls: type, made: list[tuple[Any, type]]) -> type:
    """torch lets a pickle call any class that it may name. Calling this one does nothing."""

    class StandIn:
        def __new__(kind) -> Any:
            made.append((instance := object.__new__(kind), cls))
            return instance

        def __setstate__(self, attributes: dict[str, Any]) -> None:
            vars(self).update(attributes)
            self.__class__ = cls

    return StandIn


def _own_classes(run: Run, names: set[str]) -> dict[str, type]:
    """Those that only hold attributes, and come from the package of a live optimizer, as GaLore's projector does."""
    packages = {type(innermost(optimizer)).__module__.partition(".")[0] for optimizer in run.real_optimizers()}
    found = {}
    for name in names:
        module, _, attribute = name.rpartition(".")
        cls = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
        if not isinstance(cls, type) or cls.__module__.partition(".")[0] not in packages - {"torch"}:
            continue
        if not any(method in vars(base) for base in cls.__mro__[:-1] for method in _CODE_THAT_UNPICKLES):
            found[name] = cls
    return found


def _unknown_in(run: Run, folder: Path) -> dict[str, set[str]]:
    """By file. DeepSpeed unpickles its optimizer's files in full."""
    roles = [Role.SCHEDULER] if run.engine.is_deepspeed else [Role.SCHEDULER, Role.OPTIMIZER]
    names = [name for name in disk.names_in(folder) if run.front_end.role_of(name) in roles]
    return {name: _unknown_globals(disk.real_path(folder / name)) for name in names}


def _unknown_globals(file: Path | io.BytesIO) -> set[str]:
    with suppress(ValueError, RuntimeError):  # a subclass has written it in its own format, and reads it itself
        return set(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    return set()
