"""The kinds of model parallelism that an engine may describe, in words that go into a message."""

DEEPSPEED_TENSOR = "DeepSpeed tensor parallelism"
DEEPSPEED_EXPERTS = "DeepSpeed expert parallelism"
DEEPSPEED_PIPELINE = "DeepSpeed pipeline parallelism"
TRANSFORMERS_PIPELINE = "transformers' pipeline parallelism"
# Told by the marks on parameters, where there is no DeepSpeed engine to ask.
MARKED_TENSOR = "tensor parallelism with plain tensors"
MARKED_EXPERTS = "expert parallelism"
