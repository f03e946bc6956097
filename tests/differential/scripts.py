"""The user's script for each case: how it builds its Trainer, and how it opens the model that it saved.

Nothing here knows of dist_tiedsave. TRL and sentence-transformers take seconds to import, so only the scripts
that use them import them.
"""

import peft
import torch
import transformers

from tests.support import engines, models, peft_methods

STEPS, CHECKPOINT_STEP, GLOBAL_BATCH = 4, 2, 4
_TOKENS = torch.randint(3, models.VOCAB, (STEPS * GLOBAL_BATCH, 9), generator=torch.Generator().manual_seed(0))
PROBE = torch.arange(3, 11)[None]
_BY_METRIC = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
# In the mode "max" a falling loss counts as getting worse, so the rate changes within our few steps.
_SCHEDULERS = {
    "cosine_with_min_lr": {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
    "cosine_warmup_with_min_lr": {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
    "warmup_stable_decay": {"lr_scheduler_kwargs": {"num_decay_steps": 2}},
    "reduce_lr_on_plateau": {"lr_scheduler_kwargs": {"mode": "max", "patience": 0, "factor": 0.5}, **_BY_METRIC},
    "greedy": {"lr_scheduler_kwargs": {"mode": "max", "patience": 0, "factor": 0.5}, **_BY_METRIC},
}
_OPTIMIZERS = {
    "sgd": {"optim_args": "momentum=0.9"},  # or it has no state
    "schedule_free_radam": {"max_steps": 8, "save_steps": 6},  # its first steps move no weight
}


def script_of(case):
    if case.axis == "save":
        from tests.differential.around_saves import SCRIPTS  # it builds on this module

        name, *extras = case.value.split("+")
        return SCRIPTS[name](lora="lora" in extras)
    if case.axis == "trainer":
        name, _, lora = case.value.partition("+")
        return {"sft": Sft, "dpo": Dpo, "grpo": Grpo, "reward": Reward, "sentence": Sentence}[name](bool(lora))
    if case.axis == "peft":
        return Adapter(case.value)
    if case.axis == "scheduler":
        return Plain(lr_scheduler_type=case.value, **_SCHEDULERS.get(case.value, {}))
    if case.value.startswith(("galore", "apollo")):
        return Plain(optim=case.value, optim_args="rank=2", optim_target_modules=["mlp"])
    return Plain(optim=case.value, **_OPTIMIZERS.get(case.value, {}))


def common_arguments(case, out):
    return {
        "output_dir": str(out),
        "max_steps": STEPS,
        "save_steps": CHECKPOINT_STEP,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "warmup_steps": 1,
        "per_device_train_batch_size": GLOBAL_BATCH // case.ranks,
        **engines.trainer_arguments(case.engine),
    }


def _llama(seed=0, **config):
    return models.llama(seed, attention_dropout=0.1, **config)  # dropout shows a lost random state


def _texts(**columns):
    """A data set in which each column is the given slice of the rows' words."""
    from datasets import Dataset

    words = [[f"w{token}" for token in row] for row in _TOKENS.tolist()]
    return Dataset.from_dict({name: [" ".join(row[part]) + " " for row in words] for name, part in columns.items()})


class Plain:
    """Trainer on a whole model. `seed` is 0 for the first run, and 1 for the one that resumes."""

    def __init__(self, **arguments):
        self.arguments = arguments

    def model(self, seed):
        # The low-bit optimizers quantize only tensors of 4,096 elements and up, in blocks of 256.
        return _llama(seed, num_hidden_layers=1, intermediate_size=256)

    def rows(self):
        return [{"input_ids": row, "labels": row} for row in _TOKENS.tolist()]

    def trainer(self, seed, arguments):
        model, rows = self.model(seed), self.rows()
        args = transformers.TrainingArguments(**arguments | self.arguments)
        return transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:GLOBAL_BATCH])

    def reload(self, folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder)

    def outputs(self, model):
        return model(input_ids=PROBE).logits


class Adapter(Plain):
    def __init__(self, method):
        super().__init__(remove_unused_columns=False)
        self.method = method

    def model(self, seed):
        return peft_methods.build(self.method, seed, _llama(), frozen_seed=seed)

    def rows(self):
        extra = {name: value.item() for name, value in peft_methods.extra_inputs(self.method, 1).items()}
        return [row | extra for row in super().rows()]

    def reload(self, folder):
        return peft.PeftModel.from_pretrained(_llama(), folder)

    def outputs(self, model):
        return peft_methods.logits(self.method, model)


class Trl:
    """TRL's trainers are given a model's name, so under ZeRO-3 they load it partitioned."""

    auto, task = transformers.AutoModelForCausalLM, "CAUSAL_LM"

    def __init__(self, lora):
        self.lora = lora

    def build(self, cls, args, rows, **extra):
        lora = peft.LoraConfig(r=2, lora_dropout=0.1, task_type=self.task) if self.lora else None
        tokenizer = models.tokenizer()
        return cls(
            _llama().name_or_path, args=args, train_dataset=rows, processing_class=tokenizer, peft_config=lora, **extra
        )

    def open(self, folder):
        return self.auto.from_pretrained(folder)

    def reload(self, folder):
        if self.lora:
            return peft.PeftModel.from_pretrained(self.open(_llama().name_or_path), folder)
        return self.open(folder)

    def outputs(self, model):
        return model(input_ids=PROBE).logits


class Sft(Trl):
    def trainer(self, seed, arguments):
        from trl import SFTConfig, SFTTrainer

        return self.build(SFTTrainer, SFTConfig(**arguments), _texts(text=slice(9)))


class Dpo(Trl):
    def trainer(self, seed, arguments):
        from trl import DPOConfig, DPOTrainer

        rows = _texts(prompt=slice(3), chosen=slice(3, 6), rejected=slice(6, 9))
        return self.build(DPOTrainer, DPOConfig(**arguments), rows)


def _sum_of_tokens(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


class Grpo(Trl):
    def trainer(self, seed, arguments):
        from trl import GRPOConfig, GRPOTrainer

        args = GRPOConfig(**arguments, num_generations=2, max_completion_length=3)
        return self.build(GRPOTrainer, args, _texts(prompt=slice(3)), reward_funcs=_sum_of_tokens)


class Reward(Trl):
    auto, task = transformers.AutoModelForSequenceClassification, "SEQ_CLS"

    def trainer(self, seed, arguments):
        from trl import RewardConfig, RewardTrainer

        return self.build(RewardTrainer, RewardConfig(**arguments), _texts(chosen=slice(4), rejected=slice(4, 9)))

    def open(self, folder):
        return self.auto.from_pretrained(folder, num_labels=1)


def _write_encoder(folder):
    encoder = models.pretrained(transformers.BertModel, transformers.BertConfig(**models.SMALL), 0)
    models.save_on_this_rank(encoder, folder)
    models.tokenizer().save_pretrained(folder)


class Sentence:
    def __init__(self, lora):
        self.lora = lora

    def trainer(self, seed, arguments):
        from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        model = self.reload(models.cached("sentence encoder", _write_encoder)).train()
        if self.lora:
            model.add_adapter(peft.LoraConfig(r=2, task_type="FEATURE_EXTRACTION"))
        args, rows = SentenceTransformerTrainingArguments(**arguments), _texts(anchor=slice(4), positive=slice(4, 9))
        return SentenceTransformerTrainer(model, args, train_dataset=rows, loss=MultipleNegativesRankingLoss(model))

    def reload(self, folder):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(str(folder), device="cpu", local_files_only=True)

    def outputs(self, model):
        return model({"input_ids": PROBE, "attention_mask": torch.ones_like(PROBE)})["sentence_embedding"]
