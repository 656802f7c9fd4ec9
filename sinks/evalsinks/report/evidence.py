"""The eight kinds of evidence that an assessment can carry."""

from datetime import timedelta
from typing import Literal, Self, get_args

from msgspec import field

from evalsinks.report.record import (
    Count,
    Excerpt,
    Hash,
    Name,
    OptionalName,
    OptionalRevision,
    Record,
    Severity,
    TokenCount,
    assemble,
    nanoseconds,
)

EvidenceKind = Literal[
    "conversation_excerpt",
    "message_index",
    "timing",
    "usage",
    "tool_operation",
    "structured_output_error",
    "structured_output",
    "evaluator_diagnostic",
]
StructuredErrorReason = Literal["invalid_json", "schema_mismatch", "missing_field", "out_of_range", "empty_output"]


class ConversationExcerpt(Record, frozen=True, kw_only=True, rename="pascal"):
    message_index: Count = 0
    role: str = ""
    hash: Hash = ""
    redacted: Excerpt = ""


class MessageIndex(Record, frozen=True, kw_only=True, rename="pascal"):
    index: Count = 0


class Timing(Record, frozen=True, kw_only=True, init=False, rename="pascal"):
    label: OptionalName
    duration_nanos: Count = field(name="Duration")

    def __new__(cls, *, label: str = "", duration: timedelta | None = None, duration_nanos: int = 0) -> Self:
        return assemble(cls, label=label, duration_nanos=nanoseconds(duration, duration_nanos))


class Tokens(Record, frozen=True, kw_only=True, rename="pascal"):
    input_tokens: TokenCount = 0
    output_tokens: TokenCount = 0
    cache_read_tokens: TokenCount = 0
    cache_creation_tokens: TokenCount = 0
    reasoning_tokens: TokenCount = 0


class Usage(Record, frozen=True, kw_only=True, init=False, rename="pascal"):
    """A model's token counts, given one by one, as in `Usage(model="m", input_tokens=9)`, and read from `tokens`."""

    model: OptionalRevision
    tokens: Tokens = field(name="Usage")

    def __new__(
        cls,
        *,
        model: str = "",
        input_tokens: int = 0,
        output_tokens: int = 0,
        cache_read_tokens: int = 0,
        cache_creation_tokens: int = 0,
        reasoning_tokens: int = 0,
    ) -> Self:
        tokens = Tokens(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cache_read_tokens,
            cache_creation_tokens=cache_creation_tokens,
            reasoning_tokens=reasoning_tokens,
        )
        return assemble(cls, model=model, tokens=tokens)


class ToolOperation(Record, frozen=True, kw_only=True, rename="pascal"):
    tool_name: Name
    tool_use_id: str = field(default="", name="ToolUseID")
    args_hash: Hash = ""
    args_bytes: Count = 0
    result_bytes: Count = 0
    is_error: bool = False


class StructuredError(Record, frozen=True, kw_only=True, rename="pascal"):
    schema: OptionalRevision = ""
    reason: StructuredErrorReason
    detail_hash: Hash = ""


class StructuredOutput(Record, frozen=True, kw_only=True, rename="pascal"):
    schema_name: OptionalName = ""
    schema_revision: OptionalRevision = ""


class Diagnostic(Record, frozen=True, kw_only=True, init=False, rename="pascal"):
    code: Name
    severity: Severity
    message: Excerpt

    def __new__(cls, *, code: str, severity: Severity = "info", message: str = "") -> Self:
        return assemble(cls, code=code, severity=severity, message=message)


class Evidence(Record, frozen=True, kw_only=True, init=False, rename="pascal"):
    """One fact behind an assessment. Give exactly one of the eight; `kind` follows from it."""

    id: Name = field(name="ID")
    kind: EvidenceKind
    conversation_excerpt: ConversationExcerpt | None = None
    message_index: MessageIndex | None = None
    timing: Timing | None = None
    usage: Usage | None = None
    tool_operation: ToolOperation | None = None
    structured_error: StructuredError | None = None
    structured_output: StructuredOutput | None = None
    diagnostic: Diagnostic | None = None

    def __new__(
        cls,
        *,
        id: str,
        conversation_excerpt: ConversationExcerpt | None = None,
        message_index: MessageIndex | int | None = None,
        timing: Timing | None = None,
        usage: Usage | None = None,
        tool_operation: ToolOperation | None = None,
        structured_error: StructuredError | None = None,
        structured_output: StructuredOutput | None = None,
        diagnostic: Diagnostic | None = None,
    ) -> Self:
        if message_index is not None and not isinstance(message_index, MessageIndex):
            message_index = MessageIndex(index=message_index)
        slots = (conversation_excerpt, message_index, timing, usage, tool_operation)
        kind, given = "timing", {}  # With none given, any kind will do: the rules then report the missing slot.
        for position, value in enumerate((*slots, structured_error, structured_output, diagnostic)):
            if value is not None:
                kind, slot = _SLOTS[position]
                given[slot] = value
        return assemble(cls, id=id, kind=kind, **given)


SLOT_OF_KIND: dict[str, str] = dict(zip(get_args(EvidenceKind), Evidence.__struct_fields__[2:], strict=True))
_SLOTS = tuple(SLOT_OF_KIND.items())


class Reference(Record, frozen=True, kw_only=True, rename="pascal"):
    """Points a finding at evidence of the same assessment, at a message, or at both."""

    evidence: OptionalName = ""
    message_index: Count | None = None
