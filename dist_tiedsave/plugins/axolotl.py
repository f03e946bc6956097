"""For axolotl's YAML:

plugins: [dist_tiedsave.plugins.axolotl.TiedSave]
tiedsave: {resume: true, every: 15min}
"""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from dist_tiedsave.core.log import logger
from dist_tiedsave.hooks.from_config import register_with


class Arguments(BaseModel):
    tiedsave: dict[str, Any] | None = None


class TiedSave(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.Arguments"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if cfg.tiedsave is None:  # axolotl drops a mistyped key without a word
            logger.warning("The YAML file has no key `tiedsave`, so dist-tiedsave has its default options.")
        register_with(trainer, cfg.tiedsave or {})
