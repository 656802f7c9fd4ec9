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
# In lower case, six countries' codes are hex digits, and would match the start of many digests.
_HEX_COUNTRIES = ("AD", "AE", "BA", "BE", "DE", "EE")
_COUNTRY = "|".join(f"{code[0]}(?i:{code[1]})" if code in _HEX_COUNTRIES else f"(?i:{code})" for code in IBAN_LENGTHS)
_IBAN = (
    rf"(?:(?:{_COUNTRY})|[A-Z]{{2}} )\d\d(?:(?:[ .\n-]|  )?[A-Za-z0-9]){{11,30}}"
    rf"|(?:{'|'.join(_HEX_COUNTRIES).lower()})\d\d(?: ?\d){{12,20}}"
)

# A number stands alone when it is no part of a word, an id or a decimal.
_BEFORE = r"(?:[^\w.+-]|[A-Za-z][._-])"
_NO_DECIMAL = r"(?:[^A-Za-z0-9.]|[A-Za-z.]\.)"
_AFTER = r"(?:[^\w.-]|[.-]\W|-[A-Za-z]{3})"


def _after_mention(words: str, value: str, *, gap: int, in_camel_case: str = "") -> str:
    """A value that follows one of the words, with at most `gap` other words between."""
    space = r"[^A-Za-z0-9\xfe\xff]"
    mention = rf"[^A-Za-z](?i:{words})" + (f"|[a-z](?:{in_camel_case})" if in_camel_case else "")
    return rf"(?:{mention})(?:(?:{space}+(?:[A-Za-z]+|\d\d? digits?)){{0,{gap}}}?{space}+?)??({value}){_AFTER}"


def _before_mention(value: str, words: str) -> str:
    return rf"{_BEFORE}({value})[ (,-]+(?i:{words})\W"


_CARD_WORDS = "(?:credit|debit)?card(?:number)?|my debit|cc|visa|mastercard|amex|maestro|(?:kredit)?karte|tarjeta|carte"
_SSN_WORDS = (
    r"ssn|s\.s\.n|(?:ss ?|tin|social)[:#]|my social|soc(?:ial)?[ ._-]{0,2}sec(?:urity)?(?:number)?|seguro social"
    r"|itin|tax(?:payer)?[ _-]?id(?:entification)?"
)
_PHONE_WORDS = (
    "(?:tele|cell)?phone(?:number)?|tel|mobile|my (?:cell|number)|(?:cell|ph|mob)[:#]|fax|whatsapp|sms"
    "|(?:call|text|reach|contact) (?:me|us|him|her)|telefono?|teléfono|tél(?:éphone)?|手机号|电话|電話"
)
_IDENTITY_WORDS = (
    "passport|(?:national|social) insurance|national id(?:entity)?|driv(?:er'?s?|ing) licen[cs]e|nhs|aadhaa?r|cpf|dni"
    "|pesel|personnummer|steuer-?id|身份证"
)
_IS_MY = "is (?:my|his|her|their|the) "

_APART = r"(?:[ ./_\n\t-]|  | - )"  # What people put between the groups of a number.
_ANY_IBAN = r"[A-Z]{2}\d\d(?: ?[A-Z0-9]){10,30}|[a-z]{2}\d\d(?: ?[a-z]{4})?(?: ?\d){8,26}"
_ANY_CARD = r"\d{12,19}|\d{3}(?:[ -]?\d){11,16}|\d{4}(?:, \d{4}){3}"
_ANY_SSN = rf"\d{{3}}{_APART}?\d\d{_APART}?\d{{4}}|\d{{3}}(?:[ -]\d{{3}}){{2}}"
_ANY_IDENTITY = r"(?:[A-Z]{1,3} ?)?\d(?:[ .-]?\d){5,17}(?:[ -]?[A-Z])?"
_ANY_PHONE = rf"[+(]{{0,2}}\d(?:\)?[ .-]?\(?\d){{6,14}}{_EXTENSION}"

_IPV6 = rf"::(?i:ffff):{_IPV4}|{_GROUP}(?::{_GROUP}){{7}}|[0-9A-Fa-f]{{3,4}}(?::{_GROUP}){{0,6}}::(?:{_GROUPS})?"
_CARD_IN_GROUPS = (
    rf"[2-6]\d{{3}}(?:(?:{_APART}\d{{4}}){{3}}(?:[ -]\d{{3}})?|(?:[ -]\d{{4}}){{2}}[ -]\d{{2,3}}"
    r"|[ -]\d{6}[ -]\d{4,5}|\d{4}[ -]\d{8}|[ -]\d{8}[ -]\d{4})"
)
_NORTH_AMERICAN = (
    r"(?:(?:00)?1[ .-])?(?:\(\d{3}\)[ -]?\d{3}[ .-]?|\d{3}[/-]\d{3}-|\d{3}\.\d{3}\.|[2-9]\d\d[ -][2-9]\d\d[ -]?)\d{4}"
)
_NATIONAL = r"(?:\(0\d{1,4}\) ?|0\d{1,4}[ /-])\d\d(?:[ -]?\d){4,9}|0\d(?:\.\d\d){4}"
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
    Rule(
        "email",
        r"\w[\w.+-]* ?[\[(](?i:at)[\])] ?(?:[\w-]+(?:\.| ?[\[(](?i:dot)[\])] ?))+[a-z]{2,}",
        checks.is_spelled_out_email,
    ),
    Rule("iban", rf"{BREAK}({_IBAN}){BREAK}", checks.is_iban, checks.trim_iban),
    Rule("card", rf"{_NO_DECIMAL}((?:[3-6]\d|2[1-7])\d{{11,17}}|1800\d{{11}}){BREAK}", checks.is_card),
    Rule("card", rf"{_NO_DECIMAL}({_CARD_IN_GROUPS}){BREAK}", checks.is_card, checks.trim_card),
    Rule("ssn", rf"{BREAK}(\d{{3}}(?:-\d\d-| \d\d |\.\d\d\.| - \d\d - )\d{{4}}){BREAK}", checks.is_ssn),
    Rule("ip", rf"{BREAK}({_IPV6}){BREAK}", checks.is_ipv6),
    Rule("ip", rf"(?:[^A-Za-z0-9.]|\D\.)({_IPV4})(?:[^A-Za-z0-9.]|\.\D)", checks.is_ipv4),
    Rule("phone", rf"[^\w+](\+[1-9](?:\)?[ .-]?\(?\d){{7,16}}{_EXTENSION}){BREAK}", checks.is_phone, checks.trim_phone),
    Rule("phone", rf"{_BEFORE}({_NORTH_AMERICAN}{_EXTENSION}){_AFTER}", checks.is_north_american_phone),
    Rule("phone", rf"[^\w.,:/+-]({_NATIONAL}){_AFTER}", checks.is_national_phone),
    Rule("phone", rf"[^\w)](\(\d{{2,4}}\) ?\d{{3,5}}[ -]\d{{3,4}}){_AFTER}", checks.is_no_sum),
    # A word nearby makes up for a looser shape, or a check digit that is wrong.
    Rule("iban", _after_mention("iban", _ANY_IBAN, gap=3, in_camel_case="Iban|IBAN")),
    Rule(
        "card",
        _after_mention(_CARD_WORDS, _ANY_CARD, gap=4, in_camel_case="Card(?:Number)?"),
        checks.is_mentioned_card,
        checks.trim_card,
    ),
    Rule("card", _before_mention(r"\d{4}(?:[ -]?\d{4}){3}", "exp(?:ires|iry)?|cv[vc]"), checks.is_mentioned_card),
    Rule("ssn", _after_mention(_SSN_WORDS, _ANY_SSN, gap=4, in_camel_case="Ssn|SSN|SocialSecurity(?:Number)?")),
    Rule("ssn", _before_mention(r"\d{9}", f"(?:{_IS_MY})?(?:ssn|social security)")),
    Rule("national_id", _after_mention(_IDENTITY_WORDS, _ANY_IDENTITY, gap=2), checks.is_identity_number),
    Rule(
        "phone",
        _after_mention(_PHONE_WORDS, _ANY_PHONE, gap=3, in_camel_case="Phone(?:Number)?"),
        checks.is_mentioned_phone,
    ),
    # These words have other senses, so the number must be written in groups, and stand right beside them.
    Rule("phone", _after_mention("call|dial|ring", _IN_GROUPS, gap=0), checks.is_mentioned_phone),
    Rule("phone", _before_mention(_IN_GROUPS, "office|mobile|cell|fax"), checks.is_mentioned_phone),
    Rule("phone", _before_mention(r"\d{10,12}", f"{_IS_MY}(?:mobile|cell|phone)"), checks.is_mentioned_phone),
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
