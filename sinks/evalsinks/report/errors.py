"""Errors that name a rule and a place, and never quote content."""

from typing import Self


class ReportError(ValueError):
    """A report or sample breaks a rule. `path` says where, as in `samples[12].assessments[0].status`."""

    def __init__(self, rule: str, path: str = "") -> None:
        super().__init__(rule)
        self.rule = rule
        self.path = path

    def __str__(self) -> str:
        return f"{self.path}: {self.rule}" if self.path else self.rule

    def within(self, parent: str) -> Self:
        self.path = f"{parent}.{self.path}" if self.path else parent
        return self


class UnknownVersionError(ReportError):
    """The document is not in a format version that this release reads."""


class TooLargeError(ReportError):
    """The document is past the format's size limit."""
