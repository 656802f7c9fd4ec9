"""Send eval results and workers' events once; they reach files, S3 and OpenTelemetry, redacted and durable."""

from evalsinks.delivery.sink import Hint, Sink, SinkError, Store
from evalsinks.destinations.file import FileSink
from evalsinks.destinations.otel import OTelSink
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
    "ConversationExcerpt",
    "Diagnostic",
    "Evaluator",
    "Evidence",
    "FileSink",
    "Finding",
    "Hint",
    "Measurement",
    "MessageIndex",
    "OTelSink",
    "Payload",
    "Provenance",
    "RedactionError",
    "Redactor",
    "Reference",
    "Report",
    "ReportError",
    "S3Sink",
    "Sample",
    "SettingsError",
    "Sink",
    "SinkError",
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
    "decode",
    "encode",
]
