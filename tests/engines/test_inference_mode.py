"""Tensors that were made in inference mode can be written only in that mode, which is each thread's own."""

import torch
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.support.models import assert_same, llama, weights


def test_a_model_is_built_and_loaded_with_a_cast_in_inference_mode():
    saved = llama(num_hidden_layers=12)  # enough tensors for every reader thread to get some
    with torch.inference_mode():
        for _ in range(3):
            model = LlamaForCausalLM(saved.config).to(torch.bfloat16)
            dts.load_model(model, saved.name_or_path)
            assert_same(weights(model), weights(saved), torch.bfloat16)
