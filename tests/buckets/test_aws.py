"""What AWS does and the tests' servers do not: a proxy stands in for it."""

import json
import random
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import safetensors.torch
import torch
from accelerate.utils import ProjectConfiguration

import dist_tiedsave as dts
from tests.buckets.test_calls import large, loaded
from tests.support import trainers
from tests.support.buckets import HAS_MINIO, KEY, SECRET, Bucket, Server, needs_minio
from tests.support.cli import cli, text
from tests.support.models import assert_same, llama, weights
from tests.support.proxy import Proxy, Refusal
from tests.support.ranks import run
from tests.support.training import job

DENIED = Refusal(403, "AccessDenied")


def assert_stored(bucket, model):
    assert_same(safetensors.torch.load(bucket.read("model/model.safetensors")), weights(model))


def test_each_kind_of_request_may_time_out_once(bucket, monkeypatch):
    def kind(request):
        url = urlsplit(request.path)
        return request.method, url.path.endswith(".safetensors"), *sorted(parse_qs(url.query, keep_blank_values=True))

    def once(request):
        if kind(request) in struck:
            return None
        struck.add(kind(request))
        return Refusal(400, "RequestTimeout")

    struck, model, generator = set(), large(3), random.getstate()
    dts.save_model(llama(), bucket / "model")
    with Proxy(bucket.endpoint, once) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        dts.save_model(large(2), bucket / "model")
        dts.load_model(model, bucket / "model")
    assert {("PUT", True, "partNumber", "uploadId"), ("POST", True, "uploadId"), ("GET", True)} <= struck
    assert_stored(bucket, large(2))
    assert_same(weights(model), weights(large(2)))
    assert not bucket.open_uploads() and random.getstate() == generator


def test_a_part_that_always_times_out_ends_the_save(bucket, monkeypatch):
    timeout = Refusal(400, "RequestTimeout")
    with Proxy(bucket.endpoint, lambda request: timeout if "partNumber=2" in request.path else None) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pytest.raises(dts.TiedSaveError, match=r"400 RequestTimeout.*raise timeout="):
            dts.save_model(large(2), bucket / "model", timeout=6)
    assert not bucket.sizes() and not bucket.open_uploads()


def test_a_setting_that_only_obstore_reads_reaches_the_parts(bucket, monkeypatch):
    class Noting(Proxy):
        def forward(self, method, path, body, headers):
            payers.add(headers["x-amz-request-payer"])
            return super().forward(method, path, body, headers)

    payers = set()
    monkeypatch.setenv("AWS_REQUEST_PAYER", "true")
    with Noting(bucket.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        dts.save_model(large(2), bucket / "model")
    assert payers == {"requester"}
    assert_stored(bucket, large(2))


def only_under_run(bucket):
    """A policy for `bucket/run/*`. As on AWS, a key that does not exist is refused and not reported missing."""
    client = bucket.client()

    def policy(request):
        url = urlsplit(request.path)
        key, query = unquote(url.path).removeprefix(f"/{bucket.name}").lstrip("/"), parse_qs(url.query)
        if "list-type" in query:
            return None if query.get("prefix", [""])[0].startswith("run/") else DENIED
        if url.query.startswith("delete"):
            return None
        if key.startswith("run/") and request.method in ("GET", "HEAD"):
            listed = client.list_objects_v2(Bucket=bucket.name, Prefix=key).get("Contents", ())
            return None if key in [item["Key"] for item in listed] else DENIED
        return None if key.startswith("run/") else DENIED

    return policy


def export_and_resume(folder):
    for seed in (1, 2):
        dts.save_model(llama(seed), folder)
    assert_same(loaded(folder), weights(llama(2)))
    assert cli("verify", folder)["checksums"]
    with dts.Checkpointer(folder, {"model": llama(3)}, keep=1) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
    model = llama(4)
    assert dts.Checkpointer(folder, {"model": model}).resume().step == 2
    assert_same(weights(model), weights(llama(3)))


def test_a_policy_that_covers_only_the_folder(bucket, monkeypatch):
    with Proxy(bucket.endpoint, only_under_run(bucket)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        export_and_resume(bucket / "run")
        with pytest.raises(dts.TiedSaveError, match="may not list"):
            dts.save_model(llama(), bucket / "elsewhere")


def test_an_object_that_may_not_be_read_is_not_taken_for_absent(bucket, monkeypatch):
    dts.Checkpointer(bucket / "run", {"model": llama()}).save(1)
    with Proxy(bucket.endpoint, lambda request: DENIED if "/run/" in request.path else None) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pytest.raises(dts.TiedSaveError, match="may not read"):
            dts.Checkpointer(bucket / "run", {"model": llama()}).resume()


@needs_minio
@pytest.mark.parametrize("front_end", ["accelerate", "one folder", "trainer", "doctor"])
def test_each_front_end_under_a_policy_that_covers_only_the_folder(bucket, tmp_path, front_end):
    def work(rank):
        through.use()
        folder = bucket / "run"
        if front_end == "doctor":
            text("doctor", folder, "--size", "8MB")
        elif front_end == "trainer":
            trainers.make("ddp", tmp_path, llama(), register={"folder": folder}).train()
        else:
            numbered = {"register": {"folder": folder}, "project_config": ProjectConfiguration(total_limit=1)}
            live = job("ddp", **({} if front_end == "one folder" else numbered))
            path = [folder] if front_end == "one folder" else []
            for _ in range(2):
                live.accelerator.save_state(*path)
            live.train([0])
            live.accelerator.load_state(*path)
            assert_same(live.weights(), weights(llama()))

    with Proxy(bucket.endpoint, only_under_run(bucket)) as proxy:
        through = Bucket(proxy.endpoint, bucket.name)
        run(work)


@needs_minio
def test_such_a_policy_on_a_real_server(bucket, monkeypatch):
    import boto3

    arn, listing = f"arn:aws:s3:::{bucket.name}", {"StringLike": {"s3:prefix": "run/*"}}
    rights = [
        {"Effect": "Allow", "Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"], "Resource": f"{arn}/run/*"},
        {"Effect": "Allow", "Action": "s3:ListBucket", "Resource": arn, "Condition": listing},
    ]
    keys = boto3.client(
        "sts", "us-east-1", endpoint_url=bucket.endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    ).assume_role(
        RoleArn="arn:aws:iam::0:role/dummy",
        RoleSessionName="dummy",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": rights}),
    )["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
    export_and_resume(bucket / "run")


class Sidecar:
    """Renews the keys in a profile. From then on the proxy refuses the old ones."""

    def __init__(self, folder, source, monkeypatch):
        self.source, self.file, self.renewals = source, folder / "keys", 0
        self.renew()
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        if source == "file":
            monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(self.file))
        else:
            (folder / "config").write_text(f"[default]\ncredential_process = cat {self.file}\n")
            monkeypatch.setenv("AWS_CONFIG_FILE", str(folder / "config"))

    def renew(self):
        key = f"dummy-{self.renewals + 1}"
        as_profile = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n"
        as_json = json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET})
        self.file.with_suffix(".new").write_text(as_profile if self.source == "file" else as_json)
        self.file.with_suffix(".new").replace(self.file)
        self.renewals += 1

    def refuse_old_keys(self, request):
        return None if request.key_id == f"dummy-{self.renewals}" else Refusal(400, "ExpiredToken")


@pytest.fixture
def moto_bucket(bucket, tmp_path):
    """MinIO would refuse any key but its own."""
    if not HAS_MINIO:
        yield bucket
        return
    with Server(tmp_path / "moto", minio=False) as server:
        yield Bucket.new(server.endpoint)


@pytest.mark.parametrize("source", ["file", "credential_process"])
def test_keys_are_renewed_between_saves_and_in_the_middle_of_an_upload(moto_bucket, tmp_path, monkeypatch, source):
    def renew_at_a_part(request):
        if "partNumber=2" in request.path and sidecar.renewals == 2:
            sidecar.renew()
        return sidecar.refuse_old_keys(request)

    sidecar = Sidecar(tmp_path, source, monkeypatch)
    with Proxy(moto_bucket.endpoint, renew_at_a_part) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        dts.save_model(llama(1), moto_bucket / "first")
        sidecar.renew()
        dts.save_model(large(2), moto_bucket / "model")
    assert sidecar.renewals == 3
    assert_stored(moto_bucket, large(2))


def test_a_file_of_keys_that_is_being_rewritten_is_waited_for(moto_bucket, tmp_path, monkeypatch):
    sidecar, model = Sidecar(tmp_path, "file", monkeypatch), torch.nn.Linear(2, 2)
    with Proxy(moto_bucket.endpoint, sidecar.refuse_old_keys) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        sidecar.file.write_text("")
        threading.Timer(0.5, sidecar.renew).start()
        dts.save_model(model, moto_bucket / "model")
    assert_stored(moto_bucket, model)
