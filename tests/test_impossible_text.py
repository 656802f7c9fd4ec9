"""Null characters and lone surrogates, where no such text can be."""

import pytest

from evalsinks import ReportError, SettingsError, decode, encode
from evalsinks.destinations.urls import sink_from_url
from evalsinks.testing import example_report


@pytest.mark.parametrize("word", [b'"pass"', b'"ratio"'])
def test_a_lone_surrogate_in_a_closed_field_is_a_report_error(word):
    with pytest.raises(ReportError, match="must be one of"):
        decode(encode(example_report()).replace(word, b'"pa\\ud800ss"', 1))


@pytest.mark.parametrize("url", ["~\0/x", "a\0b", "file:///a%00b", "a\ud800"], ids=range(4))
def test_a_path_that_no_system_takes_is_a_settings_error(url):
    with pytest.raises(SettingsError, match="null character"):
        sink_from_url(url)
