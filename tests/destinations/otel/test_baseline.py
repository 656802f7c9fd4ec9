import json

from evalsinks import decode
from evalsinks.testing import sealed
from tests.benchmarks.bench_otel import stock_sdk
from tests.benchmarks.workload import document
from tests.destinations.otel.helpers import send
from tests.support.otlp import Receiver, attributes


async def test_the_benchmarks_baseline_sends_what_the_sink_does(receiver):
    data = document(100)
    await send(receiver.url, sealed(decode(data)))
    with Receiver() as other, stock_sdk(other.endpoint) as send_through_sdk:
        send_through_sdk(json.loads(data)["report"])
        ours, theirs = (
            [(span.name, span.status.code, attributes(span)) for span in each.spans]
            + [(event.event_name, event.body, attributes(event)) for event in each.logs]
            for each in (receiver, other)
        )

    assert len(ours) > 350
    assert ours == theirs
