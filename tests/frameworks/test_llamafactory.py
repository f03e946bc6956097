"""LLaMA-Factory, through `llamafactory-cli`."""

import json

import pytest
import torch

from tests.frameworks.project import RUN, SCHEDULE, Project
from tests.support.engines import zero_config

pytestmark = pytest.mark.frameworks

DATASETS = {
    "sums": {"file_name": "sums.jsonl", "columns": {"prompt": "question", "query": None, "response": "right"}},
    "pairs": {
        "file_name": "sums.jsonl",
        "ranking": True,
        "columns": {"prompt": "question", "query": None, "chosen": "right", "rejected": "wrong"},
    },
}


def new_project(folder, **options):
    project = Project("llamafactory", folder, **options)
    project.write_rows("data/sums.jsonl", lambda *row: dict(zip(("question", "right", "wrong"), row, strict=True)))
    (folder / "data/dataset_info.json").write_text(json.dumps(DATASETS))
    return project


def train(project, output, **more):
    values = {"model_name_or_path": "model", "stage": "sft", "do_train": True, "finetuning_type": "full"}
    values |= {"dataset": "sums", "template": "default", "per_device_train_batch_size": 4, "report_to": "none"}
    values |= SCHEDULE | {"output_dir": output} | more
    return ["llamafactory-cli", "train", project.write_yaml(f"{output}.yaml", values)]


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_preempted_run_ends_as_stocks_unbroken_one(tmp_path, kind):
    project = new_project(tmp_path)
    project.launch(*train(project, "stock", finetuning_type=kind))
    project.preempt_and_resume(*RUN, *train(project, "ours", finetuning_type=kind))
    project.assert_same_weights("ours", "stock")

    checkpoint = "ours/checkpoint-8"
    source = {"model_name_or_path": checkpoint}
    if kind == "lora":
        source = {"model_name_or_path": "model", "adapter_name_or_path": checkpoint}
    values = source | {"template": "default", "export_dir": "export", "infer_dtype": "float32"}
    project.launch("llamafactory-cli", "export", project.write_yaml("export.yaml", values))
    project.assert_is_export_of("export", checkpoint)


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_reward_model_resumes_although_a_callback_splits_off_its_head(tmp_path, kind):
    """Stock crashes at the first save of a whole one that is tied. It is told to name no checkpoint, since
    LLaMA-Factory would then load the adapter and the head by itself."""
    project = new_project(tmp_path, tied=kind == "lora")
    options = {"stage": "rm", "dataset": "pairs", "finetuning_type": kind, "overwrite_output_dir": True}
    project.launch(*train(project, "stock", **options))
    project.preempt_and_resume(*RUN, *train(project, "ours", **options))
    assert "v_head.summary.weight" in project.weights("ours")
    for folder in (".", "checkpoint-8"):
        project.assert_same_weights(f"ours/{folder}", f"stock/{folder}")


def test_a_tied_reward_model_resumes_from_the_checkpoint_that_llamafactory_names(tmp_path):
    project, options = new_project(tmp_path), {"stage": "rm", "dataset": "pairs"}
    project.launch("dist-tiedsave", "run", "--", *train(project, "unbroken", **options))
    project.preempt_and_resume(*RUN, *train(project, "ours", **options))
    project.assert_same_weights("ours", "unbroken")


def test_a_run_goes_from_zero3_on_two_ranks_to_zero2_on_one(tmp_path):
    """Other ranks draw other dropout, so there is none."""
    project = new_project(tmp_path, dropout=0.0)

    def under_zero(stage, ranks, output):
        auto = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
        config = zero_config(stage, zero={"stage3_gather_16bit_weights_on_model_save": True}, **auto)
        (tmp_path / f"zero{stage}.json").write_text(json.dumps(config))
        options = {"deepspeed": f"zero{stage}.json", "per_device_train_batch_size": 4 // ranks, "ddp_backend": "gloo"}
        return train(project, output, **options, learning_rate=0.001)

    two, one = ({"FORCE_TORCHRUN": 1, "NPROC_PER_NODE": ranks} for ranks in (2, 1))
    project.launch(*under_zero(3, 2, "stock"), **two)
    project.preempt(*RUN, *under_zero(3, 2, "ours"), **two)
    project.launch(*RUN, *under_zero(2, 1, "ours"), **one)
    for step, saved_by in [(5, ("DeepSpeed ZeRO-3", 2)), (8, ("DeepSpeed ZeRO-2", 1))]:
        state = json.loads((tmp_path / f"ours/checkpoint-{step}/tiedsave.json").read_text())["state"]
        assert (state["engine"], state["ranks"]) == saved_by
    ours, stock = project.weights("ours"), project.weights("stock")
    torch.testing.assert_close(ours, {name: stock[name] for name in ours}, rtol=0, atol=1e-5)
    assert stock.keys() - ours.keys() <= {"lm_head.weight"}
