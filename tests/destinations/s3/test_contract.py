import pytest

from evalsinks import S3Sink
from evalsinks.testing import StoreContract
from tests.support.servers import free_port


class TestS3Sink(StoreContract):
    @pytest.fixture
    def sink(self, bucket):
        return S3Sink.from_url(bucket.url("nightly/a b"))

    @pytest.fixture
    def broken_sink(self, bucket):
        return S3Sink(bucket.name, endpoint=f"http://127.0.0.1:{free_port()}")
