"""Against Azurite, Microsoft's emulator, on loopback. `make test-azure` installs it."""

import base64
import os
import shutil
import subprocess

import pytest
from transformers import LlamaForCausalLM

import dist_tiedsave as dts
from tests.buckets.test_calls import large, loaded
from tests.support.cli import cli
from tests.support.models import assert_same, llama, stock_model, weights
from tests.support.proxy import Proxy
from tests.support.ranks import free_port, run
from tests.support.scripts import script

pytestmark = pytest.mark.skipif(not shutil.which("azurite-blob"), reason="run by `make test-azure`")
KEY = base64.b64encode(b"dummy-key").decode()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    port = free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--silent"]
    command += ["--skipApiVersionCheck", "--location", tmp_path_factory.mktemp("azurite")]
    accounts = os.environ | {"AZURITE_ACCOUNTS": f"dummy:{KEY}"}
    with subprocess.Popen(command, env=accounts, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("successfully listens" in line for line in server.stdout)
            yield {"AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/dummy", "AZURE_STORAGE_ACCOUNT_KEY": KEY}
        finally:
            server.kill()


@pytest.fixture
def container(settings, monkeypatch):
    from azure.storage.blob import ContainerClient

    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    account = {"account_name": "dummy", "account_key": KEY}
    client = ContainerClient(settings["AZURE_STORAGE_ENDPOINT"], "runs", credential=account)
    client.create_container()
    yield client
    client.delete_container()


def test_an_export_is_saved_overwritten_and_downloaded(container, tmp_path):
    dts.save_model(llama(1), "az://runs/model", max_shard_size="9KB")
    report = dts.save_model(llama(2), "az://runs/model")
    assert sorted(container.list_blob_names()) == sorted(f"model/{name}" for name in report.files)
    for name in report.files:
        (tmp_path / name).write_bytes(container.download_blob(f"model/{name}").readall())
    assert_same(weights(stock_model(LlamaForCausalLM, tmp_path)), weights(llama(2)))
    assert cli("verify", "az://runs/model")["checksums"]


def test_a_file_of_several_parts(container):
    dts.save_model(large(1), "az://runs/model")
    model = large(2)
    dts.load_model(model, "az://runs/model")
    assert_same(weights(model), weights(large(1)))


def test_a_run_rotates_and_resumes(container, settings):
    def work(seed):
        os.environ.update(settings)
        live = script("fsdp2", seed=seed)
        with dts.Checkpointer("az://runs/run", live.state(), keep=1, background=True) as checkpointer:
            for step in range(checkpointer.resume().step, 2):
                live.train([step])
                checkpointer.save(step + 1)
        return live.train([2, 3])

    assert run(lambda rank: work(0)) == run(lambda rank: work(1))
    assert {name.split("/")[1] for name in container.list_blob_names()} == {"checkpoint-2"}


def test_a_missing_container_and_a_wrong_key(container, monkeypatch):
    with pytest.raises(dts.TiedSaveError, match="The bucket does not exist"):
        dts.save_model(llama(), "az://absent/model")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"wrong").decode())
    with pytest.raises(dts.TiedSaveError, match="credentials"):
        dts.save_model(llama(), "az://runs/model")


class SlowCopies(Proxy):
    """Azurite copies at once. This answers `202 pending`, and ends the copy only at the second look at its target."""

    def __init__(self, endpoint, outcome):
        super().__init__(endpoint)
        self.endpoint += "/dummy"
        self.outcome, self.pending, self.failed, self.looked_at, self.copies = outcome, {}, set(), set(), 0

    def forward(self, method, path, body, headers):
        blob = path.partition("?")[0]
        if method == "PUT" and blob in self.pending:
            return 409, {}, b"<Error><Code>PendingCopyOperation</Code></Error>"
        if method == "PUT" and "x-ms-copy-source" in headers:
            self.pending[blob] = method, path, body, headers
            self.copies += 1
            return 202, {"x-ms-copy-status": "pending"}, b""
        if method == "PUT":
            self.failed.discard(blob)
        if method == "HEAD" and blob in self.pending:
            if blob not in self.looked_at or self.outcome == "pending":
                self.looked_at.add(blob)
                return self.describe("pending")
            self.looked_at.remove(blob)
            copy = self.pending.pop(blob)
            if self.outcome == "success":
                super().forward(*copy)
            else:
                self.failed.add(blob)
        if method == "HEAD" and blob in self.failed:
            return self.describe("failed")
        return super().forward(method, path, body, headers)

    def describe(self, status):
        return 200, {"x-ms-copy-status": status, "etag": "0", "last-modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, b""


def stock_weights(container, folder):
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes(container.download_blob(f"model/{name}").readall())
    return weights(stock_model(LlamaForCausalLM, folder))


@pytest.mark.parametrize("outcome", ["success", "failed"])
def test_an_overwrite_outlasts_a_pending_copy(container, settings, monkeypatch, tmp_path, outcome):
    dts.save_model(llama(1), "az://runs/model")
    with SlowCopies(settings["AZURE_STORAGE_ENDPOINT"], outcome) as proxy:
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", proxy.endpoint)
        report = dts.save_model(llama(2), "az://runs/model")
    assert proxy.copies and not proxy.pending
    uploaded = [request.path for request in proxy.requests if request.method == "PUT" and request.sent]
    assert ("/dummy/runs/model/model.safetensors" in uploaded) == (outcome == "failed")
    assert sorted(container.list_blob_names()) == sorted(f"model/{name}" for name in report.files)
    assert_same(stock_weights(container, tmp_path), weights(llama(2)))


def test_a_copy_that_stalls_keeps_its_source_and_the_next_save_waits_for_it(container, settings, monkeypatch, tmp_path):
    dts.save_model(llama(1), "az://runs/model")
    with SlowCopies(settings["AZURE_STORAGE_ENDPOINT"], "pending") as proxy:
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", proxy.endpoint)
        with pytest.raises(dts.TiedSaveError, match=r"is still pending.*raise timeout="):
            dts.save_model(llama(2), "az://runs/model", timeout=3)
        assert_same(loaded("az://runs/model"), weights(llama(2)))
        proxy.outcome = "success"
        dts.save_model(llama(3), "az://runs/model")
    assert_same(stock_weights(container, tmp_path), weights(llama(3)))


def test_with_a_sas_token_no_copy_is_left_to_the_server(container, settings, monkeypatch, tmp_path):
    from azure.storage.blob import generate_container_sas

    token = generate_container_sas("dummy", "runs", KEY, permission="racwdl", expiry="2100-01-01T00:00:00Z")
    dts.save_model(llama(1), "az://runs/model")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", token)
    with SlowCopies(settings["AZURE_STORAGE_ENDPOINT"], "pending") as proxy:
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", proxy.endpoint)
        dts.save_model(llama(2), "az://runs/model")
    assert_same(stock_weights(container, tmp_path), weights(llama(2)))
