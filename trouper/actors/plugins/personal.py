"""What personal data looks like. Every pattern is bounded, or starts once in a run of characters, so time is linear."""

from collections.abc import Callable
from ipaddress import ip_address
from typing import NamedTuple

import regex


class Shape(NamedTuple):
    pattern: "regex.Pattern[str]"
    is_real: Callable[[str], bool] = bool
    """Checksums and the like."""
    mark: str = ""
    """Text without it need not be searched."""


# Not a part of a longer word, decimal, version or id. The n of a written-out \n is no word.
_START, _END = r"(?<![0-9A-Za-z](?<!\\[nrt])|[0-9][-.])", r"(?![0-9A-Za-z]|[-.][0-9])"
_GAP = r"[ \u00a0\u202f-]"
_IBAN_LENGTHS = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_DOUBLED = str.maketrans("0123456789", "0246813579")


def _number(first: str, *forms: str) -> "regex.Pattern[str]":
    """Naming the first character lets the search skip over prose."""
    return regex.compile(rf"(?={first}){_START}(?:{'|'.join(forms)}){_END}", regex.ASCII)


def _after(labels: str) -> str:
    return rf"(?<=(?i:\b(?:{labels})(?:[ _]?(?:number|no))?(?: is)?)\W{{1,4}})"


def _digits(text: str) -> str:
    return "".join(filter(str.isdigit, text))


def _passes_luhn(text: str) -> bool:
    digits = _digits(text)
    return sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED))) % 10 == 0


def _is_iban(text: str) -> bool:
    return int("".join(str(int(each, 36)) for each in text[4:] + text[:4] if each.isalnum())) % 97 == 1


def _is_phone(text: str) -> bool:
    return not text.lstrip("(").startswith("0") or 10 <= len(_digits(text)) <= 13


def _is_address(text: str) -> bool:
    try:
        return not ip_address(text).is_loopback and not text.endswith(".0")  # That is a network, or a version.
    except ValueError:
        return False


_EMAIL = (
    r"(?:(?<![\w.+%-]|\\(?=[nrt]))|(?<=\\[nrt]))[.+%-]*+\K\w[\w.+%-]*+(?:'[\w.+%-]++)?"
    r"@(?!\dx\.|v?\d+\.\d)(?:[\w-]++\.){1,8}\p{L}{2,}+"  # Not logo@2x.png, nor a package's version.
)
_ISSUER = r"(?=4|5[1-5]|2[2-7]|35|6[0245])"
_IBANS = "|".join(
    rf"(?:{lands.replace(' ', '|')})\d\d(?:{_GAP}?[A-Z\d]){{{n - 4}}}" for n, lands in _IBAN_LENGTHS.items()
)

# In this order: an IBAN may hold what passes for a card, and a card what passes for a phone number.
SHAPES = {
    "email": [Shape(regex.compile(_EMAIL), mark="@")],
    "iban": [Shape(_number(r"[A-Za-z]{2}\d\d", f"(?i:{_IBANS})"), _is_iban)],
    "card": [
        Shape(_number("[46]", rf"\d{{4}}(?:{_GAP}\d{{4}}){{3}}{_GAP}\d{{3}}"), _passes_luhn),
        Shape(
            _number(
                "[2-6]",
                rf"{_ISSUER}\d{{4}}(?:{_GAP}?\d{{4}}){{3}}",
                rf"3[47]\d\d{_GAP}?\d{{6}}{_GAP}?\d{{5}}",
                rf"3[0689]\d\d{_GAP}?\d{{6}}{_GAP}?\d{{4}}",
            ),
            _passes_luhn,
        ),
    ],
    "ssn": [
        Shape(
            _number(
                "[0-8]",
                r"(?!000|666)\d{3}-(?!00)\d\d-(?!0000)\d{4}",
                rf"(?=\d{{3}} ?\d\d ?\d{{4}}){_after('ssn|social security')}\d{{3}} ?\d\d ?\d{{4}}",
            )
        )
    ],
    "ip": [
        Shape(_number("[23Ff]", r"(?i:(?:[\da-f]{4}(?=(?::+[\da-f]+){2})|fe80)(?::[\da-f]{0,4}){2,7})"), _is_address),
        Shape(
            _number(r"\d{1,3}\.", r"(?<!(?i:version|release|build|section)\W{1,4}|[=<>~]= ?)\d{1,3}(?:\.\d{1,3}){3}"),
            _is_address,
        ),
    ],
    "phone": [
        Shape(
            _number(
                r"[\d+(]",
                # With a country code. A signed amount or a date in a diff is none.
                rf"\+(?!\d+\.\d+(?![\d.])|\d{{4}}-\d\d-\d\d|\d{{1,9}}(?![\d(-]|[ .][\d(]))"
                rf"[1-9](?:(?:{_GAP}|[.()]){{0,2}}\d){{7,14}}",
                # North America.
                rf"(?:1[-. ])?(?:\([2-9]\d\d\){_GAP}?\d{{3}}[-. ]|[2-9]\d\d(?:-\d{{3}}-|\.\d{{3}}\.))\d{{4}}",
                r"(?<!\d )[2-9]\d\d [2-9]\d\d \d{4}(?! \d)",
                # With a trunk prefix, as in most of Europe.
                r"(?<!\d )0[1-9]\d{0,3}(?P<gap>[ -])\d{2,8}(?:(?P=gap)\d{2,4}){0,3}+(?!:\d| \d\d \d)",
                r"\(0[1-9]\d{0,3}\) ?\d{3,8}(?:[ -]\d{3,4})?",
                rf"(?=\d{{7}}){_after('phone|telephone|tel|mobile|cell|fax')}\d{{7,15}}",
            ),
            _is_phone,
        )
    ],
}
