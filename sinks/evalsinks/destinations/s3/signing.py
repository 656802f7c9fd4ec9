"""botocore's request signer, told the body's hash, and spared its header objects, which take a third of a write."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from botocore.auth import S3SigV4Auth

from evalsinks.destinations.s3.lookups import Keys, Place


class _Signer(S3SigV4Auth):  # type: ignore[misc]
    def payload(self, request: Any) -> Any:
        return request.context["digest"]

    def headers_to_sign(self, request: Any) -> dict[str, str]:
        return {name.lower(): value for name, value in request.headers.items()}

    def canonical_headers(self, headers_to_sign: Mapping[str, str]) -> str:
        return "\n".join([f"{name}:{' '.join(value.split())}" for name, value in sorted(headers_to_sign.items())])


def signed(place: Place, keys: Keys, method: str, url: str, headers: Mapping[str, str], digest: str) -> dict[str, str]:
    """The headers, all of them signed, with the host, date, token and signature added."""
    sent = {**headers, "Host": place.host}
    request = SimpleNamespace(method=method, url=url, params=None, headers=sent, context={"digest": digest})
    _Signer(keys.frozen, place.signing_name, place.region).add_auth(request)
    return sent
