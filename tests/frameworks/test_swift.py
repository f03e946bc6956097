"""ms-swift, through `swift`, under `run` and with the plugin."""

import pytest

from tests.frameworks.project import PLUGIN_OPTIONS, RUN, SCHEDULE, Project

pytestmark = pytest.mark.frameworks


def new_project(folder):
    project = Project("swift", folder)
    project.write_rows("sums.jsonl", lambda question, answer, _: {"query": question, "response": answer})
    return project


def train(project, output, **more):
    values = {"model": "model", "model_type": "llama", "template": "default", "dataset": "sums.jsonl"}
    values |= {"use_hf": True, "check_model": False, "use_cpu": True, "torch_dtype": "float32", "report_to": "none"}
    values |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "add_version": False}
    return ["swift", "sft", project.write_yaml(f"{output}.yaml", values | SCHEDULE | {"output_dir": output} | more)]


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_preempted_run_ends_as_stocks_unbroken_one(tmp_path, kind):
    project = new_project(tmp_path)
    project.launch(*train(project, "stock", tuner_type=kind))
    project.preempt_and_resume(*RUN, *train(project, "ours", tuner_type=kind))
    project.assert_same_weights("ours/checkpoint-12", "stock/checkpoint-12")

    export = ["swift", "export", "--use_hf", "true", "--output_dir", "export"]
    if kind == "full":
        project.launch(*export, "--model", "ours/checkpoint-8", "--to_ollama", "true")
        assert f"FROM {tmp_path}/ours/checkpoint-8" in (tmp_path / "export/Modelfile").read_text()
        project.assert_is_export_of("ours/checkpoint-8", "stock/checkpoint-8")
    else:
        project.launch(*export, "--adapters", "ours/checkpoint-8", "--merge_lora", "true")
        project.assert_is_export_of("export", "ours/checkpoint-8")
        (tmp_path / "tiedsave.py").write_text("import dist_tiedsave.plugins.swift\n")
        plugin = {"external_plugins": ["tiedsave.py"], "callbacks": ["tiedsave"], "ENV": {"TIEDSAVE": PLUGIN_OPTIONS}}
        project.preempt_and_resume(*train(project, "plugin", tuner_type=kind, **plugin), whole_group=True)
        project.assert_same_weights("plugin/checkpoint-12", "stock/checkpoint-12")


def test_resume_is_refused_where_each_start_has_another_folder(tmp_path):
    project = new_project(tmp_path)
    with project.started(*RUN, *train(project, "ours", add_version=True)) as process:
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 1 and "Set `add_version: false`" in output
