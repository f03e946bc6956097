import os
import tempfile

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1", TRANSFORMERS_VERBOSITY="error")
# The suite runs on the CPU even where there is a GPU, unless `make test-gpu` asks for it.
ON_GPU = bool(os.environ.get("TIEDSAVE_GPU"))
if not ON_GPU:
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
# The first process of a run owns the folder of saved fixtures, and those that it starts share it.
if "TIEDSAVE_FIXTURES" not in os.environ:
    _fixtures = tempfile.TemporaryDirectory(prefix="tiedsave-fixtures-", ignore_cleanup_errors=True)
    os.environ["TIEDSAVE_FIXTURES"] = _fixtures.name
FIXTURES = os.environ["TIEDSAVE_FIXTURES"]
