"""What the user is told about the tensors that the files do not fill."""

from __future__ import annotations

import enum

from dist_tiedsave.core.errors import abbreviate
from dist_tiedsave.core.log import logger
from dist_tiedsave.transfer.team import Team


class Note(enum.Enum):
    """Each is a warning, with a place for the names."""

    INITIALIZED = "The checkpoint lacks %s, which the model's own code has initialized. Train before you rely on them."
    UNSET = (
        "Neither the checkpoint nor the model's own code has values for %s. They are now NaN, or 0 if they are not "
        "floats. Set them after the load, or give their module a reset_parameters() that does."
    )
    DOUBTFUL = (
        "The checkpoint has no values for %s, and the model looks as it does after to_empty(), so they may hold "
        "garbage. They are left as they are. Unless your script has set them, set them after the load."
    )
    ON_META = "The checkpoint has no values for %s, which stay on the meta device. Load or set them before you go on."
    APART = (
        "The config ties %s, but they are separate parameters here, and training will part them. to_empty() and "
        "init_empty_weights() undo ties: call tie_weights() after them, and before the model is sharded."
    )


class Notes:
    def __init__(self) -> None:
        self._names: list[tuple[Note, str]] = []

    def add(self, note: Note, name: str) -> None:
        self._names.append((note, name))

    def warn(self, team: Team) -> None:
        """Rank 0 gives one warning of each kind, for all ranks. Collective."""
        noted = dict.fromkeys(pair for pairs in team.gather(self._names) for pair in pairs)
        for note in Note:
            if names := [name for kind, name in noted if kind is note]:
                logger.warning(note.value, abbreviate(names))
