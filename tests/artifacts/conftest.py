import os
from itertools import count

import pytest

from tests.support.origins import Site

_buckets = count()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of downloads, for this process and the servers that it starts."""
    monkeypatch.delenv("SERVING_DOWNLOAD_DIR", raising=False)
    monkeypatch.delenv("DJL_VENV_DIR", raising=False)
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(tmp_path / "cache é"))
    return tmp_path / "cache é/downloads"


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="session")
def moto_url():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


class Bucket:
    def __init__(self):
        import boto3

        self.name, self.client = f"bucket-{next(_buckets)}", boto3.Session().client("s3")
        self.client.create_bucket(Bucket=self.name)

    def put(self, prefix, files, **options):
        for name, content in files.items():
            self.client.put_object(Bucket=self.name, Key=prefix + name, Body=content, **options)
        return f"s3://{self.name}/{prefix}"


@pytest.fixture
def aws(monkeypatch, moto_url):
    """Keeps boto3 from the user's own account, and from the metadata address."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": moto_url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def bucket(aws):
    return Bucket()
