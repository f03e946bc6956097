import pytest

from tests.support.buckets import Bucket, Server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    pytest.importorskip("obstore")
    with Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    made = Bucket.new(s3_server.endpoint)
    for name, value in made.settings().items():
        monkeypatch.setenv(name, value)
    return made
