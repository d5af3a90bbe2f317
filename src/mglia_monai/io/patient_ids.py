"""Detection of patient identifiers that do not identify a patient."""

import re

_PLACEHOLDER_PATTERN = re.compile(
    r"(?:anon(?:ym(?:ous|ized|ised|e)?)?|deidentified|unknown|unk|unbekannt|inconnu|none|null|nan|na|nil|no|missing"
    r"|notavailable|unspecified|undefined|removed|redacted|empty|blank|dummy|default|tbd|patient|subject|id)+|0{2,}|x{2,}"
)


def is_placeholder_patient_id(patient_id: str) -> bool:
    """Return whether `patient_id` is blank, or a word such as "unknown" or "ANONYMOUS" that many patients may share.

    >>> [is_placeholder_patient_id(text) for text in ("", "-", "N/A", "Anonymous Patient", "000000", "ANON0007")]
    [True, True, True, True, True, False]
    """
    alphanumeric = re.sub(r"[\W_]", "", patient_id).casefold()
    return not alphanumeric or bool(_PLACEHOLDER_PATTERN.fullmatch(alphanumeric))
