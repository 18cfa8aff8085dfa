"""Telling text that a person could have written from data that is stored as text."""

import re

MOST_CODED = 256  # characters of links, hashes and numbers in one text; the smallest images need more

_WORD = re.compile(r"[!-~]+")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f]")  # all but white space and ISO 2022's escape


def is_prose(value: str | bytes, wide: bool = False) -> bool:
    """Tell whether `value` is words. Bytes may be in any encoding that extends ASCII or, if `wide`, in UTF-16."""
    text = (value if isinstance(value, str) else value.decode("latin-1")).replace("\0", "")
    if not wide and _CONTROL.search(text):
        return False
    # Base64, hexadecimal and percent-encoding make long words with digits, and a list of values is mostly digits.
    coded = sum(len(word) for word in _WORD.findall(text) if len(word) >= 32 and not word.isalpha())
    return coded <= MOST_CODED and sum(map(text.count, "0123456789")) <= max(MOST_CODED, len(text) / 3)
