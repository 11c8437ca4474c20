"""Conversations through a `transformers` tokenizer. A mark's name in a message stays text."""

import re
from collections.abc import Sequence
from typing import Any

from seatrial.core.errors import BadInput
from seatrial.core.prompts import Message

# A noncharacter, which fences the names of special tokens that stand in a message's own text.
_FENCE = "\ufdd0"


def encode(tokenizer: Any, texts: Sequence[str], is_chat: bool) -> list[list[int]]:
    def tokens(text: str, as_text: bool) -> list[int]:
        return tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )

    pieces = (text.split(_FENCE) if is_chat else ["", text] for text in texts)
    return [
        [t for n, piece in enumerate(one) if piece for t in tokens(piece, n % 2 == 1)]
        for one in pieces
    ]


def unfenced(text: str) -> str:
    return text.replace(_FENCE, "")


def written_out(tokenizer: Any, fix: str, turns: Sequence[Message]) -> str:
    """Up to the start of a reply, unless it ends with one."""
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    names = re.compile("|".join(map(re.escape, specials)) or "(?!)")
    fenced = [
        turn | {"content": names.sub(rf"{_FENCE}\g<0>{_FENCE}", unfenced(turn["content"]))}
        for turn in turns
    ]
    tries, is_open = [fenced], fenced[-1]["role"] != "assistant"
    if fenced[0]["role"] == "system":  # some templates have no such turn
        tries.append(without_system_turn(fenced))
    for tried in tries:
        try:
            return tokenizer.apply_chat_template(
                tried, tokenize=False, add_generation_prompt=is_open
            )
        except Exception as error:  # whatever the template raises
            problem = error
    raise BadInput(f"The chat template fails: {problem}. {fix}")


def without_system_turn(turns: Sequence[Message]) -> list[Message]:
    """Its text opens the turn after it instead."""
    header, first, *rest = turns
    return [first | {"content": f"{header['content']}\n\n{first['content']}"}, *rest]
