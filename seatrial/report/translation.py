"""English into Chinese, a clause at a time.

gettext translates a message as it is made, but a page shows notices and verdicts that were stored
as finished sentences. So `zh.yaml` is matched against finished text. In its English, `{}` stands
for a number or a word, `{*}` for any text, and `{+}` for a phrase that is translated in its turn.
In its Chinese they are `{0}`, `{1}` and so on. What has no entry stays in English.
"""

import re
from functools import cache
from importlib import resources

import yaml

_BREAK = re.compile(r"((?<=\.) (?=[^a-z])|(?<=\.) (?=seatrial|[a-z]+/)|; )")
# A library's or the user's words follow these, and are never taken for ours.
_QUOTE = re.compile(r"((?:failed|out of memory|not be (?:read|written)|such as):? )")
_SLOT = re.compile(r"(\{[*+]?\})")
_ENGLISH = re.compile("[A-Za-z]{2}| s$")
# Longer ones are not ours, and matching them would be slow.
_LONGEST_CLAUSE = 400


def chinese(text: str) -> list[tuple[str, bool]]:
    """Each clause, and whether it was translated."""
    clauses, is_quoting = [], False
    for line in text.splitlines(keepends=True) or [""]:
        (words,) = line.splitlines() or [""]
        found = _line(words)
        # A quotation may run over several lines, until whole sentences of ours follow it.
        if is_quoting and not (words.endswith(".") and all(is_known for _, is_known in found)):
            found = [(words, False)]
        is_quoting |= bool(_QUOTE.search(words))
        last, is_known = found.pop()
        clauses += [*found, (last + line[len(words) :], is_known)]
    return clauses


def _line(text: str) -> list[tuple[str, bool]]:
    ours, *quoted = _QUOTE.split(text, maxsplit=1)
    parts, clauses = [*_BREAK.split(ours), ""], []
    parts[-2] += "".join(quoted)
    for clause, after in zip(parts[::2], parts[1::2], strict=True):
        if (found := _clause(clause.removesuffix("."))) is None:
            clauses.append((clause + after, False))
        else:
            clauses.append((found + "。" * clause.endswith(".") + "；" * (after == "; "), True))
    return clauses


def _clause(english: str) -> str | None:
    phrases, patterns = _catalogue()
    if not _ENGLISH.search(english):
        return english
    if english.lower() in phrases:
        return phrases[english.lower()]
    for pattern, slots, form in patterns if len(english) <= _LONGEST_CLAUSE else ():
        if match := pattern.fullmatch(english):
            pairs = zip(slots, match.groups(), strict=True)
            values = [_clause(value) if slot == "{+}" else value for slot, value in pairs]
            if None not in values:
                return form.format(*values)
    return None


@cache
def _catalogue() -> tuple[dict[str, str], list[tuple[re.Pattern[str], list[str], str]]]:
    file = resources.files("seatrial.report") / "zh.yaml"
    entries: dict[str, str] = yaml.load(file.read_text("utf-8"), yaml.BaseLoader)
    phrases = {english.lower(): entries[english] for english in entries if "{" not in english}
    patterns = []
    # The entry with the most words of its own wins.
    for english in sorted((one for one in entries if "{" in one), key=len, reverse=True):
        parts = _SLOT.split(english)
        regex = "".join(
            (r"(\S+?)" if part == "{}" else "(.+?)") if place % 2 else re.escape(part)
            for place, part in enumerate(parts)
        )
        patterns.append((re.compile(regex, re.DOTALL), parts[1::2], entries[english]))
    return phrases, patterns
