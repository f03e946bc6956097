"""A name that upstream has renamed raises, and is never taken for a "no"."""

import importlib.util
import re
import sys
import types
from pathlib import Path

import deepspeed
import peft  # noqa: F401  (check_installed looks only at what is imported)
import pytest
import torch
import transformers
from torch import nn

import dist_tiedsave as dts
from dist_tiedsave.cli.main import main
from dist_tiedsave.compat import check_installed
from dist_tiedsave.compat.base import VersionError, at_least, imported, loaded, need
from tests.support.models import TRANSFORMERS_5, llama


def lacks(library, name):
    return pytest.raises(VersionError, match=rf"{library.__name__} {re.escape(library.__version__)} has no .*{name}")


def rename_in_source(monkeypatch, folder, module, name):
    """As in a release whose file for `module` has another name in place of `name`."""
    real = importlib.import_module(module)
    file = folder / "renamed.py"
    file.write_text(Path(real.__file__).read_text().replace(name, "renamed"))
    release = types.ModuleType(module)
    vars(release).update(vars(real), __spec__=importlib.util.spec_from_file_location(module, file))
    monkeypatch.setitem(sys.modules, module, release)


def test_the_installed_libraries_have_every_name():
    for module in ("distributed.fsdp", "distributed.pipelining", "distributed.tensor.parallel.ddp", "_dynamo"):
        importlib.import_module(f"torch.{module}")
    optional = ["transformers.distributed.pipeline_parallel", "bitsandbytes", "torchao"]
    for module in ("deepspeed.linear", "deepspeed.moe.layer", *filter(importlib.util.find_spec, optional)):
        importlib.import_module(module)
    llama()
    before = set(sys.modules)
    check_installed()
    assert {name.partition(".")[0] for name in sys.modules.keys() - before} <= {"dist_tiedsave"}


def test_a_renamed_attribute_names_the_library_and_its_version(tmp_path, monkeypatch):
    model = llama()
    monkeypatch.delattr(transformers.PreTrainedModel, "_auto_class")
    with lacks(transformers, r"PreTrainedModel\._auto_class.*Upgrade dist-tiedsave"):
        check_installed()
    with lacks(transformers, "_auto_class"):
        dts.save_model(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("library", "module", "name"),
    [
        (deepspeed, "deepspeed.runtime.zero.partition_parameters", "ds_shape"),
        (torch, "torch.distributed.fsdp._flat_param", "_is_flat_param"),
    ],
)
def test_a_renamed_mark_is_not_taken_for_an_unmarked_tensor(tmp_path, monkeypatch, library, module, name):
    rename_in_source(monkeypatch, tmp_path, module, name)
    with lacks(library, name):
        check_installed()
    with lacks(library, name):
        dts.save_model(nn.Linear(1, 1), tmp_path / "out")


def test_a_renamed_conversion_is_not_taken_for_a_model_that_cannot_be_converted(tmp_path, monkeypatch, capsys):
    model = llama()
    dts.save_model(model, tmp_path / "intact")
    module, name = ("core_model_loading", "rename_source_key") if TRANSFORMERS_5 else ("modeling_utils", "VLMS")
    monkeypatch.delattr(f"transformers.{module}.{name}")
    with lacks(transformers, name):
        dts.load_model(model, tmp_path / "intact")
    assert main(["verify", str(tmp_path / "intact")]) != 0
    assert f"has no transformers.{module}.{name}" in "".join(capsys.readouterr())


def test_a_moved_module_is_not_taken_for_one_that_is_not_imported():
    assert loaded("a_library_that_is_not_installed.engine", "Engine") == ()
    with lacks(deepspeed, r"deepspeed\.runtime\.moved"):
        loaded("deepspeed.runtime.moved", "Engine")
    with lacks(torch, r"torch\.moved\.inner"):
        imported("torch.moved.inner", "name")
    with lacks(torch, r"Linear\.moved"):
        need(nn.Linear(1, 1), "moved", library="torch")


@pytest.mark.parametrize(("version", "enough"), [("2.13.0a0+git12", True), ("2.13.1+cu128", True), ("2.9.1", False)])
def test_versions_compare_by_their_release_numbers(monkeypatch, version, enough):
    monkeypatch.setitem(sys.modules, "library", types.SimpleNamespace(__version__=version))
    assert at_least("library", "2.13") == enough
