"""Signature Version 4.

botocore's signer parses the URL, hashes the body and derives the day's key for every request, which takes a
quarter of a small write, and it logs what it signs. A test holds this one to the same result.
"""

import hashlib
import hmac
import time
from collections.abc import Mapping
from functools import lru_cache, reduce

from evalsinks.destinations.s3.lookups import Keys, Place

_ALGORITHM = "AWS4-HMAC-SHA256"


def signed(place: Place, keys: Keys, method: str, url: str, headers: Mapping[str, str], digest: str) -> dict[str, str]:
    """The headers, with the host, date, token and signature added. Names are in lower case, and the URL is escaped."""
    now, credentials = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), keys.frozen
    sent = {**headers, "host": place.host, "x-amz-content-sha256": digest, "x-amz-date": now}
    if credentials.token:
        sent["x-amz-security-token"] = credentials.token
    address, _, query = url.partition("?")
    path = "/" + address.partition("//")[2].partition("/")[2]
    query = "&".join(sorted(query.split("&"), key=lambda pair: pair.partition("=")))
    names = sorted(sent)
    lines = "".join([f"{name}:{' '.join(sent[name].split())}\n" for name in names])
    listed, scope = ";".join(names), f"{now[:8]}/{place.region}/{place.signing_name}/aws4_request"
    request = hashlib.sha256(f"{method}\n{path}\n{query}\n{lines}\n{listed}\n{digest}".encode()).hexdigest()
    signature = _keyed(credentials.secret_key, scope).copy()
    signature.update(f"{_ALGORITHM}\n{now}\n{scope}\n{request}".encode())
    signer = f"Credential={credentials.access_key}/{scope}"
    sent["authorization"] = f"{_ALGORITHM} {signer}, SignedHeaders={listed}, Signature={signature.hexdigest()}"
    return sent


@lru_cache(16)
def _keyed(secret: str, scope: str) -> hmac.HMAC:
    key = reduce(
        lambda key, part: hmac.digest(key, part.encode(), "sha256"), scope.split("/"), f"AWS4{secret}".encode()
    )
    return hmac.new(key, digestmod="sha256")
