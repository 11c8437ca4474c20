"""Answer extraction: the letters that a reply gives as its final answer."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

THINK_MARKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<thought>": "</thought>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
_THINK_MARK = re.compile("|".join(map(re.escape, [*THINK_MARKS, *THINK_MARKS.values()])))

# What is left of gpt-oss's mark when special tokens are not shown.
_BARE_FINAL = "assistantfinal"
_SIMPLIFIED = str.maketrans(
    "選確應該為項錯對終擇當與題結還設認", "选确应该为项错对终择当与题结还设认"
)

_STATEMENT_CHARS, _CLAUSE_CHARS = 300, 40
_TEX_STYLE = re.compile(r"\\(?:text|math)(?:bf|rm|it|sf)?(?![a-z])|\\[()\[\],;! ]")
_ADVERB = r"(?:选项|应该|应当|应|就|只能|只有|一定|肯定|可能|显然|还|才|仍然?|确实|也)"
_CUE = re.compile(
    rf"(?:答案|(?:正确|最佳|最终|符合题意)的?(?:选项|选择|一项|结果)|正确的|答(?=:))"
    rf"[*\s]{{0,4}}{_ADVERB}{{0,3}}(?:[是为:】\]]|选择?|(?=\n))"
    r"|(?:应该|应当|而|所以|因此)是|应为|改为|选择?(?!项)"
    r"|(?:answers?|(?:correct|best|right|final) (?:option|choice)s?)"
    r"(?: to (?:the|this) question)?[*\"\s]{0,4}"
    r"(?:(?:is|are|(?:would|should|must|will|seems to|has to) be)"
    r"(?: (?:actually|therefore|thus|clearly|indeed|probably|likely))?\b|[:=>]|(?=\n))"
    r"|\b(?:choose|pick|select|go with|should be|it is actually|it's actually)\b"
    r"|\\(?:boxed|fbox)|<\|begin_of_box\|>",
    re.IGNORECASE,
)
_OPENING = re.compile(r"(?:[\s:*_`$\"'“‘「【(\[{]|选项|\\boxed|(?i:option|choice|letter)s?\b)*")
_CLOSING = r"[*`$\"”’」】)\]}]*"
_GROUP = re.compile(rf"([A-Z]+|[a-z])(?![A-Za-z0-9=+^_'>-]|<(?![/|])|\.[a-z]| [=+<>] )({_CLOSING})")
_JOINED = re.compile(r"项? ?(?:(或者?|还是|/|,? ?or\b)|,? ?and\b|[,、;&和与及]|) ?(?:选项)?[*(\[]*")
# What may follow a letter. After anything else it is the article, the pronoun, or as in B超.
_AFTER_A_LETTER = re.compile(
    r"$|[^\w ]| (?![a-z])| (?:and|or|because|since|as)\b|项|选项|[和与及或还]"
    r"|[两三四五]个?选?项|[都均](?:正确|对|符合)"
)
# As in `答案是B，C项偷换概念`, where the later letter opens a clause of its own.
_RUNS_ON = re.compile(r"选?项(?![都均是]?(?:正确|对|符合)|因为|[和与及或])\w")
_AN_ASIDE = re.compile(
    r"(?:(?:如果|假如|若)[^。\n]*[则就那]|\bif\b[^.\n]*,|同学|学生|考生|容易"
    r"|\b(?:students|people|many|might)\b)[^,.;。\n]*$",
    re.IGNORECASE,
)
_ENDS_A_LINE = re.compile(r"\W*$|[.。:,!]| (?![a-z])")
_AFTER_THE_FIRST = re.compile(r"正确|因为|是|吧|了|最| (?:is|which|given|based|here|for|with)\b")
_SUPPOSED = re.compile(
    r"(?:如果|假如|假设|倘若|要是|若|是否|不认为|不觉得|不能说|并非|有人|\b(?:if|suppose|assum\w+|whether"
    r"|n[o']t (?:think|believe|say|sure))\b|n't (?:think|believe))[^,.;:。!?\n]*$"
    r"|(?:[不没未别勿](?:能|应该?|该|要|会|可以?|有)?|[误错]|错误的?|排除"
    r"|(?:not|n't|never|wrong|incorrect) )$",
    re.IGNORECASE,
)
_TAKEN_BACK = re.compile(
    r" ?[?吗]|,? ?[^A-Z其余别另都均说法项。\n]{0,5}(?:不对|错了)|是错"
    r"|,? (?:but )?(?:(?:that|this|which) )?is (?:wrong|incorrect|not (?:right|correct))"
)
_BOLD = re.compile(r"\*\*\(?([A-Z])(?:\)?\.?|[.)、] ?[^*\n]{1,200})\*\*")
_CALLED_RIGHT = re.compile(
    r"(?<![A-Za-z])([A-Z])[)*]{0,3}(?:选?项)? ?"
    r"(?:[是为]?正确|当选|is (?:the )?(?:correct|right|best)\b)"
)
_DENIED = re.compile(r"不|错|排除|并非|\b(?:not|wrong|incorrect)\b|n't|\?")
_LISTED = re.compile(r"^[-*( ]*([A-Z])[.)、:]", re.MULTILINE)


def open_block(text: str) -> str | None:
    """The mark that would close the think block in which the text ends."""
    return THINK_MARKS.get(next(reversed(_THINK_MARK.findall(text)), ""))


def has_block(text: str) -> bool:
    return bool(_THINK_MARK.search(text))


def after_thinking(reply: str, began_thinking: bool = False) -> str | None:
    """None if the thinking never ends. A chat template may have opened the block."""
    if open_block(reply) or (began_thinking and not has_block(reply)):
        return None
    return _THINK_MARK.split(reply)[-1].rpartition(_BARE_FINAL)[2]


def stated_answer(
    reply: str, letters: Sequence[str], options: Sequence[str] = (), began_thinking: bool = False
) -> str | None:
    """The last answer that is stated outside the thinking, as sorted letters such as `AC`.

    A supposition, a denial and an answer that is taken back state none. A hedge such as
    "A or B", or a letter that is no option, leaves the reply without one.
    """
    text = _plain(after_thinking(reply, began_thinking) or "").strip()
    texts = [_plain(option).strip().strip("$") for option in options]
    stated = [*_statements(text, letters, texts)] or [*_mentions(text, letters, texts)]
    last = stated[-1] if stated else ""
    return "".join(sorted(last)) if last and set(last) <= set(letters) else None


def _plain(text: str) -> str:
    return _TEX_STYLE.sub("", unicodedata.normalize("NFKC", text)).translate(_SIMPLIFIED)


def _before(text: str, found: re.Match[str], chars: int) -> str:
    return text[max(0, found.start() - chars) : found.start()]


def _statements(text: str, letters: Sequence[str], options: Sequence[str]) -> Iterator[str]:
    """Each answer that is announced as one, in order. A hedge is empty."""
    has_any = False
    for cue in _CUE.finditer(text):
        found = _answer_in(text[cue.end() : cue.end() + _STATEMENT_CHARS], letters, options)
        if found is None or _SUPPOSED.search(_before(text, cue, _CLAUSE_CHARS)):
            continue
        # What others choose, or what another question would give, corrects no answer.
        if not (has_any and _AN_ASIDE.search(_before(text, cue, 2 * _CLAUSE_CHARS))):
            has_any = True
            yield found
    last_line = text.rpartition("\n")[2]
    ending = re.split(r"[,。;!]|\. ", last_line.rstrip(".。! "))[-1][-_STATEMENT_CHARS:]
    bold = [*_BOLD.finditer(ending)]
    is_list = len(set(_LISTED.findall(text))) > 1 or len(set(_BOLD.findall(ending))) > 1
    is_announced = has_any and _CUE.search(ending)
    if bold and bold[-1].end() == len(ending) and not (is_list or is_announced):
        yield from [] if _DENIED.search(ending[: bold[-1].start()]) else [bold[-1][1]]


def _mentions(text: str, letters: Sequence[str], options: Sequence[str]) -> Iterator[str]:
    """The answer of a reply that announces none, if it singles out only one."""
    found = set()
    lines = text.split("\n")
    if len(set(_LISTED.findall(text))) < 2:  # else it goes through the options
        found |= {_answer_in(x[:_STATEMENT_CHARS], letters, options, True) for x in lines[:1]}
        found |= {_answer_in(x[:_STATEMENT_CHARS], letters, options, True) for x in lines[-1:]}
    for clause in re.split(r"[,。;!\n]", text):
        for mention in (*_BOLD.finditer(clause), *_CALLED_RIGHT.finditer(clause)):
            before = _before(clause, mention, _CLAUSE_CHARS)
            beside = before[-8:] + clause[mention.end() : mention.end() + 16]
            if not (_DENIED.search(beside) or _SUPPOSED.search(before)):
                found.add(mention[1])
    answers = [one for one in found if one is not None]
    yield from answers if len(answers) == 1 else []


def _answer_in(
    text: str, letters: Sequence[str], options: Sequence[str], is_alone: bool = False
) -> str | None:
    """The letters with which the text begins, or the letter of the option that it spells out."""
    opening = _OPENING.match(text)
    start = at = opening.end() if opening else 0
    found, end, is_hedged, is_or = "", start, False, False
    before_comma, runs_on = None, False
    while group := _GROUP.match(text, at):
        run, rest = group[1].upper(), text[group.end() :]
        if len(run) > 1 and not (set(run) <= set(letters) and len(set(run)) == len(run)):
            break
        own = options[letters.index(run)] if options and run in tuple(letters) else None
        is_letter = group[2] or _AFTER_A_LETTER.match(rest)
        is_letter = is_letter or (own and rest.lstrip().startswith(own))
        if not (found or is_alone):
            is_word = run in "AI" or not rest.startswith(" ")
            is_letter = is_letter or not is_word or _AFTER_THE_FIRST.match(rest)
        if not is_letter or (group[1].islower() and not group[2] and rest[:1] not in ".。,\n"):
            runs_on = run in tuple(letters) and group[1].isupper()
            break
        runs_on = bool(found and _RUNS_ON.match(rest))
        found, end, is_hedged = found + run, group.end(), is_hedged or is_or
        if not (joined := _JOINED.match(text, end)) or joined.end() == end:
            break
        at, is_or = joined.end(), bool(joined[1])
        if not is_or and ("," in joined[0] or joined[0] == " ") and _GROUP.match(text, at):
            before_comma = found, end, is_hedged
    if runs_on and before_comma:
        found, end, is_hedged = before_comma
    elif runs_on and len(found) > 1:  # as in `选择A、B、C、D中的一个`
        return None
    if len(found) != 1 and (spelt := _spelt_out(text, start, options)) is not None:
        return letters[spelt]
    if not found or _TAKEN_BACK.match(text, end):
        return None
    if is_alone and (rest := text[end:]).strip("、.。:* ") not in filter(None, options):
        is_denied = _DENIED.search(re.split("[,。;]", rest[1:])[0])
        if is_denied or not _ENDS_A_LINE.match(rest):
            return None
    return "" if is_hedged else "".join(set(found))


def _spelt_out(text: str, start: int, options: Sequence[str]) -> int | None:
    """The one option whose text is all that the sentence still says."""
    places = [
        place
        for place, option in enumerate(options)
        if option
        and text.startswith(option, start)
        and re.match(rf"{_CLOSING}(?:$|[。\n]|\.(?!\d))", text[start + len(option) :])
    ]
    return places[0] if len(places) == 1 else None
