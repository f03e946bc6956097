"""For ms-swift's YAML, with a file `tiedsave.py` that imports this module:

external_plugins: [tiedsave.py]
callbacks: [tiedsave]
ENV:
  TIEDSAVE: {resume: true, every: 15min}
"""

import os

import yaml
from swift.callbacks import TrainerCallback, callbacks_map

from dist_tiedsave.hooks.from_config import register_with


class TiedSave(TrainerCallback):
    def on_init_end(self, *_: object, **__: object) -> None:
        """Until then the Trainer is half built. ms-swift refuses keys that it does not know, but not variables."""
        register_with(self.trainer, yaml.safe_load(os.environ.get("TIEDSAVE", "")) or {})


callbacks_map["tiedsave"] = TiedSave
