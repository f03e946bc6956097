"""Plain Trainer's resumes from checkpoints that lack some tensors. The oracle is the unbroken run."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import dist_tiedsave as dts
from tests.support.models import VOCAB, assert_same, llama, weights
from tests.support.ranks import run
from tests.support.trainers import make


class Net(nn.Module):
    _keys_to_ignore_on_save = None  # which stock reads where a name is missing

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, 4).requires_grad_(False)
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, VOCAB)
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.norm(self.embed(input_ids.flatten()))) * self.gain
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten())}


def unsaved_frozen_norm():
    model = llama()
    model.model.norm.requires_grad_(False)
    model._keys_to_ignore_on_save = ["model.norm.weight"]
    return model


def trained(out, model, register, resume=None):
    trainer = make("single", out, model, register=register, max_steps=4)
    trainer.train(resume and str(resume))
    return weights(model)


def rewrite(file, stored, names):
    """`names` has a tensor's new name, or None to leave it out."""
    save_file({new: v for name, v in stored.items() if (new := names.get(name, name))}, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("build", "harmless", "harmful"),
    [
        (
            Net,
            {"embed.weight": None, "gain": None},
            [{"head.bias": None}, {"norm.running_var": None}, {"embed.weight": "table.weight"}],
        ),
        (unsaved_frozen_norm, {}, [{"model.layers.0.mlp.up_proj.weight": None}]),
    ],
)
def test_a_stock_checkpoint_may_lack_only_what_training_has_not_changed(tmp_path, build, harmless, harmful):
    def work(rank):
        unbroken, file = trained(tmp_path, build(), None), tmp_path / "checkpoint-3/model.safetensors"
        stored = {name: value.clone() for name, value in load_file(file).items()}
        rewrite(file, stored, harmless)
        assert_same(trained(tmp_path / "resumed", build(), {}, file.parent), unbroken)
        for names in harmful:
            rewrite(file, stored, names)
            model = build()
            with pytest.raises(dts.MismatchError, match=f"lacks {next(iter(names))}.*Nothing was loaded.*strict=False"):
                trained(tmp_path / "refused", model, {}, file.parent)
            assert_same(weights(model), weights(build()))
        trained(tmp_path / "nearest", build(), {"strict": False}, file.parent)

    run(work, 1)


def test_our_checkpoint_may_have_a_buffer_more_but_no_frozen_weight_less(tmp_path):
    def work(rank):
        cached, other = Net(), Net()
        cached.register_buffer("cache", torch.ones(3))
        unbroken = trained(tmp_path, cached, {})
        del unbroken["cache"]
        assert_same(trained(tmp_path / "resumed", Net(), {}, tmp_path / "checkpoint-3"), unbroken)
        other.bias = nn.Parameter(torch.ones(2), requires_grad=False)
        with pytest.raises(dts.MismatchError, match=r"Missing: bias.*Nothing was loaded.*strict=False"):
            trained(tmp_path / "refused", other, {}, tmp_path / "checkpoint-3")

    run(work, 1)
