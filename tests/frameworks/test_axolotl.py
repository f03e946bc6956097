"""axolotl, through `axolotl`, under `run` and with the plugin."""

import pytest

from tests.frameworks.project import PLUGIN_OPTIONS, RUN, SCHEDULE, Project

pytestmark = pytest.mark.frameworks

# axolotl's own LoRA kernels need a GPU.
LORA = {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
LORA |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_a_preempted_run_ends_as_stocks_unbroken_one(tmp_path, lora):
    project = Project("axolotl", tmp_path)
    project.write_rows("sums.jsonl", lambda question, answer, _: {"instruction": question, "output": answer})

    def config(output, **more):
        values = {"base_model": "model", "datasets": [{"path": "sums.jsonl", "type": "alpaca"}], "sequence_len": 256}
        values |= {"micro_batch_size": 4, "gradient_accumulation_steps": 1, "dataset_num_proc": 1, "output_dir": output}
        return project.write_yaml(f"{output}.yaml", values | SCHEDULE | lora | more)

    project.launch("axolotl", "train", config("stock"))
    project.preempt_and_resume(*RUN, "axolotl", "train", config("ours"))
    project.assert_same_weights("ours", "stock")

    if lora:
        project.launch("axolotl", "merge-lora", config("export"), "--lora-model-dir", "ours/checkpoint-8")
        project.assert_is_export_of("export/merged", "ours/checkpoint-8")
    else:  # it has no command that exports a whole model
        project.assert_is_export_of("ours/checkpoint-8", "stock/checkpoint-8")
        plugin = config("plugin", plugins=["dist_tiedsave.plugins.axolotl.TiedSave"], tiedsave=PLUGIN_OPTIONS)
        project.preempt_and_resume("axolotl", "train", plugin, whole_group=True)
        project.assert_same_weights("plugin", "stock")
