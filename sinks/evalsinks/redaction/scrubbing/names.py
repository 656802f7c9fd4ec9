"""Which names of variables and fields announce a secret. Names are compared by whole words."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SECRET = word_set("""
    password passwords passwd passphrase passcode secret secrets credential credentials creds authorization cookie
    cookies bearer jwt dsn csrf xsrf sessionid connectionstring
""")
# Names that are written without a break, such as PGPASSWORD and apikey.
_RUN_TOGETHER = re.compile(
    r"(?:pa?ss?wo?r?d|(?:db|sql)pass|secret|(?:api|access|secret|private|auth|app|master)key"
    r"|(?:api|access|auth|refresh|session|bearer|bot|csrf|id|secret|security)token)$"
)
# These words are secret unless the word before gives them their everyday sense.
_EVERYDAY = {
    "key": word_set("""
        cache idempotency partition sort primary foreign unique object routing row group grouping lookup index hash
        range shard dedup dedupe public pub publishable answer metric score sample scenario task job run result
        output input target label field column dict map config context message event state storage blob file s
        bucket lock queue redis translation issue project parent item record entry data span trace attribute tag
        missing unknown invalid duplicate the a by per first last next prompt model dataset id name text query host
        registry for with of to on in at and or no this that
    """),
    "token": word_set("""
        eos bos pad unk sep cls mask stop start end first last next prev previous per page continuation pagination
        special input output prompt completion max min top sampled predicted target unexpected invalid unknown
        cancellation cancel idempotency image new current
    """),
}
# These are secret only after a word that says whose they are.
_OWNED = {
    "pass": word_set("db database user admin root smtp mail email ftp proxy redis mysql postgres pg mongo auth login"),
    "auth": word_set("basic proxy http x redis npm registry docker api smtp"),
    "string": word_set("connection conn"),
    "url": word_set("webhook"),
}
# A later word that makes the name a fact about the secret, not the secret.
_ABOUT = word_set("""
    id ids name names file path dir url uri endpoint type kind count length len size limit usage budget rate cost
    price ttl expiry expires expiration timeout age version enabled required policy prefix field header env var
    provider backend source method mode status error index arn ref format algorithm scope scopes store helper found
    ms seconds latency time at total ratio score logprob logprobs prob accuracy detected leaked fingerprint
""")


def words_of(name: str) -> list[str]:
    """The words of a snake, kebab, camel or dotted name, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def is_secret_name(name: str) -> bool:
    """Whether a variable or field with this name is likely to hold a credential.

    `OPENAI_API_KEY` and `clientSecret` are; `input_tokens`, `cache_key`, `session_id` and `PASSWORD_FILE` are not.
    """
    words = words_of(name)
    if words[-3:] == ["access", "key", "id"] or words == ["auth"]:
        return True
    secret = False
    for previous, word in zip(["", *words], words, strict=False):
        if is_secret_word(previous, word):
            secret = True
        elif word in _ABOUT:
            secret = False
    return secret


def is_secret_word(previous: str, word: str) -> bool:
    if word in _EVERYDAY:
        return previous not in _EVERYDAY[word] and bool(previous or word == "token")
    if word in _OWNED:
        return previous in _OWNED[word]
    if word in ("keys", "tokens"):
        return previous in ("api", "access", "secret", "auth", "private", "refresh")
    if word in ("pwd", "pat", "pw"):
        return bool(previous)  # PWD alone is the working directory.
    return word in _SECRET or _RUN_TOGETHER.search(word) is not None
