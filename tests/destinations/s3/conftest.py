import secrets
import shutil
from functools import cache

import pytest
from botocore.loaders import JSONFileLoader

from tests.destinations.s3.scripted import ScriptedStore
from tests.support.s3 import S3Server


@pytest.fixture(scope="package", autouse=True)
def models_read_once():
    """Every sink that opens parses botocore's models, which would be most of these tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        load, loader = JSONFileLoader.load_file, JSONFileLoader()
        patch.setattr(JSONFileLoader, "load_file", staticmethod(cache(lambda path: load(loader, path))))
        yield


@pytest.fixture
def keys(isolated_environment, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "first")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secrets.token_hex(20))


@pytest.fixture
async def store(keys):
    async with ScriptedStore() as store:
        yield store


@pytest.fixture(scope="package")
def strict_server():
    """MinIO over TLS, in a region that is not the default one."""
    if not shutil.which("minio"):
        pytest.skip("needs MinIO on PATH: moto has no TLS, users, regions or checksums")
    with S3Server(tls=True, region="eu-west-1") as server:
        yield server
