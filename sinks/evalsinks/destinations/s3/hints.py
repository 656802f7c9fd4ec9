"""Everything that the S3 sink ever says."""

from evalsinks.delivery.sink import Hint


class S3Hint(Hint):
    NO_CREDENTIALS = "No AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
    CREDENTIALS_FAILED = (
        "The AWS credentials have expired, are incomplete or could not be fetched. Sign in again, or check the role, "
        "token file or credential process."
    )
    NEEDS_CRT = "A profile made by `aws login` needs another package. Run: pip install 'botocore[crt]'"
    UNKNOWN_KEY = "The server does not know this access key. Check AWS_ACCESS_KEY_ID or the profile, and the endpoint."
    WRONG_SECRET = "The secret key does not fit the access key. Check AWS_SECRET_ACCESS_KEY or the profile."
    EXPIRED = "The session token has expired or is invalid. Renew the credentials; they are looked up again."
    CLOCK = "This machine's clock is too far from the server's. Set the clock."
    MAY_NOT_PUT = (
        "These credentials may not write here. Allow s3:PutObject on the prefix. If the bucket demands encryption, "
        "set the sse option and allow the key's use."
    )
    MAY_NOT_READ = "These credentials may not read here. Allow s3:GetObject on the prefix and s3:ListBucket."
    ACCOUNT = "The account or the bucket has been disabled. Ask its owner."
    ARCHIVED = "The object is in an archive storage class. Restore it first."
    NO_BUCKET = "There is no such bucket. Check its name and the endpoint, or create it."
    WRONG_REGION = "The bucket is in another region. Correct the region option, or leave it out."
    BAD_CONFIG = "The AWS settings cannot be used. Check the profile's name, its region and endpoint, and its files."
    BAD_CA_BUNDLE = "The CA bundle cannot be read as PEM. Check the ca_bundle option or AWS_CA_BUNDLE."
    UNTRUSTED = "The server's certificate is untrusted, expired or for another name. Check the ca_bundle option."
    NO_TLS = "The TLS handshake failed. If this port speaks plain HTTP, start the endpoint with http://."
    NOT_S3 = "Something other than S3 answered. Check the endpoint's port, and whether it needs http:// or https://."
    BAD_OPTION = (
        "The server refused the request's form. Check the sse, kms_key and storage_class options, and that the "
        "endpoint's port is the S3 API's."
    )
    BAD_STORAGE_CLASS = "The server does not offer this storage class. Change the storage_class option."
    BAD_KMS_KEY = "The KMS key is missing, disabled or out of reach. Check the kms_key option."
    NO_HOST = "The endpoint's host name was not found. Check its spelling, the region and the network."
    UNREACHABLE = "Nothing accepts connections at the endpoint. Check its host and port, and that the server is up."
    PROXY = "The proxy failed. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
    DISCONNECTED = "The connection broke before the server had answered. Check the network and the endpoint's port."
    TIMED_OUT = "The server did not answer in time. Check the network and the server."
    SLOW_DOWN = "The server asked for fewer requests. If it goes on, spread the load over more prefixes."
    SERVER_FAILED = "The server reported a failure of its own. If it goes on, check the server."
    FULL = "The store is full or over its quota. Free some space."
    DAMAGED = "The bytes changed on the way, so the server refused them. If it goes on, check any proxy."
    CONTENDED = "Another writer was changing the same object. Nothing needs changing."
    TOO_LARGE = "The server or a proxy does not accept an object of this size. Raise its limit."
    BAD_NAME = "The store does not accept this object's name. Use a shorter or plainer id."


class S3Note(Hint):
    UNCHECKED = (
        "An object may already have this name and could not be read, so this one is under superseded/. "
        "Allow s3:GetObject and s3:ListBucket to have it compared and replaced."
    )
    NOT_REPLACED = (
        "An object has this name and may not be replaced, so this one is under superseded/. "
        "Have the bucket's policy allow puts with If-Match."
    )
    NO_CONDITIONS = "The store lacks conditional writes, so each report also has a copy under superseded/."
    PUT_ONLY = "These credentials may write but not read or list, so a report cannot replace another with its id."
    PROBE_LEFT = "The store does not verify checksums, and the object .evalsinks-check could not be removed."
