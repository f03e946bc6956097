"""Gives a module's own load code the effect that it has under `load_state_dict`.

Most tensors are streamed from the files into their pieces. A module with a pre-hook or a
`_load_from_state_dict` of its own is instead handed its stored tensors whole, one such module at a time.
That comes first and can be undone, since only then is it known whether the checkpoint fits. Post-hooks come last,
but for a `load_state_dict` of the model's own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from dist_tiedsave.compat import fsdp1
from dist_tiedsave.compat.base import VersionError
from dist_tiedsave.compat.deepspeed import is_partitioned
from dist_tiedsave.core.errors import TiedSaveError, UnsupportedError
from dist_tiedsave.core.log import logger
from dist_tiedsave.core.plan import check
from dist_tiedsave.core.tensors import Source, TensorSpec, torch_dtype, whole
from dist_tiedsave.core.views import copy_in, copy_out, read, same_bytes, select
from dist_tiedsave.engines.load_hooks import Keys, Site, after_post_hooks, only_copying, outermost
from dist_tiedsave.engines.model import DescribedModel, describe
from dist_tiedsave.engines.stand_ins import Held, gathered_by_stock, held_by, snapshot, standing_in
from dist_tiedsave.pipeline.load.on_disk import reserve_on_disk
from dist_tiedsave.pipeline.open.reader import CheckpointReader
from dist_tiedsave.transfer.scatter import fill, whole_on_every_rank
from dist_tiedsave.transfer.team import Team

_Values = dict[Hashable, torch.Tensor]
# Above this size, a post-hook gets whole only the tensors that stock gives it whole, and a model's own
# load_state_dict gets them in temporary files.
_MOST_BYTES_IN_MEMORY = 256 << 20
_NOTHING_LOADED = "Nothing was loaded."
_ALL_LOADED = "The weights, and any optimizer state, were already loaded. Fix that code, and load again."


class OwnCode:
    """The load code of one model. `fits` says whether the stored tensors under a prefix fit as they are."""

    def __init__(self, team: Team, model: DescribedModel, fits: Callable[[str], bool]) -> None:
        """Collective."""
        self._team, self._model, self._fits = team, model, fits
        root = Site("", model.given)
        sites = list(root.walk())
        # Handing tensors over is collective, so a hook that only some ranks have counts for all.
        names = team.decide({site.name for site in sites if site.adapts(fits)}, lambda sets: set().union(*sets))
        # A split model has only the code that libraries have for old files, which knows nothing of shares.
        self.adapting = [] if model.split else outermost(root, names)
        self.post_hooked = [site for site in sites if site.post_hooks()]
        self._same_post_hooks = team.same([site.name for site in self.post_hooked])
        self._root = root
        self._overrides = root.has_own_load_state_dict()
        self._is_override_done = False
        # Where a large model's weights are gathered for it, and where its copy of them goes.
        self._on_disk: tuple[_Values, _Values] | None = None
        self._prefixes = tuple(site.prefix for site in self.adapting)

    def may_set(self, owner: str) -> bool:
        """Whether any load code could set a tensor of the module of this name."""
        sites = [*self.adapting, *self.post_hooked]
        return self._overrides or any(f"{owner}.".startswith(site.prefix) for site in sites)

    def takes(self, name: str) -> bool:
        """Whether `adapt` loads the tensor of this name."""
        return name.startswith(self._prefixes)

    def adapt(self, opened: CheckpointReader, sources: Mapping[str, Source], keys: Keys, undo: ExitStack) -> None:
        """Loads the adapting modules, and adds to `undo` what takes that back. Collective."""
        for site in self.adapting:
            held = held_by(self._model, site)
            for place in held:
                if place.tensor.name in sources and not nn.parameter.is_lazy(place.live):
                    check(place.tensor)
            entries = self._read(opened, {n: source for n, source in sources.items() if n.startswith(site.prefix)})
            # Safetensors has no place for a module's version. But what we wrote, and fits, needs no migration.
            is_current = opened.manifest is not None and self._fits(site.prefix)
            undo.callback(snapshot(site, held))
            in_pieces = [place for place in held if place.is_in_pieces]
            with self._whole(in_pieces), _naming_the_module(site, _NOTHING_LOADED):
                site.load(entries, keys, current_version=is_current)

    def keys_after_post_hooks(self, keys: Keys) -> Keys:
        """A post-hook may strike names off the lists, and that has to be known before anything is loaded."""
        if not self.post_hooked:
            return keys
        copies = dict(nn.Module.named_modules(self._model.skeleton(), remove_duplicate=False))
        return after_post_hooks(self.post_hooked, copies, keys)

    def hand_over(self, values: Mapping[str, torch.Tensor]) -> None:
        """Gives other modules the entries that their state_dict() makes up, and checks that they took them."""
        model, root = self._model, self._model.modules[""]
        others = {name: value for name, value in values.items() if not model.tensors[name].is_extra_state}
        for name, value in values.items():
            if name not in others:
                owner = name.rpartition(".")[0]
                with _naming_the_module(Site(owner, model.modules[owner]), _ALL_LOADED):
                    model.modules[owner].set_extra_state(value)
        if not others:
            return
        for name, value in others.items():
            for piece in model.tensors[name].pieces:
                piece.data.copy_(value)
        # This call would run every hook a second time, and with most entries absent.
        if not self.adapting and not self.post_hooked:
            root.load_state_dict(others, strict=False)
            self._is_override_done = True
        now = describe(root).tensors
        for name, value in others.items():
            if not same_bytes(now[name], whole(name, value.to(now[name].dtype))):
                raise UnsupportedError(
                    f"{name} is made by the model's state_dict(), and its load_state_dict() does not take it back. "
                    "The model is now partly loaded: build it again from the files, as from_pretrained does."
                )

    def make_room(self, *, strict: bool, not_strict: str) -> None:
        """Reserves temporary files for `call_override`, if it needs any, or refuses a strict load. Collective."""
        if not self._overrides:
            return
        tensors = {place.tensor.key: place.tensor for place in self._for_override()}
        nbytes, fault = sum(tensor.nbytes for tensor in tensors.values()), None
        if nbytes > _MOST_BYTES_IN_MEMORY:
            try:
                self._on_disk = reserve_on_disk(tensors), reserve_on_disk(tensors)
            except OSError as error:
                fault = error.strerror or str(error)
        if fault := self._team.decide(fault, lambda faults: next(filter(None, faults), None)):
            cause = (
                f"The load_state_dict() of {self._root.title} needs whole weights, and the temporary folder cannot "
                f"take {2 * nbytes:,} bytes for each rank ({fault})"
            )
            if strict:
                raise UnsupportedError(
                    f"{cause}. {_NOTHING_LOADED} Set TMPDIR to a larger disk, or give {not_strict}, with which that "
                    "method is not called."
                )
            self._on_disk, self._is_override_done = None, True
            if self._team.rank == 0:
                logger.warning("%s. It is not called, so whatever it does besides loading is left undone.", cause)

    def call_override(self) -> None:
        """A class's own load_state_dict() may do more than load, such as copy a network into its target. Collective.

        It gets a copy of what has just been loaded.
        """
        on_disk, self._on_disk = self._on_disk, None
        if not self._overrides or self._is_override_done:
            return
        root, model, to_gather = self._root, self._model, self._for_override()
        held = self._in_pieces(root)
        whole = self._whole_on_disk(to_gather, *on_disk) if on_disk else self._whole(to_gather)
        copies = {value.data_ptr(): on_disk[1][key] for key, value in on_disk[0].items()} if on_disk else {}
        with model.filling() if held else nullcontext():
            with whole, only_copying(root, self.adapting), _naming_the_module(root, _ALL_LOADED):
                _load_a_copy(root.module, copies)
            self._team.barrier()  # the engine ends with collectives, which no rank may enter unless all will

    def run_post_hooks(self, keys: Keys) -> None:
        """Runs each post-hook, with whole tensors where stock would have them. Collective."""
        with ExitStack() as stack:
            if self.post_hooked and self._same_post_hooks:
                stack.enter_context(self._model.filling())
            for site in self.post_hooked:
                with self._whole(self._for_post_hooks(site)), _naming_the_module(site, _ALL_LOADED):
                    site.run_post_hooks(keys)
            self._team.barrier()  # the engine ends with collectives, which no rank may enter unless all will

    def pass_changes_to(self, masters: Mapping[Hashable, TensorSpec]) -> None:
        """Copies what the modules' code has changed into the master weights, or the next step would undo it."""
        sites = [self._root] if self._overrides else [*self.adapting, *self.post_hooked]
        weights = {place.tensor.key: place.tensor for site in sites for place in held_by(self._model, site)}
        for key in weights.keys() & masters.keys():
            weight = weights[key]
            for piece in masters[key].pieces:
                values = read(weight, piece.span.start, piece.span.stop)
                values = select(values, piece.span, piece.span.start).reshape(-1)
                master = torch.empty(piece.span.size, dtype=piece.data.dtype, device="cpu")
                copy_out(piece.data, 0, master)
                copy_in(piece.data, 0, torch.where(master.to(weight.dtype) == values, master, values.to(master.dtype)))

    def _in_pieces(self, site: Site) -> list[Held]:
        return [place for place in held_by(self._model, site) if place.is_in_pieces and not place.is_dtensor]

    def _for_override(self) -> list[Held]:
        """The tensors that it gets whole. A large model under ZeRO-3 keeps its placeholders, as in stock."""
        held = [] if self._model.split else self._in_pieces(self._root)
        is_large = sum(place.tensor.nbytes for place in held) > _MOST_BYTES_IN_MEMORY
        return [] if is_large and all(is_partitioned(place.live) for place in held) else held

    def _for_post_hooks(self, site: Site) -> list[Held]:
        """The tensors that its post-hooks get whole. As in stock, DTensors stay, since a hook can use those."""
        if not self._same_post_hooks:
            return []
        held = self._in_pieces(site)
        if sum(place.tensor.nbytes for place in held) <= _MOST_BYTES_IN_MEMORY:
            return held
        modules = gathered_by_stock(self._model, site)
        return [place for place in held if id(place.module) in modules]

    def _read(self, opened: CheckpointReader, sources: Mapping[str, Source]) -> dict[str, torch.Tensor]:
        values = {
            source: torch.empty(source.shape, dtype=torch_dtype(source.dtype), device="cpu")
            for source in dict.fromkeys(sources.values())
        }
        with opened.fetcher(self._team) as fetcher:
            fill(fetcher, [(source, whole(source.name, value)) for source, value in values.items()])
        return {name: values[source] for name, source in sources.items()}

    @contextmanager
    def _whole(self, held: Sequence[Held]) -> Iterator[None]:
        tensors = {place.tensor.key: place.tensor for place in held}
        values = {key: whole_on_every_rank(self._team, tensor) for key, tensor in tensors.items()}
        with standing_in(held, values):
            yield

    @contextmanager
    def _whole_on_disk(self, held: Sequence[Held], values: _Values, copies: _Values) -> Iterator[None]:
        for key, tensor in {place.tensor.key: place.tensor for place in held}.items():
            copies[key].copy_(values[key].copy_(whole_on_every_rank(self._team, tensor)))
            self._team.tick()
        # With no live tensor to go by, the stand-ins stay on the CPU.
        with standing_in([replace(place, live=None) for place in held], values):
            yield


def _load_a_copy(module: nn.Module, copies: Mapping[int, torch.Tensor]) -> None:
    """`copies` has those that are made already, by the address of their original."""

    def copy_of(value: torch.Tensor) -> torch.Tensor:
        made = copies.get(value.data_ptr()) if copies and type(value) is torch.Tensor else None
        if made is not None and (made.shape, made.stride(), made.dtype) == (value.shape, value.stride(), value.dtype):
            return made
        return value.clone()

    state = module.state_dict()
    for name, param in nn.Module.named_parameters(module):
        if fsdp1.is_flat(param):
            state.pop(name, None)
    state.update({name: copy_of(value) for name, value in state.items() if isinstance(value, torch.Tensor)})
    # The names have been checked. Accelerate and Trainer pass this too, but an override need not take it.
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    takes_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
    module.load_state_dict(state, **({"strict": False} if takes_strict else {}))


@contextmanager
def _naming_the_module(site: Site, outcome: str) -> Iterator[None]:
    try:
        yield
    except VersionError:
        raise  # it is no fault of the module's
    except Exception as error:
        raise TiedSaveError(
            f"The load code of {site.title} raised {type(error).__name__}: {error}. {outcome}"
        ) from error
