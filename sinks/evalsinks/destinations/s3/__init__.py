"""The sink for S3 and compatible stores. aiobotocore loads when a sink is first opened."""

from evalsinks.destinations.s3.hints import S3Hint, S3Note
from evalsinks.destinations.s3.sink import S3Sink

__all__ = ["S3Hint", "S3Note", "S3Sink"]
