"""A server's answer, and what it means. No I/O."""

import re
from collections.abc import Mapping
from contextlib import suppress
from xml.etree import ElementTree

from evalsinks.delivery.sink import ErrorClass, SinkError
from evalsinks.destinations.network import retry_after
from evalsinks.destinations.s3.hints import S3Hint
from evalsinks.destinations.s3.settings import REGION

_Meaning = tuple[ErrorClass, S3Hint]

_CODES: dict[_Meaning, str] = {
    ("credentials", S3Hint.UNKNOWN_KEY): "InvalidAccessKeyId InvalidSecurity",
    ("credentials", S3Hint.WRONG_SECRET): "SignatureDoesNotMatch",
    ("credentials", S3Hint.EXPIRED): "ExpiredToken InvalidToken InvalidTokenId TokenRefreshRequired",
    ("credentials", S3Hint.CLOCK): "RequestTimeTooSkewed RequestExpired",
    ("permission", S3Hint.MAY_NOT_PUT): "AccessDenied",
    ("permission", S3Hint.ACCOUNT): "AccountProblem AllAccessDisabled NotSignedUp",
    ("permission", S3Hint.ARCHIVED): "InvalidObjectState",
    ("misconfigured", S3Hint.NO_BUCKET): "NoSuchBucket InvalidBucketName",
    ("misconfigured", S3Hint.WRONG_REGION): (
        "AuthorizationHeaderMalformed PermanentRedirect TemporaryRedirect IllegalLocationConstraintException "
        "InvalidRegion"
    ),
    ("misconfigured", S3Hint.BAD_OPTION): "NotImplemented InvalidArgument InvalidRequest",
    ("misconfigured", S3Hint.BAD_STORAGE_CLASS): "InvalidStorageClass",
    ("throttled", S3Hint.SLOW_DOWN): "SlowDown SlowDownRead SlowDownWrite TooManyRequests KMS.ThrottlingException",
    ("timeout", S3Hint.TIMED_OUT): "RequestTimeout",
    ("unavailable", S3Hint.SERVER_FAILED): "InternalError ServiceUnavailable",
    ("unavailable", S3Hint.FULL): "QuotaExceeded XMinioStorageFull XMinioAdminBucketQuotaExceeded",
    ("unavailable", S3Hint.DAMAGED): "BadDigest XAmzContentSHA256Mismatch XAmzContentChecksumMismatch IncompleteBody",
    ("unavailable", S3Hint.CONTENDED): "ConditionalRequestConflict OperationAborted PreconditionFailed",
    ("rejected", S3Hint.TOO_LARGE): "EntityTooLarge",
    ("rejected", S3Hint.BAD_NAME): "KeyTooLongError XMinioInvalidObjectName XMinioObjectExistsAsDirectory",
}
_BY_CODE = {code: meaning for meaning, codes in _CODES.items() for code in codes.split()}
_BY_STATUS: dict[int, _Meaning] = {
    401: ("credentials", S3Hint.UNKNOWN_KEY),
    403: ("permission", S3Hint.MAY_NOT_PUT),
    407: ("misconfigured", S3Hint.PROXY),
    408: ("timeout", S3Hint.TIMED_OUT),
    409: ("unavailable", S3Hint.CONTENDED),
    412: ("unavailable", S3Hint.CONTENDED),
    413: ("rejected", S3Hint.TOO_LARGE),
    429: ("throttled", S3Hint.SLOW_DOWN),
    507: ("unavailable", S3Hint.FULL),
}


class Reply:
    """`headers` has lower-case names. `code` is the S3 error code, which can come with a 200, or else empty."""

    def __init__(self, method: str, status: int, headers: Mapping[str, str], body: bytes) -> None:
        self.method, self.status, self.headers, self.body = method, status, headers, body
        self.code = self._region = ""
        is_content = method == "GET" and status == 200
        if body and not is_content and (document := xml(body)) is not None and document.tag.endswith("Error"):
            self.code, self._region = document.findtext("{*}Code", ""), document.findtext("{*}Region", "")

    @property
    def has_object(self) -> bool:
        """Whether S3 stored or sent an object. Any web server can say 200."""
        return self.status == 200 and not self.code and "etag" in self.headers

    @property
    def better_region(self) -> str | None:
        """The bucket's region, if the request went to another."""
        if self.status == 200 or self.meaning[1] is not S3Hint.WRONG_REGION:
            return None
        region = self.headers.get("x-amz-bucket-region") or self._region
        return region if re.fullmatch(REGION, region) else None

    @property
    def meaning(self) -> _Meaning:
        """What went wrong, given that this is not the answer wanted."""
        kind, hint = _BY_CODE.get(self.code) or self._meaning_of_an_unknown_code()
        return kind, S3Hint.MAY_NOT_READ if hint is S3Hint.MAY_NOT_PUT and self.method == "GET" else hint

    def _meaning_of_an_unknown_code(self) -> _Meaning:
        if self.code.lower().startswith("kms"):
            return "misconfigured", S3Hint.BAD_KMS_KEY
        if self.status in _BY_STATUS:
            return _BY_STATUS[self.status]
        if self.status >= 500 and self.status != 501:
            return "unavailable", S3Hint.SERVER_FAILED
        if self.status in (301, 307) and "x-amz-bucket-region" in self.headers:
            return "misconfigured", S3Hint.WRONG_REGION
        return "misconfigured", S3Hint.BAD_OPTION if self.code else S3Hint.NOT_S3

    @property
    def refuses_a_header(self) -> bool:
        return self.status == 501 or (self.status == 400 and self.meaning[1] is S3Hint.BAD_OPTION)

    def error(self) -> SinkError:
        return SinkError(*self.meaning, retry_after=retry_after(self.headers))


def xml(body: bytes) -> ElementTree.Element | None:
    with suppress(ElementTree.ParseError, LookupError, ValueError):
        return ElementTree.fromstring(body.lstrip())
    return None
