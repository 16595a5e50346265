"""Recognising columns of names, IDs and free text, from a column's name and values.

A job lists its categories, so a column that names people lets it single one out. These rules are
guesses that err towards keeping a column back. The administrator sees and can overrule each.
"""

import re
from collections import Counter
from collections.abc import Sequence

from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.numerals import read_number

ID_NAME = re.compile(
    r"(^| )(id|uuid|guid|nbr|nr|no|num|number|key|mrn|ssn|iban|phone)$|^id |^unnamed \d+$"
    r"|^(row )?index$|(^| )(identifier|pseudonym|passport)$|nummer$"
    r"|^(pat|patient|u?subj|subject|person|cust|customer|client|record|case|study|user|p)id$"
    r"|^[a-z]{3,}num$"
)
COUNT_NAME = re.compile(r"^(n|num|number|count|no of) |(^| )(count|age|years|days)$")
PERSONAL_NAME = re.compile(
    r"^((first|last|full|given|family|middle|maiden|nick|user|[fl]) ?)?name$"
    r"|(^| )(first|last|full|pat|patient|pt|customer|client|person|member|kin)( s)? ?name$"
    r"|(^| )(surname|forename|e ?mail|address|street|(tele)?phone)$|^name of (patient|customer)$"
    r"|^(vorname|nachname|nom|pr[eé]nom|nombre|apellidos?|cognome|nome|naam|氏名)$"
)
_BIRTH_DATE = re.compile(r"(^| )(dob|birth ?(date|day)|date of birth|geburtsdatum)$")
_TEXT_NAME = re.compile(r"(^| )(notes?|comments?|remarks?|text|narrative|memo|bemerkung(en)?)$")
_MEASURE_NAME = re.compile(
    r"(^| )(age|years?|months?|weeks?|days?|time|date|weight|height|bmi|[sd]?bp|pressure|score|dose"
    r"|rate|income|salary|amount|amt|balance|price|cost|limit|count|platelets?)\d*( |$)"
)
DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T].*)?|\d{1,2}:\d\d(:\d\d.*)?"
    r"|\d{1,2}[- ][^\W\d]{3,9}[- ]\d{2,4}"
)
_WHO = (
    r"(pat|patient(en)?|pt|u?subj|subject|person|individual|participant|cust|customer|client"
    r"|kunden?|member|user|employee|student|borrower|holder|beneficiary|bene)"
)
_PERSON_ID_NAME = re.compile(
    rf"(^| ){_WHO} ?(id|identifier|uuid|nbr|nr|no|num|number|nummer|key|ref|pseudonym)$"
    rf"|^({_WHO}|id ?{_WHO}|(record|study) ?id|id|[pe]id|pseudonym|nhs (no|number))$"
    r"|(^| )(mrn|ssn|nhsno|iban|(medical record|social security|insurance) (no|number))$"
    r"|^(pseudo|anon|national) ?id$|^(eid|ptid|seqn|hospital (no|number))$"
)
_NO_PERSON_NAME = re.compile(
    r"hosp|site|cent(er|re)|clinic|ward|unit|branch|provider|doctor|physician|type|concept|source"
    r"|code|zip|region|diag|drug|product|visit|event|practice|surgeon|nurse|postal|model|batch"
    r"|(^| )(icd|atc|dx|proc|procedure|cpt|hcpcs|loinc|snomed|drg|med|medication|lot|bed|room|gp"
    r"|item|store|school|class|group|device|date|month|period|quarter|week)\d*( |$)"
)
_TOKEN = re.compile(r"(?=.*[^\W\d])(?=(.*\d){4})[\w-]+")
_COUNT_OR_ID = re.compile(r"(no|num|number)$")
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
_LETTERED_CODE = re.compile(r"[A-Za-z]?\d{2,3}(\.\w+)?")
# Fewer values than this say nothing of what they are.
_ENOUGH = 10


def name_words(name: str) -> str:
    """Split a column's name into lower-case words: `patientID` becomes `patient id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced)).casefold()


def names_a_person(name: str) -> bool:
    """Whether a column's name is a usual one for a person's ID, such as `patient_id` or `mrn`."""
    return _PERSON_ID_NAME.search(name_words(name)) is not None


def is_running_number(numbers: Sequence[float], rows: int) -> bool:
    """Whether a column's distinct whole numbers, in the order seen, look like serial numbers.

    They do if nearly every row has its own, and they are almost consecutive, or rising, or all long
    and of one length.
    """
    if len(numbers) < max(_ENOUGH, 0.98 * rows):
        return False
    low, high = min(numbers), max(numbers)
    counter = high - low < 1.2 * len(numbers)
    rising = len(numbers) == rows and list(numbers) == sorted(numbers)
    uniform = low >= 1e6 and len(str(int(low))) == len(str(int(high)))
    return counter or rising or uniform


def reason_to_keep_back(name: str, values: Counter[str], *, is_first: bool) -> str | None:
    """Return what a column seems to hold that identifies people, such as "IDs", or else None.

    `values` counts the column's cells that are not missing.
    """
    words, rows = name_words(name), values.total()
    if PERSONAL_NAME.search(words) and not _is_category(values):
        return "names or addresses"
    if _has_person_name(words, values):
        return "IDs"
    if _BIRTH_DATE.search(words):
        return "dates of birth"
    numbers = [number.value for number in map(read_number, values) if number]
    if len(numbers) > 0.9 * len(values):
        if not all(number.is_integer() for number in numbers):
            return None
        # A few measurements can be distinct and in order by chance.
        may_run = is_first or len(numbers) >= 10 * _ENOUGH or min(numbers) >= 1e6
        runs = may_run and not _MEASURE_NAME.search(words) and is_running_number(numbers, rows)
        return "IDs" if runs or _has_id_name(words, values) else None
    if _share(DATE, values) > 0.5:
        return None
    is_code = _NO_PERSON_NAME.search(words) is not None and len(values) < 0.9 * rows
    tokens = len(values) >= _ENOUGH and _share(_TOKEN, values) > 0.9 and not is_code
    if tokens or _has_id_name(words, values):
        return "IDs"
    if _share(_EMAIL, values) > 0.5:
        return "names or addresses"
    counts = [count for text, count in values.items() if len(text.split()) > 1]
    phrases, lone_phrases = len(counts), counts.count(1)
    if lone_phrases >= max(_ENOUGH / 2, len(values) / 2):
        return "names or free text"
    # A column of remarks may be filled in for only a few rows.
    mostly_lone = len(values) > 0.8 * rows and lone_phrases >= max(2, len(values) / 2)
    if mostly_lone or (values and _TEXT_NAME.search(words)):
        return "names or free text"
    if phrases > max(5 * _ENOUGH, rows / 20):
        return "names or free text"
    # Codes such as diagnoses seldom repeat either, so they may have more distinct values.
    distinct_share = 0.9 if is_code or _share(_LETTERED_CODE, values) > 0.9 else 0.5
    return "names or IDs" if len(values) >= max(_ENOUGH, distinct_share * rows) else None


def looks_like_repeating_persons(name: str, values: Counter[str]) -> bool:
    """Whether the column seems to hold people's IDs, and some person has several rows."""
    words, rows = name_words(name), values.total()
    if _has_person_name(words, values):
        return rows > len({*map(cell_key, values)})
    if _NO_PERSON_NAME.search(words) or not max(_ENOUGH, rows / 20) <= len(values) < rows / 1.1:
        return False
    full_names = PERSONAL_NAME.search(words) and sum(" " in it for it in values) > len(values) / 2
    # Small numbers under a name like `cell number` are as often counts.
    counts = _COUNT_OR_ID.search(words) and sum(len(it) < 4 for it in values) > len(values) / 2
    labels = max(_share(_TOKEN, values), _share(_EMAIL, values)) > 0.9
    identifies = full_names or labels or (_has_id_name(words, values) and not counts)
    return bool(identifies) and _share(DATE, values) < 0.5


def _has_person_name(words: str, values: Counter[str]) -> bool:
    """Whether a column is named like a person's ID, and its values do not contradict that.

    Under a bare name such as `patient` or `subject`, a few values are categories and not people.
    """
    if not _PERSON_ID_NAME.search(words):
        return False
    few = len(values) <= _ENOUGH and values.total() > _ENOUGH * len(values)
    if re.fullmatch(_WHO, words):
        return not (_is_category(values) or (few and not re.search(r"\d", "".join(values))))
    if words.startswith(("study", "hospital")):
        return len(values) > 2 and values.total() < _ENOUGH * len(values)
    return True


def _has_id_name(words: str, values: Counter[str]) -> bool:
    many = len(values) > min(5 * _ENOUGH, max(_ENOUGH, values.total() / 5))
    return many and ID_NAME.search(words) is not None and not COUNT_NAME.search(words)


def _is_category(values: Counter[str]) -> bool:
    """Whether a column repeats at most two values, as `in` and `out` under the name `patient`."""
    return len(values) <= 2 and values.total() > 2 * len(values)


def _share(pattern: re.Pattern[str], values: Counter[str]) -> float:
    return sum(pattern.fullmatch(text[:200]) is not None for text in values) / max(len(values), 1)
