"""Spam: several different sales phrases, which make up a good part of the text.

A statute on advertising or gambling names a few of them, but they are a small part of it.
"""

from ahocorasick_rs import AhoCorasick, MatchKind

from seatrial.stages.data.edits import chunks_of
from seatrial.stages.data.lookalikes import folded
from seatrial.stages.data.protected import prose_of

MIN_DIFFERENT = 2
MIN_SHARE = 0.05
_BEGUN = {
    **dict.fromkeys(("加", "加我", "加客服"), "微信 vx qq 群 line 赖"),
    "扫码": "关注 领取 添加 进群",
    **dict.fromkeys(("私信", "私讯"), "我 领取"),
    **dict.fromkeys(("点击", "点选"), "链接 连结 领取 购买 进入 下载"),
    "立即": "抢购 下单 注册 购买 咨询 拨打",
    "免费": "领取 试用 送",
    "限时": "优惠 特价 抢购 秒杀",
    "注册": "送 就送 即送",
    "月入": "过万 上万",
}
_WHOLE = (
    "关注公众号,咨询热线,抢购热线,订购热线,全网最低,厂家直销,买一送一,包邮,优惠券,先到先得,"
    "名额有限,首充,返利,返水,日赚,稳赚,刷单,代开发票,无抵押,秒到账,娱乐城,真人荷官,百家乐,"
    "六合彩,时时彩,buy now,click here,limited time offer,order now,free shipping,online casino,"
    "act now,免运,秒到帐,折价券"
)
_PHRASES = AhoCorasick(
    [*(start + end for start, ends in _BEGUN.items() for end in ends.split()), *_WHOLE.split(",")],
    MatchKind.LeftmostLongest,
)


def rejects(text: str) -> bool:
    """A shop's code or its table of orders may name the phrases too."""
    return _is_spam(text, len(text)) and _is_spam(prose_of(text), len(text))


def _is_spam(text: str, size: int) -> bool:
    found = [x for part in chunks_of(text) for x in _PHRASES.find_matches_as_strings(folded(part))]
    return len(set(found)) >= MIN_DIFFERENT and sum(map(len, found)) >= MIN_SHARE * size
