"""An aiobotocore client that never blocks the event loop, raises only `SinkError`, and logs nothing."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession
from botocore import exceptions
from botocore.handlers import convert_body_to_file_like_object
from botocore.parsers import ResponseParserError
from botocore.session import Session
from botocore.utils import get_environ_proxies

from evalsinks.delivery.sink import SinkError
from evalsinks.destinations.http_client import HTTP_ERROR_KINDS
from evalsinks.destinations.network import NetworkErrorKind, error_kind_of
from evalsinks.destinations.s3 import quiet
from evalsinks.destinations.s3.hints import S3Hint
from evalsinks.destinations.s3.http_session import CaBundleError, S3HttpSession
from evalsinks.destinations.s3.responses import NETWORK_ERRORS, S3Response
from evalsinks.destinations.s3.settings import FROM_PROFILE, S3Settings
from evalsinks.redaction.scrubbing import remember_secret
from evalsinks.runtime.batching import Batcher
from evalsinks.runtime.forks import fork_gate
from evalsinks.runtime.tasks import ClosedError
from evalsinks.runtime.threads import Threads

_PARSER_ERRORS = (ResponseParserError, exceptions.PaginationError, LookupError, TypeError, ValueError)


class S3Client:
    """`api` is aiobotocore's client, whose requests are awaited through `call`."""

    def __init__(self, settings: S3Settings, threads: Threads) -> None:
        self.settings, self.threads = settings, threads
        self._source: Any = None  # What the credential chain found, or None if it is to be gone through again.
        self._renewals: Batcher[None, None] = Batcher(self._renew)

    async def open(self) -> None:
        await self.threads.run(self._create)
        await self._renew([])

    async def close(self) -> None:
        self._renewals.cancel()
        await self.api.close()

    async def call(self, request: Callable[[], Awaitable[Any]], *, is_read: bool = False) -> S3Response:
        """A response of any status is returned."""
        if self._credentials_are_due:
            with suppress(ClosedError):  # The request then fails as any does after closing.
                await self._renewals.submit(None)
        source = self._source
        response = S3Response(await _fields(request), is_read=is_read)
        # Some stores answer revoked keys with AccessDenied, and the remedy can be another role.
        kind, hint = response.meaning
        if (kind == "credentials" or hint is S3Hint.MAY_NOT_PUT) and source is self._source:
            self._source = None
        return response

    @fork_gate
    @quiet.our_call()
    def _create(self) -> None:
        """It reads models, settings and the CA bundle, so it needs a thread."""
        quiet.filter_loggers()
        try:
            # Given credentials, aiobotocore's coroutines wait for nothing here, so they end at their first step.
            self._create_api(AioSession(profile=self.settings.profile)).send(None)
            hint = S3Hint.BAD_CONFIG
        except StopIteration:
            return
        except Exception as error:
            hint = S3Hint.BAD_CA_BUNDLE if isinstance(error, CaBundleError) else S3Hint.BAD_CONFIG
        raise SinkError("misconfigured", hint)

    async def _create_api(self, session: Any) -> None:
        settings, endpoint = self.settings, _endpoint(session, self.settings.endpoint)
        session.set_credentials("unset", "unset")  # `_renew` fills them in, so the client never refreshes on the loop.
        self._credentials, self.is_aws = await session.get_credentials(), not endpoint
        config = AioConfig(
            http_session_cls=S3HttpSession,
            retries={"mode": "standard", "total_max_attempts": 1},
            defaults_mode="legacy",  # `auto` would ask the metadata service.
            ignore_configured_endpoint_urls=True,
            parameter_validation=False,
            user_agent="evalsinks",
            signature_version="s3v4",
            # A put brings its own checksums, in signed headers. botocore would hash the body again, on the loop,
            # and over HTTPS send it `aws-chunked`, which several compatible stores cannot read.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False}
            | ({"addressing_style": settings.addressing} if settings.addressing else {}),
        )
        bundle = settings.ca_bundle or session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        uses_tls = not endpoint or "https:" in (endpoint[:6], get_environ_proxies(endpoint).get("http", "")[:6])
        self.api = await session.create_client(
            "s3", settings.region, endpoint_url=endpoint, verify=uses_tls and (bundle or True), config=config
        ).__aenter__()
        events = self.api.meta.events
        events.register("response-received.s3", self._raise_unless_redirected)
        # A file would be sent with `Expect`, which costs a round trip, and be read on a thread.
        events.unregister("before-parameter-build.s3.PutObject", convert_body_to_file_like_object)
        self.paginator = self.api.get_paginator("list_objects_v2")
        # This sends nothing. It runs the endpoint rules, so settings that they refuse fail now.
        await self.api.generate_presigned_url("head_bucket", {"Bucket": settings.bucket})

    def _raise_unless_redirected(self, response_dict: Any, parsed_response: Any, **_: object) -> None:
        """botocore would leave a region that the user chose, and follow a redirect that names none for ever."""
        if response_dict and ("Error" in parsed_response or response_dict["status_code"] >= 300):
            parsed_response["ResponseMetadata"]["HTTPStatusCode"] = response_dict["status_code"]  # Not 500 for a 200.
            if self.settings.region or not S3Response(parsed_response).names_another_region:
                raise exceptions.ClientError(parsed_response, "")

    @property
    def _credentials_are_due(self) -> bool:
        return self._source is None or (hasattr(self._source, "refresh_needed") and self._source.refresh_needed())

    async def _renew(self, waiting: list[None]) -> list[None]:
        if self._credentials_are_due:
            source, self._source = self._source, None
            self._source, frozen = await self.threads.run(_look_up, self.settings.profile, source)
            self._credentials.access_key, self._credentials.secret_key, self._credentials.token = frozen[:3]
        return waiting


async def _fields(request: Callable[[], Awaitable[Any]]) -> Any:
    try:
        with quiet.our_call():
            return await request()
    except exceptions.ClientError as refusal:
        if "ResponseMetadata" in getattr(refusal, "response", ()):
            return refusal.response
        kind = NetworkErrorKind.OTHER_PROTOCOL
    except Exception as error:
        is_unreadable = isinstance(error, _PARSER_ERRORS)
        otherwise = NetworkErrorKind.OTHER_PROTOCOL if is_unreadable else NetworkErrorKind.DISCONNECTED
        kind = error_kind_of(error, HTTP_ERROR_KINDS, otherwise)
    raise SinkError(*NETWORK_ERRORS[kind])


@quiet.our_call()
def _look_up(profile: str | None, source: Any) -> tuple[Any, Any]:
    """Refresh the source's credentials or, without one, go through the standard chain as if for the first time.

    This is the chain's blocking form, for a thread. aiobotocore's form reads files and models on the loop.
    """
    quiet.filter_loggers()
    try:
        if source := source or Session(profile=profile).get_credentials():
            frozen = source.get_frozen_credentials()
            for secret in filter(None, [frozen.secret_key, frozen.token]):
                remember_secret(secret)
            return source, frozen
        error = SinkError("credentials", S3Hint.NO_CREDENTIALS)
    except (exceptions.ProfileNotFound, exceptions.ConfigParseError):
        error = SinkError("misconfigured", S3Hint.BAD_CONFIG)
    except exceptions.MissingDependencyException:
        error = SinkError("credentials", S3Hint.NEEDS_CRT)
    except Exception:
        error = SinkError("credentials", S3Hint.CREDENTIALS_FAILED)
    raise error


def _endpoint(session: Any, endpoint: str) -> str | None:
    """None for AWS itself. Left to botocore, this process's environment would override the profile."""
    if not endpoint.startswith(FROM_PROFILE):
        return endpoint
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    name, config = endpoint.removeprefix(FROM_PROFILE), session.full_config
    profile = {"default": {}, **config["profiles"]}[name]
    services = config["services"][profile["services"]] if "services" in profile else {}
    return services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url") or None
