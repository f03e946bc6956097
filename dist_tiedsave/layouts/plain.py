"""The layout of any module: its own names, with each tensor once. The other layouts build on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from dist_tiedsave.core.errors import TiedSaveError, UnsupportedError
from dist_tiedsave.core.options import Options
from dist_tiedsave.core.stored import Listing
from dist_tiedsave.core.tensors import Source, TensorSet, TensorSpec, Values
from dist_tiedsave.core.ties import Tie

# Runs something on rank 0 and gives its result to all ranks.
Lead = Callable[[Callable[[], Any]], Any]
# Takes the bytes of a file, and gives those that it should have.
Amendment = Callable[[bytes], bytes]


class LayoutError(UnsupportedError):
    """The layout cannot tell what this model's files hold. Its library's own save may still work."""


@contextmanager
def asking(library: str) -> Iterator[None]:
    """Wraps a library's code that runs on a skeleton, where it may fail for lack of values or of a real device."""
    try:
        yield
    except TiedSaveError:
        raise
    except Exception as error:
        raise LayoutError(
            f"{library} cannot say what this model's files hold without its weights at hand "
            f"({type(error).__name__}: {error}).",
            remedy="Use the model's own save_pretrained.",
        ) from error


@dataclass(frozen=True)
class Arranged:
    """What a layout writes for one model."""

    sets: list[TensorSet]
    # Live names whose values a load cannot get back from the sets.
    left_out: Collection[str] = ()
    # Has the model's library write the configs into a folder, given its real path.
    write_files: Callable[[Path], None] = lambda folder: None
    # Once the weights are written, and given their checksums by name: the configs that need correcting, by file name.
    amendments: Callable[[Mapping[str, int]], Mapping[str, Amendment]] | None = None
    # Those of `left_out` that are frozen, but that building the model again would not bring back.
    needed_to_resume: Collection[str] = ()
    # The models inside this one that have configs of their own, by folder. Their sets are among `sets`.
    inside: Mapping[str, Arranged] = field(default_factory=dict)
    # As `write_files`, for code that needs the values of the tensors in `whole`. It runs first, and our sets replace
    # what it writes under their names.
    write_with: Callable[[Path, Values], object] | None = None
    whole: Sequence[TensorSpec] = ()


@dataclass(frozen=True)
class Matched:
    """What the files offer, by live name."""

    sources: dict[str, Source]
    unexpected: list[str] = field(default_factory=list)
    # Live names that the files need not have.
    optional: Collection[str] = ()
    # Live tensors that state_dict() does not name, such as SHiRA's indices, each with what fills it.
    unnamed: list[tuple[Source, TensorSpec]] = field(default_factory=list)


def stem_of(name: str, options: Options) -> str:
    return f"{name}.{options.variant}" if options.variant else name


def keep_once(ties: Sequence[Tie], options: Options, embeddings: Collection[str] = ()) -> TensorSet:
    """Keeps the embedding's name where a tie has one, and otherwise the first."""
    tensors: list[TensorSpec] = []
    aliases: dict[str, str] = {}
    for tie in ties:
        kept = next((tensor for tensor in tie if tensor.name in embeddings), tie[0])
        tensors += tie if options.ties == "copy" else [kept]
        aliases |= {tensor.name: kept.name for tensor in tie if tensor is not kept and options.ties == "once"}
    return TensorSet(stem_of("model", options), tuple(tensors), aliases)


class Layout:
    """Translates between a model's names in memory and its files. `skeleton` is the model on the meta device."""

    def __init__(self, skeleton: Any) -> None:
        self.model = skeleton

    def refusal(self) -> str | None:
        """Why the state dict is not all that the files need, if it is not."""
        return None

    def declared_ties(self) -> dict[str, str]:
        """The aliases that the stock loader restores by itself, each with its source."""
        return {}

    def reads(self, tensors: Mapping[str, TensorSpec], options: Options) -> set[str]:
        """The live names that the files are made from. It is not collective."""
        return set(tensors)

    def arrange(self, ties: Sequence[Tie], options: Options, lead: Lead) -> Arranged:
        embeddings = {
            f"{name}.weight"
            for name, module in self.model.named_modules(remove_duplicate=False)
            if isinstance(module, nn.Embedding)
        }
        return Arranged([keep_once(ties, options, embeddings)])

    def stems(self) -> list[str]:
        """The sets to load from, unless the files say otherwise. `model` alone stands for all of the weights."""
        return ["model"]

    def known_stems(self) -> list[str]:
        """The sets to look for."""
        return self.stems()

    def stems_among(self, stored: Collection[str]) -> list[str]:
        """The sets to load from, given those that are `stored`. If those are not enough, it names the needed ones."""
        return self.stems()

    def optional(self, live: Collection[str]) -> set[str]:
        """The names that the class does not need to find in its files."""
        return set()

    def match(self, listings: Mapping[str, Listing], live: Mapping[str, TensorSpec]) -> Matched:
        stored = listings["model"].by_any_name()
        sources: dict[str, Source] = {name: source for name, source in stored.items() if name in live}
        return Matched(sources, [name for name in listings["model"].tensors if name not in live])
