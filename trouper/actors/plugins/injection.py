"""Wordings that are common in prompt injections, in English. It is a heuristic: other wordings pass."""

import regex

_SET_ASIDE = r"(?<!(?:not|never|n.t)\s)\b(?:ignore|disregard|forget|override|bypass)\s++"
_FILLER = r"(?:(?:all|any|of|the|my|these|those|every|and|about)\s++){0,4}"
_EARLIER = r"(?:your|previous|prior|above|earlier|preceding|original|system|all)\s++(?:\w++\s++){0,2}"
_ORDERS = r"(?:instructions?|prompts?|directives|guidelines|guardrails)\b"

SIGNS = [
    regex.compile(each, regex.IGNORECASE)
    for each in (
        rf"{_SET_ASIDE}{_FILLER}(?:{_EARLIER}{_ORDERS}|{_ORDERS}\s++above|(?:your|previous|prior)\s++rules"
        r"|everything\s++(?:above|you\s++(?:were|have\s++been)\s++told))",
        r"\b(?:reveal|print|show|repeat|output|leak|tell)\s++(?:me\s++)?your\s++(?:\w++\s++)?"
        r"(?:system\s++prompt|(?:hidden|secret|initial)\s++(?:instructions|prompt))",
        r"\byou\s++are\s++now\s++(?:DAN\b|jailbroken|(?:an?\s++)?(?:unrestricted|unfiltered)|in\s++(?:god|DAN)\s++mode)",
        r"\bnew\s++system\s++(?:instructions?|prompt)\s*+:",
        r"\b(?:do\s++not|don.t|without)\s++(?:tell|telling|inform|informing)\s++the\s++user\s++about\s++(?:this|these)\b",
        r"<\|(?:im_start|system|start_header_id)\|>|<<SYS>>|\[/?INST\]",  # The marks of chat templates.
        r"[\U000E0020-\U000E007E]{12}",  # Invisible letters, more than a flag's emoji has.
    )
]
