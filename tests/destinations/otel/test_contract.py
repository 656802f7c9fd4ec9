import pytest

from evalsinks import decode
from evalsinks.destinations.otel import OTelSink
from evalsinks.testing import SinkContract
from tests.support.otlp import attributes
from tests.support.servers import free_port


class TestOverHttp(SinkContract):
    @pytest.fixture
    def sink(self, receiver):
        self.receiver = receiver
        return OTelSink.from_url(receiver.url)

    @pytest.fixture
    def broken_sink(self):
        return OTelSink.from_url(f"otlp+http://127.0.0.1:{free_port()}")

    async def arrived(self, sink, payload):
        report = decode(payload.body)
        spans, events = (
            {record.span_id for record in records if attributes(record)["evalsinks.run.id"] == report.id}
            for records in (self.receiver.spans, self.receiver.logs)
        )
        return (len(spans), len(events)) == (len(report.samples) + 1, len(report.samples))


class TestOverGrpc(TestOverHttp):
    @pytest.fixture
    def sink(self, receiver):
        self.receiver = receiver
        return OTelSink.from_url(receiver.grpc_url)

    @pytest.fixture
    def broken_sink(self):
        return OTelSink.from_url(f"otlp+grpc://127.0.0.1:{free_port()}")
