"""What a reader sees of a page, without a browser."""

import lxml.html

from rig.data import REPOSITORY

REFERENCE = REPOSITORY / "results" / "reference"


def text_of(page, language="en", part="body"):
    tree = lxml.html.fromstring(page.read_bytes())
    for other in tree.find_class("zh" if language == "en" else "en"):
        other.drop_tree()
    (element,) = tree.xpath("//body[$part = 'body'] | //*[@id = $part]", part=part)
    return " ".join(" ".join(element.itertext()).split())


def untranslated(page):
    """Our own words that the Chinese page would show in English."""
    tree = lxml.html.fromstring(page.read_bytes())
    english = tree.xpath("//*[@class = 'zh']/descendant-or-self::*[@lang = 'en']")
    return sorted({element.text_content() for element in english})
