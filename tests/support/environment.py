import os
import socket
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
    # No client may find real credentials, or ask a metadata address for some. Nothing listens on this port.
    _nowhere = socket.socket()
    _nowhere.bind(("127.0.0.1", 0))
    _endpoint = f"http://127.0.0.1:{_nowhere.getsockname()[1]}"
    for _name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        del os.environ[_name]
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_ENDPOINT_URL=_endpoint)
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", GOOGLE_BASE_URL=_endpoint, GOOGLE_BEARER_TOKEN="dummy")
    os.environ.update(AZURE_STORAGE_ACCOUNT_NAME="dummy", AZURE_STORAGE_ACCOUNT_KEY="ZHVtbXk=")
    os.environ.update(AZURE_STORAGE_ENDPOINT=_endpoint)
FIXTURES = os.environ["TIEDSAVE_FIXTURES"]
