"""sentence-transformers' Trainers. Their own _save and _load_from_checkpoint work only on whole weights."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from dist_tiedsave.compat.sentence_transformers import is_stock_method
from dist_tiedsave.compat.trainer import uses_safetensors
from dist_tiedsave.core.patches import patched
from dist_tiedsave.engines.modules import unwrap
from dist_tiedsave.format.run_state import PLAIN
from dist_tiedsave.hooks.overrides import overrides_save_pretrained
from dist_tiedsave.hooks.pretrained_call import why_only_stock
from dist_tiedsave.hooks.trainer.base import TrainerBase
from dist_tiedsave.layouts import is_sentence_model
from dist_tiedsave.storage.disk import as_path


class SentenceMixin(TrainerBase):
    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Its class comes before our mixins and does not call super(), so only the instance can go before it.
        is_theirs = is_stock_method(self, "_load_from_checkpoint")
        with patched(self, _load_from_checkpoint=self._tiedsave_load_sentence_model) if is_theirs else nullcontext():
            return super().train(*args, **kwargs)

    def _tiedsave_load_sentence_model(self, checkpoint_path: str, model: Any = None) -> None:
        """For a resume, and for the best model at the end."""
        resuming = self._tiedsave.resuming
        if resuming and checkpoint_path == resuming.files and not resuming.is_restored:
            if self._tiedsave_restores_weights():
                return  # all of it is loaded at once, when the optimizer exists
        elif self._tiedsave_load_our_weights(as_path(checkpoint_path)):
            return
        with self._tiedsave_for_stock(checkpoint_path) as files, self._tiedsave_stock_reads():
            if self.is_fsdp_enabled:
                super()._load_from_checkpoint(files, model)  # transformers' own, which reads FSDP's files
            else:
                type(self)._load_from_checkpoint(self, files)

    def _tiedsave_writes_sentence_model(self) -> bool:
        """Whether we can write all that the Trainer's own _save would, so that it need not run."""
        model, checkpointing = unwrap(self.model), self._tiedsave.checkpointing
        if not (is_sentence_model(model) and is_stock_method(self, "_save") and uses_safetensors(self.args)):
            return False
        if (
            checkpointing
            and checkpointing.save_format.native
            and checkpointing.save_format.described.run.engine == PLAIN
        ):
            return False  # our weights have the names in memory, and so cannot be the ones at the root
        if model is not unwrap(self.model_wrapped) or not is_stock_method(model, "save_pretrained"):
            return False
        return not overrides_save_pretrained(model) and why_only_stock(model) is None
