"""A real S3 server for tests and benchmarks: MinIO if it is on PATH, else moto's."""

import http.client
import os
import secrets
import shutil
import ssl
import subprocess
import sys
import tempfile
import weakref
from base64 import b64encode
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support.servers import HOST, ServerProcess, free_port, is_listening, write_certificates

KMS_KEY = "test-key"


class S3Server:
    """`stop()` is an outage: `start()` brings back the same port and data. `close()`, or leaving `with`, ends it.

    `tls` and `region` need MinIO, which without a region accepts any.
    """

    def __init__(self, *, tls=False, region=None):
        self.is_minio = shutil.which("minio") is not None
        self.port = free_port()
        self.endpoint = f"{'https' if tls else 'http'}://{HOST}:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="evalsinks-s3-"))
        self._remove_folder = weakref.finalize(self, _remove, self.folder, os.getpid())
        self.ca_bundle = write_certificates(self.folder / "certs") if tls else None
        self.environment = {
            "AWS_ACCESS_KEY_ID": f"test-{secrets.token_hex(6)}",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
            "AWS_DEFAULT_REGION": region or "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._region = region
        self._kms_key = b64encode(secrets.token_bytes(32)).decode()
        self._child = self._client = None
        self._running = False

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close()

    def start(self):
        if not self._running:
            self._start_minio() if self.is_minio else self._switch_moto(on=True)
            self._running = True
        return self

    def stop(self):
        if self._running:
            self._child.stop() if self.is_minio else self._switch_moto(on=False)
            self._running = False
        if self._client:
            self._client.close()

    def close(self):
        self.stop()
        if self._child:
            self._child.stop()
        self._remove_folder()

    def client(self):
        """A boto3 client with every permission, shared by all callers."""
        if self._client is None:
            import boto3

            self._client = boto3.Session().client(
                "s3",
                endpoint_url=self.endpoint,
                verify=str(self.ca_bundle) if self.ca_bundle else None,
                region_name=self.environment["AWS_DEFAULT_REGION"],
                aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
                aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            )
        return self._client

    def new_bucket(self):
        """The name of a new, empty bucket."""
        name = f"evals-{secrets.token_hex(6)}"
        self.client().create_bucket(Bucket=name)
        return name

    def url(self, bucket, prefix=""):
        trust = f"&ca_bundle={quote(str(self.ca_bundle))}" if self.ca_bundle else ""
        return f"s3://{bucket}{'/' if prefix else ''}{quote(prefix)}?endpoint={self.endpoint}{trust}"

    def keys(self, bucket):
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [found["Key"] for page in pages for found in page.get("Contents", ())]

    def objects(self, bucket):
        return {key: self.client().get_object(Bucket=bucket, Key=key)["Body"].read() for key in self.keys(bucket)}

    def _start_minio(self):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{self._kms_key}",
            **({"MINIO_SITE_REGION": self._region} if self._region else {}),
        }
        places = [self.folder / "data", "--address", f"{HOST}:{self.port}", "--certs-dir", self.folder / "certs"]
        self._child = ServerProcess(["minio", "server", *places], env=env).wait_until(self._minio_is_ready)

    def _minio_is_ready(self):
        if self.ca_bundle:
            trust = ssl.create_default_context(cafile=self.ca_bundle)
            connection = http.client.HTTPSConnection(HOST, self.port, timeout=5, context=trust)
        else:
            connection = http.client.HTTPConnection(HOST, self.port, timeout=5)
        try:
            with closing(connection):
                connection.request("GET", "/minio/health/cluster")  # `ready` answers before writes work.
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False

    def _switch_moto(self, *, on):
        if self._child is None:
            command = [sys.executable, Path(__file__).with_name("moto_child.py"), self.port]
            env = {**os.environ, **self.environment, "PYTHONSAFEPATH": "1"}  # This folder shadows `secrets`.
            self._child = ServerProcess(command, env=env, stdin=subprocess.PIPE)
        os.write(self._child.process.stdin.fileno(), b"\n")
        self._child.wait_until(lambda: is_listening(self.port) == on)


def _remove(folder, owner):
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class Bucket:
    """A new bucket, whose server's credentials are put in the environment."""

    def __init__(self, server, monkeypatch):
        self.server = server
        self.name = server.new_bucket()
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)

    def url(self, prefix=""):
        return self.server.url(self.name, prefix)

    def objects(self):
        return self.server.objects(self.name)


@pytest.fixture(scope="session")
def s3_server():
    with S3Server() as server:
        yield server


@pytest.fixture
def bucket(s3_server, isolated_environment, monkeypatch):
    return Bucket(s3_server, monkeypatch)
