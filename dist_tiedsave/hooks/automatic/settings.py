"""What `dist-tiedsave run` tells the processes of its command, and what they tell it."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

# DeepSpeed's launcher takes only some variables to other nodes, and those that begin with PYTHON are among them.
VARIABLE = "PYTHON_TIEDSAVE_RUN"
STARTUP_FOLDER = Path(__file__).with_name("startup")


@dataclass(frozen=True)
class Settings:
    # Those that were given, as `register_with` takes them.
    options: dict[str, Any]
    # A temporary folder, in which each process that registers something leaves a file named by its id.
    roll: str
    # A process on another node does not see that folder, and leaves this file in the working directory instead.
    sign_from_afar: str

    def encode(self) -> str:
        """With no character that a shell would act on, since launchers paste it into commands."""
        return quote(json.dumps(asdict(self)), safe="")

    @classmethod
    def of_this_process(cls) -> Settings | None:
        """None if the program has taken the variable out of its environment."""
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(unquote(text))) if text else None

    def sign_in(self) -> None:
        sign = Path(self.roll, str(os.getpid())) if Path(self.roll).is_dir() else Path(self.sign_from_afar)
        with suppress(OSError):  # it is only for a message, which must not stop a run
            sign.touch()

    def has_signed_in(self, process: int) -> bool:
        return Path(self.roll, str(process)).exists()

    def has_anyone_signed_in(self) -> bool:
        return any(Path(self.roll).glob("*")) or Path(self.sign_from_afar).exists()
