"""Find credentials and personal data in text, and replace each with a keyed marker."""

from evalsinks.redaction.scrubbing.custom import Detector
from evalsinks.redaction.scrubbing.known import remember_secret
from evalsinks.redaction.scrubbing.markers import fingerprints
from evalsinks.redaction.scrubbing.names import is_secret_name
from evalsinks.redaction.scrubbing.scrubber import RedactionError, Scrubbed, Scrubber

__all__ = ["Detector", "RedactionError", "Scrubbed", "Scrubber", "fingerprints", "is_secret_name", "remember_secret"]
