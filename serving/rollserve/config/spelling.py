"""What was meant by a key that is in no table."""

import re
from collections.abc import Iterable

from .properties import Entry
from .settings.table import rows
from .settings.value_types import closest
from .values import show_value

# Whatever stands before the name: `opiton.`, `options.`, or the OPTION_ of a variable that was pasted into a file.
PREFIX = re.compile(r"^(?:[^.]*\.|(?:options?|serving)[_-])", re.IGNORECASE)


def intended(entry: Entry, settings_class: type, others: Iterable[str] = ()) -> str | None:
    """The known key that this one is most likely a slip for, as it is written where the entry stands."""
    known = {key.removeprefix("option."): key for key in others}
    for row in rows(settings_class).values():
        prefix = "option." if row.key.startswith("option.") else ""
        known |= {alias: prefix + alias for alias in row.aliases} | {row.key.removeprefix("option."): row.key}
    # `export A=1` and `option.model id=x` have part of the key in their value.
    spilt = re.match(r"([\w. -]+)=", entry.value)
    guesses = [*([spilt[1], entry.key + spilt[1]] if spilt else []), entry.key]
    forms = [form for guess in guesses for form in (guess, PREFIX.sub("", guess))]
    match = next(filter(None, (closest(form, known, cutoff) for cutoff in (1, 0.8) for form in forms)), None)
    if match and (variable := re.match(r"\$[A-Z]+_", entry.origin)):
        return variable[0][1:] + match.upper()
    return known[match] if match else None


def misspelt(entry: Entry, guess: str | None) -> tuple[str, str]:
    """The problem and its fix. Never shows the value: an unknown key may hold a secret."""
    problem = f"{show_value(entry.key)!r} is not a setting and has no effect"
    return problem, f"did you mean {guess}?" if guess else "remove it"
