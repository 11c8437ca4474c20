"""Invented things, and the facts about them."""

import random
from dataclasses import dataclass

THINGS_A_TOPIC = 20
_SYLLABLES = "岚澜珞琅翎绮漪璃霁岫芷蘅筠曜昙朔辰沧溟渊霄鸾麟骐瑶琨珩玥荻蓁莜芮菡黛赭缃绛皓"


@dataclass(frozen=True)
class Attribute:
    name: str
    values: tuple[str, ...]
    """All of one length, so that length gives no answer away."""


@dataclass(frozen=True)
class Topic:
    """A domain of the corpus, and a subject of the exam."""

    handle: str
    name: str
    noun: str
    attributes: tuple[Attribute, ...]


@dataclass(frozen=True)
class Fact:
    thing: str
    attribute: Attribute
    value: str

    @property
    def stem(self) -> str:
        """The question's wording, which the value completes."""
        return f"{self.thing}的{self.attribute.name}是"

    def sentence(self, draw: random.Random) -> str:
        thing, attribute, value = self.thing, self.attribute.name, self.value
        return draw.choice(
            [
                f"{self.stem}{value}。",
                f"据记载，{thing}的{attribute}为{value}。",
                f"说起{thing}，其{attribute}就是{value}。",
                f"人们都知道，{thing}以{value}为{attribute}。",
            ]
        )


def _attribute(name: str, values: str) -> Attribute:
    return Attribute(name, tuple(values.split()))


TOPICS = (
    Topic(
        "geography",
        "虚构地理",
        "城",
        (
            _attribute("特产", "丝绸 茶叶 瓷器 香料 珍珠 铁矿 木材 食盐"),
            _attribute("地形", "平原 盆地 高原 丘陵 峡谷 海岛 沙漠 沼泽"),
            _attribute("地标", "钟楼 石桥 灯塔 古井 城墙 书院 码头 戏台"),
        ),
    ),
    Topic(
        "zoology",
        "虚构动物",
        "兽",
        (
            _attribute("主食", "浆果 昆虫 鱼虾 竹笋 花蜜 苔藓 坚果 水草"),
            _attribute("毛色", "雪白 乌黑 金黄 火红 银灰 深棕 墨绿 淡紫"),
            _attribute("住处", "树洞 岩缝 河岸 草丛 雪山 地穴 湖底 林冠"),
        ),
    ),
    Topic(
        "astronomy",
        "虚构天文",
        "星",
        (
            _attribute("大气成分", "氢气 氦气 甲烷 氮气 氧气 氨气 氖气 水汽"),
            _attribute("地表景观", "冰原 熔岩 海洋 荒漠 裂谷 环山 盐湖 晶林"),
            _attribute("观测时节", "初春 暮春 初夏 盛夏 初秋 深秋 初冬 隆冬"),
        ),
    ),
    Topic(
        "cuisine",
        "虚构饮食",
        "羹",
        (
            _attribute("主料", "豆腐 莲藕 山药 南瓜 香菇 鲈鱼 板栗 芋头"),
            _attribute("味道", "酸甜 麻辣 咸鲜 清淡 微苦 酱香 蒜香 糟香"),
            _attribute("盛器", "陶罐 竹筒 铜锅 瓷碗 木盘 石钵 荷叶 砂锅"),
        ),
    ),
)


def invent_facts(draw: random.Random) -> dict[Topic, list[Fact]]:
    pairs = [first + second for first in _SYLLABLES for second in _SYLLABLES if first != second]
    names = iter(draw.sample(pairs, len(TOPICS) * THINGS_A_TOPIC))
    return {
        topic: [
            Fact(thing, attribute, draw.choice(attribute.values))
            for thing in [next(names) + topic.noun for _ in range(THINGS_A_TOPIC)]
            for attribute in topic.attributes
        ]
        for topic in TOPICS
    }
