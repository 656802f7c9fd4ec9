"""The OpenTelemetry sink. Only `sink`, `config` and `hints` load before a sink is opened."""

from evalsinks.destinations.otel.hints import OTelHint, OTelNote
from evalsinks.destinations.otel.sink import OTelSink

__all__ = ["OTelHint", "OTelNote", "OTelSink"]
