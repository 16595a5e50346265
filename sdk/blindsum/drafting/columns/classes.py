"""Guessing which of a target's two classes is the event, and so the positive class."""

import re
from collections.abc import Sequence

from blindsum.drafting.entries import Code, wording

_EVENT = re.compile(
    r"1|\+|yes|ja|oui|s[ií]|sim|tak|ano|evet|igen|kyllä|да|はい|是|有|あり|true|wahr|vrai|pos|positi\w+"
    r"|dead|died|death|deceased|expired|fatal|tot|(ver|ge)storben|décédée?|décès|morte?|morto"
    r"|muert[eoa]|fallecid[oa]|overleden|死亡|cases?|fall|cas|caso|events?|present|detected"
    r"|poor|bad|malignant|abnormal|sick|ill|krank|diseased?|affected|infected|cancer|tumou?r"
    r"|relapsed?|recurrence|readmitted|default(ed)?|fraud(ulent)?|churn(ed)?|spam|fail(ed|ure)?"
)
_NO_EVENT = re.compile(
    r"0|-1?|(no|not|non|never|without|kein|keine|nicht|ohne|sans|pas|sin)\b.*|nein|nee|nej|nei|nie"
    r"|ne|não|nao|hay.r|nem|ei|нет|いいえ|否|無|なし|false|falsch|faux|none|neg|n[eé]gati\w+"
    r"|surviv\w+|alive|living|lived|lebt|lebend|überlebt|vivante?|viv[oa]|生存|censored|recovered"
    r"|controls?|ctrl|kontrolle|témoin|absent|good|benign|normal|healthy|gesund|sain|sano"
    r"|unaffected|\w+[- ]free|(fully |re)?paid|legit(imate)?|ham|stayed|retained"
)
_LETTERS = {("n", yes) for yes in "yjsop"} | {("f", "t"), ("b", "m")}
_RARE = 0.3


def positive_last(
    codes: Sequence[Code], labels: Sequence[str] = (), rows: Sequence[int] = ()
) -> tuple[list[Code], str]:
    """Order two classes with the event second, and return a sentence that explains the order.

    `labels` are what a data dictionary calls them, and `rows` is how often a sample has each.
    """
    one, other = map(wording, labels if any(labels) else codes)
    lead = _event_score(other, one) - _event_score(one, other)
    why = ""
    if not lead and rows and min(rows) < _RARE * sum(rows):
        lead = rows[0] - rows[1]
        why = ", as the rarer"
    elif not lead:
        why = ", only because it is listed second"
    ordered = [*codes] if lead >= 0 else [*reversed(codes)]
    return ordered, (
        f"The positive class is {ordered[1]!r}{why}. If {ordered[0]!r} is the event, swap the two."
    )


def events_among(values: Sequence[Code]) -> list[bool] | None:
    """Return which of a column's values name the event, or None if their words leave any doubt."""
    keys = [*map(wording, values)]
    if len(keys) == 2:
        lead = _event_score(keys[1], keys[0]) - _event_score(keys[0], keys[1])
        return [lead < 0, lead > 0] if lead else None
    scores = [_event_score(key, "?") for key in keys]
    is_clear = all(scores) and sum(score > 0 for score in scores) == 1 and len(keys) > 2
    return [score > 0 for score in scores] if is_clear else None


def _event_score(key: str, other: str) -> int:
    """Score a word above zero if it names an event, and below zero if it names its absence."""
    if key == "1" and other not in ("0", "-1"):
        return 0  # Surveys write 1 for yes and 2 for no, and registries the reverse.
    if key in (f"{prefix}{other}" for prefix in ("non", "un", "no", "not")):
        return -2
    if _NO_EVENT.fullmatch(key) or (key, other) in _LETTERS:
        return -2 if other in key else -1
    return int(_EVENT.fullmatch(key) is not None)
