"""Finds the letter that a written answer to a multiple-choice question gives."""

import re
from string import ascii_uppercase

from fairl_steps.lib.rewards.base import answer_block


def chosen_letter(response: str, letters: str = ascii_uppercase[:4]) -> str | None:
    """None if the response gives no letter, or several with nothing to tell which one it means."""
    block = answer_block(response)
    text = (response if block is None else block).strip()
    # "A" and "I" are also words, when a word follows that no sentence about a choice goes on with.
    word = r"(?![AI] (?!(?:is|was|because|since|as|seems|and|or)\b)[a-z])"
    letter = rf"(?<![\w'\u2019]){word}([{letters}])(?![\w'\u2019]|-\w|\.\w)"
    if alone := re.fullmatch(rf"\W*(?i:([{letters}]))\W*", text.partition("\n")[0]):
        return alone[1].upper()
    between = r"(?:(?!\b(?i:not|isn't)\b)[^\n.]){0,30}?\W*"
    stated = re.findall(
        rf"(?:(?i:\banswer\b){between}|\\boxed\{{(?:\\text\{{)?\(?){letter}(\W*(?:or|and) {letter})?", text
    )
    if stated:
        return None if stated[-1][1] else str(stated[-1][0])
    if leading := re.match(rf"\W*{letter}[.):]", text):
        return leading[1]
    named = set(re.findall(rf"(?<!not ){letter}", text))
    return named.pop() if len(named) == 1 else None
