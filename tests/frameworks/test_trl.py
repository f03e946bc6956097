"""TRL's command line. It has no command that exports, so a checkpoint is opened with from_pretrained."""

import pytest

from tests.frameworks.project import RUN, SCHEDULE, Project

pytestmark = pytest.mark.frameworks

EXPORT = """
import sys, peft, transformers
if sys.argv[1] == "True":
    model = peft.AutoPeftModelForCausalLM.from_pretrained("ours/checkpoint-8").merge_and_unload()
else:
    model = transformers.AutoModelForCausalLM.from_pretrained("ours/checkpoint-8")
model.save_pretrained("export")
"""


@pytest.mark.parametrize(("lora", "launcher"), [(False, ["--nproc_per_node", 2, "--standalone"]), (True, [])])
def test_a_preempted_run_ends_as_stocks_unbroken_one(tmp_path, lora, launcher):
    project = Project("trl", tmp_path)
    project.write_rows("sums/train.jsonl", lambda question, answer, _: {"prompt": question, "completion": answer})

    def train(output):
        values = {"model_name_or_path": "model", "dataset_name": "sums", "use_peft": lora, "use_cpu": True}
        values |= {"per_device_train_batch_size": 2 if launcher else 4, "report_to": "none", "output_dir": output}
        local = ["--local_addr", "127.0.0.1"] if launcher else []
        return ["trl", "sft", "--config", project.write_yaml(f"{output}.yaml", values | SCHEDULE), *launcher, *local]

    project.launch(*train("stock"))
    project.preempt_and_resume(*RUN, *train("ours"))
    project.assert_same_weights("ours", "stock")
    project.launch("python", "-c", EXPORT, lora)
    project.assert_is_export_of("export", "ours/checkpoint-8")
