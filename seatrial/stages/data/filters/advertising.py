"""Spam: several different sales phrases, which make up a good part of the text.

A statute on advertising or gambling names a few of them, but they are a small part of it.
"""

import re

MIN_DIFFERENT = 2
MIN_SHARE = 0.05
_PHRASE = re.compile(
    "加(?:我|客服)?(?:微信|[Vv][Xx]|[Qq]{2}|群)|扫码(?:关注|领取|添加|进群)|关注公众号|私信(?:我|领取)"
    "|点击(?:链接|领取|购买|进入|下载)|立即(?:抢购|下单|注册|购买|咨询|拨打)|(?:咨询|抢购|订购)热线"
    "|免费(?:领取|试用|送)|限时(?:优惠|特价|抢购|秒杀)|全网最低|厂家直销|买一送一|包邮|优惠券|先到先得"
    "|名额有限|注册(?:就|即)?送|首充|返利|返水|日赚|月入[过上]万|稳赚|刷单|代开发票|无抵押|秒到账"
    "|娱乐城|真人荷官|百家乐|六合彩|时时彩"
    "|(?i:buy now|click here|limited time offer|order now|free shipping|online casino|act now)"
)


def rejects(text: str) -> bool:
    found = _PHRASE.findall(text)
    return len(set(found)) >= MIN_DIFFERENT and sum(map(len, found)) >= MIN_SHARE * len(text)
