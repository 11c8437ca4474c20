"""A text's language. Scripts are counted first: detectors take classical Chinese for anything."""

import re
from functools import cache
from typing import Any

_SAMPLE_CHARS = 1000
_HAN = re.compile("[\u3400-\u9fff\U00020000-\U0003ffff]")
_KANA, _HANGUL = re.compile("[\u3041-\u3096\u30a1-\u30fa]"), re.compile("[\uac00-\ud7a3]")
_WORD = re.compile("[^\\W\\d_\u3041-\ud7a3\U00020000-\U0003ffff]{2,}")
_NOT_PROSE = re.compile(r"```.*?(?:```|\Z)|\$\$.*?\$\$|https?://\S+", re.DOTALL)
# Chinese about code or mathematics has many more Latin words than characters.
_WORDS_A_HAN = 4
_JAPANESE_SHARE = 0.1


def language_of(text: str) -> str:
    """An ISO 639-1 code, or `unknown`."""
    prose = _NOT_PROSE.sub(" ", text[: 100 * _SAMPLE_CHARS])
    middle = max(_SAMPLE_CHARS, len(prose) // 2)
    sample = prose[:_SAMPLE_CHARS] + prose[middle : middle + _SAMPLE_CHARS]
    han = _HAN.findall(sample)
    kana, hangul = len(_KANA.findall(sample)), len(_HANGUL.findall(sample))
    if _WORDS_A_HAN * (len(han) + kana + hangul) > len(_WORD.findall(sample)):
        if hangul > len(han) + kana:
            return "ko"
        japanese = [char for char in han if _is_only_japanese(char)]
        is_kanji = len(set(japanese)) > 2 and len(japanese) > _JAPANESE_SHARE * len(han)
        return "ja" if is_kanji or kana > _JAPANESE_SHARE * len(han) else "zh"
    found = _detector().detect_language_of(sample)
    return found.iso_code_639_1.name.lower() if found else "unknown"


def known_languages() -> list[str]:
    from lingua import Language

    return [*(language.iso_code_639_1.name.lower() for language in Language.all()), "unknown"]


@cache
def _is_only_japanese(char: str) -> bool:
    """Such as 県 and 駅, in neither the simplified nor the traditional character set."""
    has = [bool(char.encode(name, "ignore")) for name in ("shift_jis", "gb2312", "cp950")]
    return has == [True, False, False]


@cache
def _detector() -> Any:
    from lingua import Language, LanguageDetectorBuilder

    others = LanguageDetectorBuilder.from_all_languages_without(
        Language.CHINESE, Language.JAPANESE, Language.KOREAN
    )
    return others.with_low_accuracy_mode().build()  # the full models take a gigabyte
