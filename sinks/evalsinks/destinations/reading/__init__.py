"""Reading results back from a folder or a bucket."""

from evalsinks.destinations.reading.calls import (
    list_results,
    list_results_blocking,
    load_result,
    load_result_blocking,
    open_results,
)
from evalsinks.destinations.reading.entries import Entry, Listing, NoSuchResultError, Result, Skipped
from evalsinks.destinations.reading.results import Results

__all__ = [
    "Entry",
    "Listing",
    "NoSuchResultError",
    "Result",
    "Results",
    "Skipped",
    "list_results",
    "list_results_blocking",
    "load_result",
    "load_result_blocking",
    "open_results",
]
