"""S3 servers on loopback, with dummy keys: moto's by default, and MinIO where `make test-s3` has put it on the path."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.ranks import free_port

KEY, SECRET = "dummy-key-id", "dummy-secret-0123456789"
HAS_MINIO = bool(os.environ.get("TIEDSAVE_MINIO"))
needs_minio = pytest.mark.skipif(not HAS_MINIO, reason="run by `make test-s3`")
# moto's S3 alone. Its own server first tries each request against the addresses of all AWS services, and logs it.
MOTO = """
import logging, sys
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple
logging.getLogger("werkzeug").setLevel(logging.WARNING)
run_simple(sys.argv[1], int(sys.argv[2]), create_backend_app("s3"), threaded=True)
"""


class Server:
    """`prefix` goes before its command, to start it in a network namespace."""

    def __init__(self, folder, *, minio=HAS_MINIO, host="127.0.0.1", prefix=()):
        self._folder, self._minio, self._prefix = Path(folder), minio, list(prefix)
        self.host, self.port = host, free_port()
        self.endpoint = f"http://{host}:{self.port}"
        self.process = None

    def start(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-c", MOTO, self.host, str(self.port)]
        settings = {}
        if self._minio:
            command = ["minio", "server", "--quiet", "--address", f"{self.host}:{self.port}", self._folder / "data"]
            command += ["--certs-dir", self._folder / "certs"]
            settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_REGION": "us-east-1"}
            settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        with open(self._folder / "log", "a") as log:
            self.process = subprocess.Popen(
                [*self._prefix, *command], env=os.environ | settings, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 60
        while not (self._prefix or self._is_listening()):
            assert self.process.poll() is None and time.monotonic() < deadline, (self._folder / "log").read_text()
            time.sleep(0.05)
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        with contextlib.suppress(OSError), socket.create_connection((self.host, self.port), 1):
            return True
        return False

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


@dataclass(frozen=True)
class Bucket:
    """What it tells of its objects comes from boto3, and so not through the client under test."""

    endpoint: str
    name: str

    @classmethod
    def new(cls, endpoint):
        bucket = cls(endpoint, f"test-{uuid.uuid4().hex[:12]}")
        bucket.client().create_bucket(Bucket=bucket.name)
        return bucket

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def settings(self):
        return {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": self.endpoint}

    def use(self):
        """For a rank, which does not inherit the test's environment."""
        os.environ.update(self.settings())
        return self

    def client(self):
        import boto3
        from botocore.config import Config

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        patient = Config(retries={"max_attempts": 10})
        return boto3.client("s3", "us-east-1", endpoint_url=self.endpoint, config=patient, **keys)

    def sizes(self, prefix=""):
        """Of all objects, by their keys after `prefix`."""
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return {item["Key"][len(prefix) :]: item["Size"] for page in pages for item in page.get("Contents", ())}

    def put(self, key, data):
        self.client().put_object(Bucket=self.name, Key=key, Body=data)

    def read(self, key):
        return self.client().get_object(Bucket=self.name, Key=key)["Body"].read()

    def download(self, prefix, folder):
        client = self.client()
        folder.mkdir(parents=True, exist_ok=True)
        for name in self.sizes(f"{prefix}/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "wb") as file:
                shutil.copyfileobj(client.get_object(Bucket=self.name, Key=f"{prefix}/{name}")["Body"], file)
        return folder

    def upload(self, folder, prefix):
        client = self.client()
        for path in (path for path in folder.rglob("*") if path.is_file()):
            client.upload_file(str(path), self.name, f"{prefix}/{path.relative_to(folder)}")

    def open_uploads(self):
        """MinIO lists those of all its buckets, so each is looked up in this one."""
        client, keys = self.client(), []
        for upload in client.list_multipart_uploads(Bucket=self.name).get("Uploads", ()):
            with contextlib.suppress(client.exceptions.NoSuchUpload):
                client.list_parts(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])
                keys.append(upload["Key"])
        return keys
