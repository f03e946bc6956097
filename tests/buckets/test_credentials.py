"""What is wrong with a user's set-up shows in the dry run, with its remedy, and no secret is repeated."""

import logging
import os
import sys
import traceback

import pytest

import dist_tiedsave as dts
from tests.support import trainers
from tests.support.buckets import KEY, SECRET, Bucket, needs_minio
from tests.support.cli import text
from tests.support.models import assert_same, llama, weights
from tests.support.proxy import Proxy, Refusal
from tests.support.ranks import free_port, run
from tests.support.training import job

TOKEN = "dummy-session-token"
# S3 repeats what it was sent.
ECHO = f"<AWSAccessKeyId>{KEY}</AWSAccessKeyId><Message>{SECRET}</Message><Token-0>{TOKEN}</Token-0>"


def dry_run_error(folder, caplog, **options):
    caplog.set_level(logging.DEBUG, "dist_tiedsave")
    with pytest.raises(dts.TiedSaveError) as caught:
        dts.Checkpointer(folder, {"model": llama()}, **options).resume()
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert not [secret for secret in (KEY, SECRET, TOKEN) if secret in shown]
    return str(caught.value)


def test_a_missing_bucket(bucket, caplog):
    assert "The bucket does not exist. Create it" in dry_run_error("s3://no-such-bucket/run", caplog)
    assert "The bucket does not exist" in text("inspect", "s3://no-such-bucket/run", status=2)


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(dts.UsageError, match=r'pip install "dist-tiedsave\[cloud\]"'):
        dts.save_model(llama(), "s3://bucket/model")


def test_a_server_that_is_not_there(bucket, caplog, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert "Check the endpoint and the network" in dry_run_error(bucket / "run", caplog, timeout=1)


@pytest.mark.parametrize(
    ("refusal", "only", "remedy"),
    [
        (Refusal(403, "InvalidAccessKeyId", ECHO), None, "Check AWS_ACCESS_KEY_ID"),
        (Refusal(400, "ExpiredToken", ECHO), None, "have expired"),
        (Refusal(301, "PermanentRedirect", ECHO), None, "Set AWS_REGION"),
        (Refusal(403, "AccessDenied", ECHO), lambda request: "list-type" in request.path, "may not list"),
        (Refusal(403, "AccessDenied", ECHO), lambda request: request.method == "PUT", "may not write"),
        (Refusal(403, "AccessDenied", ECHO), lambda request: "delete" in repr(request).lower(), "may not delete"),
    ],
    ids=["keys", "token", "region", "list", "write", "delete"],
)
def test_a_refusal(bucket, caplog, monkeypatch, refusal, only, remedy):
    with Proxy(bucket.endpoint, lambda request: refusal if only is None or only(request) else None) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN if only is None else "")
        assert remedy in dry_run_error(bucket / "run", caplog)


@needs_minio
@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [
        ("AWS_SECRET_ACCESS_KEY", f"{SECRET}-wrong", "The credentials are wrong"),
        ("AWS_ACCESS_KEY_ID", f"{KEY}-wrong", "The credentials are wrong"),
        ("AWS_REGION", "eu-west-1", "Set AWS_REGION to us-east-1"),
    ],
)
def test_what_a_real_server_refuses(bucket, caplog, monkeypatch, variable, value, remedy):
    monkeypatch.setenv(variable, value)
    assert remedy in dry_run_error(bucket / "run", caplog)


@needs_minio
def test_a_node_that_may_not_write_stops_all_ranks_in_the_dry_run(bucket):
    def work(rank):
        (read_only if rank else bucket).use()
        with pytest.raises(dts.TiedSaveError, match="may not write"):
            job("zero3", register={"folder": bucket / "run"}).handle.resume()

    denied = Refusal(403, "AccessDenied")
    with Proxy(bucket.endpoint, lambda request: denied if request.method == "PUT" else None) as proxy:
        read_only = Bucket(proxy.endpoint, bucket.name)
        run(work)
    assert not bucket.sizes()


def test_trainer_stops_before_its_first_step(bucket, tmp_path):
    def work(rank):
        bucket.use()
        trainer = trainers.make("single", tmp_path, llama(), register={"folder": "s3://no-such-bucket/run"})
        with pytest.raises(dts.TiedSaveError, match="The bucket does not exist"):
            trainer.train()
        return trainer.state.global_step

    assert run(work, 1) == [0]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_profile_gives_the_keys_and_the_endpoint(bucket, tmp_path, monkeypatch, newline):
    keys = f"[training]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "credentials").write_text(keys, newline=newline)
    config = f"[profile training]\nregion = us-east-1\nendpoint_url = {bucket.endpoint}\n"
    (tmp_path / "config").write_text(config, newline=newline)
    for name in bucket.settings():
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "training")
    dts.save_model(llama(1), bucket / "model")
    model = llama(2)
    dts.load_model(model, bucket / "model")
    assert_same(weights(model), weights(llama(1)))
    monkeypatch.delenv("AWS_PROFILE")  # the oracle's boto3 has read the configuration already
    stored = b"".join(map(bucket.read, bucket.sizes()))
    assert not [secret for secret in (KEY, SECRET, bucket.endpoint) if secret.encode() in stored]


def test_a_profile_that_does_not_exist(bucket, caplog, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "Check AWS_PROFILE" in dry_run_error(bucket / "run", caplog)


@pytest.mark.parametrize("url", [f"s3://{KEY}:{SECRET}@bucket/run", f"s3://bucket/run?X-Amz-Signature={SECRET}"])
def test_a_url_with_a_secret_is_refused_and_not_repeated(url):
    with pytest.raises(dts.UsageError, match="belong in the environment") as caught:
        dts.save_model(llama(), url)
    assert SECRET not in str(caught.value) + text("inspect", url, status=2)
    assert not os.path.exists("s3:")
