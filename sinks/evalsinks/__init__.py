"""Send eval results and workers' events once; they reach files, S3 and OpenTelemetry, redacted and durable."""

from evalsinks.api.blocking import BlockingRouter
from evalsinks.api.comparing import compare
from evalsinks.api.router import Router
from evalsinks.delivery.finishing import IncompleteRunError
from evalsinks.delivery.outbox import OutboxFullError
from evalsinks.delivery.outcomes import Delivery, Failure, Outcome, Receipt, SinkStats
from evalsinks.delivery.run import Run
from evalsinks.delivery.run_keeper import RunInUseError
from evalsinks.delivery.sink import Hint, Sink, SinkError, Store
from evalsinks.destinations.file import FileSink
from evalsinks.destinations.otel import OTelSink
from evalsinks.destinations.reading import list_results, list_results_blocking, load_result, load_result_blocking
from evalsinks.destinations.s3 import S3Sink
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import RedactionError
from evalsinks.report.codec import decode, encode
from evalsinks.report.errors import ReportError, UnknownVersionError
from evalsinks.report.evidence import (
    ConversationExcerpt,
    Diagnostic,
    Evidence,
    MessageIndex,
    Reference,
    StructuredError,
    StructuredOutput,
    Timing,
    Tokens,
    ToolOperation,
    Usage,
)
from evalsinks.report.gate import Gate
from evalsinks.report.model import (
    Assessment,
    Evaluator,
    Finding,
    Measurement,
    Provenance,
    Report,
    Sample,
    StatusCount,
    Summary,
)
from evalsinks.state import SettingsError

__all__ = [
    "Assessment",
    "BlockingRouter",
    "ConversationExcerpt",
    "Delivery",
    "Diagnostic",
    "Evaluator",
    "Evidence",
    "Failure",
    "FileSink",
    "Finding",
    "Gate",
    "Hint",
    "IncompleteRunError",
    "Measurement",
    "MessageIndex",
    "OTelSink",
    "OutboxFullError",
    "Outcome",
    "Payload",
    "Provenance",
    "Receipt",
    "RedactionError",
    "Redactor",
    "Reference",
    "Report",
    "ReportError",
    "Router",
    "Run",
    "RunInUseError",
    "S3Sink",
    "Sample",
    "SettingsError",
    "Sink",
    "SinkError",
    "SinkStats",
    "StatusCount",
    "Store",
    "StructuredError",
    "StructuredOutput",
    "Summary",
    "Timing",
    "Tokens",
    "ToolOperation",
    "UnknownVersionError",
    "Usage",
    "compare",
    "decode",
    "encode",
    "list_results",
    "list_results_blocking",
    "load_result",
    "load_result_blocking",
]
