"""What the workers in these tests run. The router is made when this is imported, for the sinks in EVALSINKS_TO."""

from evalsinks import BlockingRouter
from evalsinks.api import pipeline
from evalsinks.runtime import exits
from evalsinks.testing import example_report

# However busy the machine that runs the tests, the deadlines are not what is being tried.
pipeline._HURRIED_SECONDS, exits._TERMINATION_SECONDS = 20, 50
router = BlockingRouter()


def job(number, *, waits=False):
    delivery = router.write_report(example_report(f"job-{number}", samples=1))
    router.emit({"event": "worked", "n": number})
    if waits:
        delivery.wait()
