"""The sink's resource.

The SDK gets only scrubbed values. `Resource.create` is not used: it reads the environment unscrubbed, logs a
malformed item as it stands, and runs detectors.
"""

from collections.abc import Iterable, Mapping
from functools import reduce

from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, Resource

from evalsinks.destinations.otel.config import Scalar, Signal
from evalsinks.destinations.otel.wire import resource_of
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import is_secret_name


def build_resource(layers: Iterable[Mapping[str, Scalar]], redactor: Redactor) -> Resource:
    """Scrub the layers and merge them. Later ones override earlier ones."""

    def clean(text: str) -> str:
        return redactor.scrub(text.encode(errors="backslashreplace").decode())

    def value_of(key: str, value: Scalar) -> Scalar:
        text = clean(str(value))
        if is_secret_name(key):
            return redactor.scrubber.marker("secret", text)
        return value if text == str(value) else text

    scrubbed = ({clean(key): value_of(key, value) for key, value in layer.items() if key} for layer in layers)
    return reduce(Resource.merge, map(Resource, scrubbed))


def encode_resource(resource: Resource, signal: Signal, instance: str) -> bytes:
    """Serialise it with an instance id. For metrics a configured id is extended, or workers' totals would collide."""
    if given := resource.attributes.get(SERVICE_INSTANCE_ID):
        instance = f"{given!s}-{instance}" if signal == "metrics" else str(given)
    return resource_of(resource.merge(Resource({SERVICE_INSTANCE_ID: instance})).attributes)
