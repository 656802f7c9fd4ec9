"""botocore's request signer, told the body's hash so that it does not read the body."""

from collections.abc import Mapping
from typing import Any

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

from evalsinks.destinations.s3.lookups import Keys, Place


class _Signer(S3SigV4Auth):  # type: ignore[misc]
    def payload(self, request: Any) -> Any:
        return request.context["digest"]


def signed(place: Place, keys: Keys, method: str, url: str, headers: Mapping[str, str], digest: str) -> dict[str, str]:
    request = AWSRequest(method, url, headers)
    request.context["digest"] = digest
    _Signer(keys.frozen, place.signing_name, place.region).add_auth(request)
    return dict(request.headers.items())
