"""The names of files in users' zips and folders."""

import zipfile

_NAME_IS_UTF8 = 0x800


def name_in_zip(entry: zipfile.ZipInfo) -> str:
    """Windows writes names in GBK, and other tools in UTF-8, without saying so."""
    name = entry.filename
    if not entry.flag_bits & _NAME_IS_UTF8:
        raw = name.encode("cp437", "replace")
        try:
            name = raw.decode()
        except UnicodeDecodeError:
            name = raw.decode("gb18030", "replace")
    return name.replace("\\", "/")


def is_visible(name: str) -> bool:
    """Neither hidden, nor what macOS or an open Office document leaves beside a file."""
    return not name.startswith((".", "__MACOSX", "~$"))
