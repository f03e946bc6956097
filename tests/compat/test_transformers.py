"""The accessors of transformers and PEFT, against what their own save and load do."""

import copy
import json

import pytest
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model

from dist_tiedsave.compat import conversions, peft
from dist_tiedsave.compat import transformers as upstream
from dist_tiedsave.compat.base import at_least
from tests.support.models import TRANSFORMERS_5, assert_same, llama, llava, mixtral, stock_read, weights
from tests.support.ranks import run


def test_what_a_model_says_of_its_files(tmp_path):
    model = llama()
    assert isinstance(model, upstream.model_classes()) and not upstream.has_custom_code(model)
    assert upstream.listed_ties(model) == ({"lm_head.weight": "model.embed_tokens.weight"} if TRANSFORMERS_5 else None)
    assert not upstream.not_saved(model) and upstream.quantizer(model) is None

    class Lenient(transformers.LlamaForCausalLM):
        _keys_to_ignore_on_save = _keys_to_ignore_on_load_missing = ["model.norm.weight"]  # noqa: RUF012
        _keys_to_ignore_on_load_unexpected = ["stale"]  # noqa: RUF012

    lenient = Lenient(model.config)
    lenient.save_pretrained(tmp_path, state_dict=lenient.state_dict() | {"stale": model.lm_head.weight[0].clone()})
    assert list(upstream.not_saved(lenient)) == ["model.norm.weight"]
    assert "model.norm.weight" not in stock_read(tmp_path)
    assert "model.norm.weight" in upstream.may_be_missing(lenient) and "stale" in upstream.may_be_unexpected(lenient)
    assert not any(Lenient.from_pretrained(tmp_path, output_loading_info=True)[1].values())
    Lenient.register_for_auto_class()
    assert upstream.has_custom_code(lenient)


def test_generation_settings_in_the_models_config(tmp_path):
    model = llama()
    assert upstream.misplaced_generation_settings(model.config) == {}
    if not TRANSFORMERS_5:
        model.config.num_beams = 3
        assert upstream.misplaced_generation_settings(model.config) == {"num_beams": 3}
        model.save_pretrained(tmp_path)
        assert json.loads((tmp_path / "generation_config.json").read_text())["num_beams"] == 3


def test_quantizers_that_write_their_own_weights():
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    mxfp4, bnb = (object.__new__(AUTO_QUANTIZER_MAPPING[name]) for name in ("mxfp4", "bitsandbytes_4bit"))
    assert upstream.writes_its_own_weights(mxfp4) and not upstream.writes_its_own_weights(bnb)


def test_both_kinds_of_adapter():
    config, model = LoraConfig(target_modules=["q_proj"]), llama()
    assert not upstream.has_added_adapter(model) and not isinstance(model, peft.model_classes())
    wrapped = get_peft_model(llama(), copy.deepcopy(config))
    assert isinstance(wrapped, peft.model_classes()) and not any(map(peft.is_split, wrapped.modules()))
    model.add_adapter(config)
    assert upstream.has_added_adapter(model)


@pytest.mark.skipif(not TRANSFORMERS_5, reason="transformers 4 has no converters")
def test_the_rules_make_the_tensors_of_stock_files_and_back(tmp_path):
    def applied(rules, rename, values):
        made, groups = {}, {}
        for name in conversions.in_natural_order(values):
            target, pattern = rename(name)
            if pattern is None:
                made[target] = values[name]
            else:
                groups.setdefault(target, []).append((name, pattern))
        for target, members in groups.items():
            made |= conversions.convert(rules.converter_for(members[0][1]), model, target, members, dict(values))
        return made

    model = mixtral()
    model.save_pretrained(tmp_path)
    live = {name: value for name, value in weights(model).items() if name != "lm_head.weight"}
    back, forth = conversions.rules_to_disk(model), conversions.rules_to_live(model)
    on_disk = {back.renamed(name): value for name, value in applied(back, back.converted, live).items()}
    assert_same(on_disk, stock_read(tmp_path))
    assert_same(applied(forth, lambda name: forth.as_loaded(name, "model", dict.fromkeys(live, True)), on_disk), live)
    assert conversions.in_natural_order(["experts.10.w", "experts.2.w"]) == ["experts.2.w", "experts.10.w"]


@pytest.mark.skipif(TRANSFORMERS_5, reason="transformers 5 has rules in place of the table")
def test_only_vision_language_models_have_a_table_of_renamings():
    assert conversions.renaming_table(llama()) == {}
    assert conversions.renaming_table(llava())["^language_model.model"] == "model.language_model"


@pytest.mark.skipif(not at_least("transformers", "5.17"), reason="DistributedConfig has no sizes yet")
def test_how_a_model_was_distributed(tmp_path):
    whole = llama(tied=False, vocab_size=38, intermediate_size=24)
    whole.save_pretrained(tmp_path)
    assert upstream.tensor_parallel_size(whole) == 1
    assert not upstream.has_distributed_config(whole) and not any(map(upstream.is_pipeline_stage, whole.modules()))

    def work(rank):
        from transformers.distributed import DistributedConfig

        def load(**sizes):
            return transformers.LlamaForCausalLM.from_pretrained(
                tmp_path, distributed_config=DistributedConfig(**sizes)
            )

        dist.init_process_group("gloo")
        split = load(tp_size=2)
        assert upstream.tensor_parallel_size(split) == 2 and upstream.has_distributed_config(split)
        assert "colwise" in upstream.tensor_parallel_styles(split)
        stage = load(pp_size=2)
        assert upstream.is_pipeline_stage(stage) and upstream.is_pipeline_stage(stage.model.layers[1 - rank])

    run(work)
