"""Read report/v1 and other runners' results, recognised by content. Each format's module loads on demand."""

from evalsinks.integrations.importers.base import Imported, ImportOptions, NotResultsError
from evalsinks.integrations.importers.reading import read_reports, read_results, without_companions

__all__ = ["ImportOptions", "Imported", "NotResultsError", "read_reports", "read_results", "without_companions"]
