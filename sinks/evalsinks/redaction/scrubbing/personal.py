"""Personal data that has a shape."""

from evalsinks.redaction.scrubbing import personal_checks as checks
from evalsinks.redaction.scrubbing.registries import IBAN_LENGTHS
from evalsinks.redaction.scrubbing.rule import BREAK, Rule

# Accented Latin, Greek and Cyrillic. Scripts that put no space between words would pull a sentence into the match.
_LETTER = r"[\xc3-\xd4][\x80-\xbf]"
_LABEL = rf"(?:[A-Za-z0-9-]|{_LETTER})+"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}\.{_OCTET}\.{_OCTET}\.{_OCTET}"
_GROUP = "[0-9A-Fa-f]{1,4}"
_GROUPS = f"{_GROUP}(?::{_GROUP}){{0,6}}"
_EXTENSION = r"(?: ?(?:x|ext\.? ?)\d{1,6})?"
_ACCOUNT = r"\d\d(?:[A-Za-z0-9]{11,30}|(?:[ -][A-Za-z0-9]{4}){2,7}(?:[ -][A-Za-z0-9]{1,4})?)"
# In lower case, six countries' codes are hex digits, and would match the start of many digests.
_HEX_COUNTRIES = ("ad", "ae", "ba", "be", "de", "ee")
_COUNTRIES = [code for country in IBAN_LENGTHS for code in (country, country.lower()) if code not in _HEX_COUNTRIES]
_IBAN = rf"(?:{'|'.join(_COUNTRIES)}){_ACCOUNT}|(?:{'|'.join(_HEX_COUNTRIES)})\d\d(?: ?\d){{12,20}}"

# A number stands alone when it is no part of a word, an id or a decimal.
_BEFORE = r"(?:[^\w.+-]|[A-Za-z][._-])"
_NO_DECIMAL = r"(?:[^A-Za-z0-9.]|[A-Za-z.]\.)"
_AFTER = r"(?:[^\w.-]|[.-]\W|-[A-Za-z]{3})"


def _after_mention(words: str, value: str, *, gap: int) -> str:
    """A value that follows one of the words, with at most `gap` other words between."""
    space = r"[^A-Za-z0-9\xfe\xff]"
    return rf"[^A-Za-z](?i:{words})(?:{space}+[A-Za-z]+){{0,{gap}}}?{space}+?({value}){_AFTER}"


_CARD_WORDS = "(?:credit|debit)?card(?:number)?|cc|visa|mastercard|amex|maestro"
_SSN_WORDS = "ssn|itin|social[ _-]?security(?:number)?"
_PHONE_WORDS = "(?:tele|cell)?phone(?:number)?|tel|mobile|cell:|fax|whatsapp|sms|(?:call|text|reach|contact) (?:me|us)"

_IPV6 = rf"::(?i:ffff):{_IPV4}|{_GROUP}(?::{_GROUP}){{7}}|[0-9A-Fa-f]{{3,4}}(?::{_GROUP}){{0,6}}::(?:{_GROUPS})?"
_CARD_IN_GROUPS = r"[2-6]\d{3}(?:(?:[ .-]\d{4}){3}(?:[ -]\d{3})?|[ -]\d{6}[ -]\d{4,5})"
_NORTH_AMERICAN = (
    r"(?:(?:00)?1[ .-])?(?:\(\d{3}\)[ -]?\d{3}[ .-]|\d{3}-\d{3}-|\d{3}\.\d{3}\.|[2-9]\d\d [2-9]\d\d[ -])\d{4}"
)
_NATIONAL = r"(?:\(0\d{1,4}\) ?|0\d{1,4}[ -])\d\d(?:[ -]?\d){4,8}|0\d(?:\.\d\d){4}"
_IN_GROUPS = r"\(?\d{2,5}\)?[ -]\d(?:[ -]?\d){3,9}"
_NAME = rf"(?:\w|{_LETTER})"
_FOLDER = r"""[^\s\\/:*?"'<>|%,;)\xff]+"""

PERSONAL = (
    Rule(
        "email",
        rf"{_NAME}(?:[\w.+%-]|'[A-Za-z]|{_LETTER})*@(?:{_LABEL}\.)+[A-Za-z]{{2,}}",
        checks.is_email,
        checks.trim_email,
    ),
    Rule("iban", rf"{BREAK}({_IBAN}){BREAK}", checks.is_iban, checks.trim_iban),
    Rule("card", rf"{_NO_DECIMAL}((?:[3-6]\d|2[1-7])\d{{11,17}}|1800\d{{11}}){BREAK}", checks.is_card),
    Rule("card", rf"{_NO_DECIMAL}({_CARD_IN_GROUPS}){BREAK}", checks.is_card, checks.trim_card),
    Rule("ssn", rf"{BREAK}(\d{{3}}-\d\d-\d{{4}}){BREAK}", checks.is_ssn),
    Rule("ip", rf"{BREAK}({_IPV6}){BREAK}", checks.is_ipv6),
    Rule("ip", rf"(?:[^A-Za-z0-9.]|\D\.)({_IPV4})(?:[^A-Za-z0-9.]|\.\D)", checks.is_ipv4),
    Rule("phone", rf"[^\w+](\+[1-9](?:\)?[ .-]?\(?\d){{7,16}}{_EXTENSION}){BREAK}", checks.is_phone, checks.trim_phone),
    Rule("phone", rf"{_BEFORE}({_NORTH_AMERICAN}{_EXTENSION}){_AFTER}", checks.is_north_american_phone),
    Rule("phone", rf"[^\w.,:/+-]({_NATIONAL}){_AFTER}", checks.is_national_phone),
    Rule("phone", rf"[^\w)](\(\d{{2,4}}\) ?\d{{3,5}}[ -]\d{{3,4}}){_AFTER}", checks.is_no_sum),
    # A word nearby makes up for a looser shape, or a check digit that is wrong.
    Rule("iban", _after_mention("iban", r"[A-Z]{2}\d\d(?: ?[A-Z0-9]){10,30}", gap=3)),
    Rule("card", _after_mention(_CARD_WORDS, r"\d{12,19}|\d{4}(?:[ -]\d{4}){3}", gap=4), checks.is_mentioned_card),
    Rule("ssn", _after_mention(_SSN_WORDS, r"\d{3}[ .-]?\d\d[ .-]?\d{4}", gap=4)),
    Rule(
        "phone",
        _after_mention(_PHONE_WORDS, rf"[+(]{{0,2}}\d(?:\)?[ .-]?\(?\d){{6,14}}{_EXTENSION}", gap=3),
        checks.is_mentioned_phone,
    ),
    # These words have other senses, so the number must be written in groups, and stand right beside them.
    Rule("phone", _after_mention("call|dial|ring", _IN_GROUPS, gap=0), checks.is_mentioned_phone),
    Rule("phone", rf"{_BEFORE}({_IN_GROUPS})[ (-]+(?i:office|mobile|cell|fax)\W", checks.is_mentioned_phone),
    Rule(
        "user",
        rf"(?:[^\w.-]|/(?:var|usr|export|mnt/[a-z]|Data))/(?:home|Users)/({_NAME}(?:[.@-]?{_NAME})*)",
        checks.is_personal_account,
    ),
    Rule(
        "user",
        rf"[A-Za-z]:[\\/]+(?i:users)[\\/]+(?:({_FOLDER} [A-Z][a-z]+)[\\/]|({_FOLDER}))",
        checks.is_personal_account,
    ),
)
