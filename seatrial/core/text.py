"""The one way in which a user's bytes become text."""

import codecs
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Each legacy encoding keeps punctuation and the everyday characters below this lead byte.
_LAST_COMMON_LEAD_BYTE = {"gb18030": 0xD7, "cp950": 0xC6}
_SAMPLE_BYTES = 2**20


class NotText(ValueError):
    """The bytes are in no encoding that we know."""


def encoding_of(path: Path) -> str:
    """A byte-order mark, strict UTF-8, GB18030 or Big5, and only then a detector.

    Detectors come last because they fail on short Chinese texts.
    """
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
        # Plain ASCII says nothing about what follows it.
        while sample.isascii() and b"\0" not in sample and (more := file.read(_SAMPLE_BYTES)):
            sample = more
        whole = not file.read(1)
    for mark, encoding in _MARKS:
        if sample.startswith(mark):
            return encoding
    if sample.count(b"\0") * 200 <= len(sample) and (plain := _utf8_or_legacy(sample, whole)):
        return plain

    from charset_normalizer import from_bytes

    if match := from_bytes(sample).best():
        return match.encoding
    raise NotText("it is not text in UTF-8, UTF-16, GB18030 or Big5")


def read_text(path: Path) -> str:
    """The file's text, with its line ends as LF."""
    encoding = encoding_of(path)
    try:
        return path.read_text(encoding)
    except UnicodeError:
        raise NotText(f"it begins as {encoding} but does not go on so") from None


def _utf8_or_legacy(sample: bytes, whole: bool) -> str | None:
    if _decode(sample, "utf-8", whole) is not None:
        return "utf-8"
    # Big5 often decodes as GB18030 too, but into rare characters.
    shares = {name: _common_share(sample, name, whole) for name in _LAST_COMMON_LEAD_BYTE}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] >= 0.4 else None


def _decode(sample: bytes, encoding: str, whole: bool) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(sample, final=whole)
    except UnicodeDecodeError:
        return None


def _common_share(sample: bytes, encoding: str, whole: bool) -> float:
    text = _decode(sample, encoding, whole) or ""
    codes = [char.encode(encoding, "replace") for char in text if not char.isascii()][:2000]
    first_trail = 0xA1 if encoding == "gb18030" else 0x40
    common = sum(
        len(code) == 2
        and 0xA1 <= code[0] <= _LAST_COMMON_LEAD_BYTE[encoding]
        and code[1] >= first_trail
        for code in codes
    )
    return common / max(len(codes), 1)
