"""The layouts that datasets come in, recognised by their columns. Each says which value plays which role."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from fairl_steps.core.errors import UserError, brief
from fairl_steps.lib.data.messages import Message, parsed
from fairl_steps.lib.data.values import Row, as_text


@dataclass(frozen=True)
class Shape:
    name: str
    columns: set[str]
    roles: Callable[[Row], Row]
    # A shape that many datasets fit by accident counts only when no other does.
    last_resort: bool = False


def renaming(name: str, last_resort: bool = False, **columns: str) -> Shape:
    return Shape(
        name, set(columns.values()), lambda row: {role: row.get(c) for role, c in columns.items()}, last_resort
    )


def _turns(*texts: Any) -> list[Message]:
    return [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(texts)]


def _alpaca(**replies: str) -> Callable[[Row], Row]:
    def roles(row: Row) -> Row:
        parts = [as_text(row.get(name), name) for name in ("instruction", "input", "context")]
        prompt: Any = "\n\n".join(part for part in parts if part.strip())
        if history := parsed(row.get("history") or [], "history"):
            if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
                raise UserError(f"'history' should be a list of [question, reply] pairs, but is {brief(history)}.")
            prompt = _turns(*(text for pair in history for text in pair), prompt)
        return {"prompt": prompt} | {role: row.get(column) for role, column in replies.items()}

    return roles


def _openai_preference(row: Row) -> Row:
    given = parsed(row.get("input"), "input")
    if not isinstance(given, dict):
        raise UserError(f"'input' should be an object with `messages`, but is {brief(given)}.")
    replies = {"chosen": row.get("preferred_output"), "rejected": row.get("non_preferred_output")}
    return {"prompt": given.get("messages"), "tools": given.get("tools"), **replies}


def _verl(row: Row) -> Row:
    reward = parsed(row.get("reward_model"), "reward_model")
    return {"prompt": row.get("prompt"), "answer": reward.get("ground_truth") if isinstance(reward, dict) else reward}


def _paddle(row: Row) -> Row:
    sources, targets = (value if isinstance(value, list) else [value] for value in (row.get("src"), row.get("tgt", [])))
    if len(sources) - len(targets) not in (0, 1):
        raise UserError(f"'src' has {len(sources)} turn(s) and 'tgt' {len(targets)}, which do not alternate.")
    turns = _turns(*(text for pair in zip(sources, targets, strict=False) for text in pair), *sources[len(targets) :])
    if "sort" in row:
        replies, ranks = row.get("response"), row["sort"]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in (replies, ranks)) or ranks[0] == ranks[1]:
            raise UserError("'response' should hold two replies, and 'sort' two different ranks for them.")
        better = int(ranks[1] > ranks[0])
        return {"prompt": turns, "chosen": replies[better], "rejected": replies[1 - better]}  # type: ignore[index]
    if len(sources) > len(targets):
        return {"prompt": turns}
    return {"prompt": turns[:1], "completion": targets[0]} if len(turns) == 2 else {"messages": turns}


def _question_and_answer(row: Row) -> Row:
    answer, question = row.get("answer"), row.get("question")
    if row.get("context"):
        question = f"{as_text(row['context'], 'context')}\n\n{as_text(question, 'question')}"
    if isinstance(answer, str) and (final := re.search(r"(?m)^#### *(.+)\s*\Z", answer)):
        # GSM8K's <<16-3=13>> marks are calls to a calculator that the model will not have.
        solution = re.sub(r"<<[^<>\n]*=[^<>\n]*>>", "", answer)
        return {"prompt": question, "completion": solution, "answer": final[1].strip()}
    return {"prompt": question, "answer": answer}


PAIR = {"chosen": "chosen", "rejected": "rejected"}
SHAPES = [
    renaming("prompt and completion", prompt="prompt", completion="completion"),
    renaming("prompt and response", prompt="prompt", completion="response"),
    renaming("input and output", prompt="input", completion="output"),
    renaming("messages", messages="messages"),
    renaming("preference pairs", False, prompt="prompt", **PAIR),
    renaming("preference pairs", False, prompt="question", **PAIR),
    renaming("preference pairs", False, prompt="messages", **PAIR),
    Shape("preference pairs", {"prompt", "messages", *PAIR}, lambda row: {k: row.get(k) for k in ("prompt", *PAIR)}),
    renaming("pairs with an implicit prompt", False, **PAIR),
    Shape("Alpaca", {"instruction", "output"}, _alpaca(completion="output")),
    Shape("Alpaca", {"instruction", "input", "output"}, _alpaca(completion="output")),
    Shape("Alpaca", {"instruction", "response"}, _alpaca(completion="response")),
    Shape("Alpaca preferences", {"instruction", *PAIR}, _alpaca(**PAIR)),
    renaming("ShareGPT", messages="conversations"),
    renaming("ShareGPT preferences", False, prompt="conversations", **PAIR),
    Shape("OpenAI preferences", {"input", "preferred_output", "non_preferred_output"}, _openai_preference),
    Shape("verl", {"prompt", "reward_model"}, _verl),
    Shape("PaddleNLP", {"src", "tgt"}, _paddle),
    Shape("question and answer (GSM8K)", {"question", "answer"}, _question_and_answer),
    renaming("OpenMathInstruct-2", prompt="problem", completion="generated_solution", answer="expected_answer"),
    renaming("MATH", prompt="problem", completion="solution", answer="answer"),
    renaming("prompts", True, prompt="prompt"),
    renaming("prompts", True, prompt="question"),
    renaming("prompts", True, prompt="problem"),
    Shape("Alpaca prompts", {"instruction"}, _alpaca(), True),
    Shape("PaddleNLP prompts", {"src"}, _paddle, True),
    renaming("text", True, text="text"),
]
SHAPE_COLUMNS = {column for shape in SHAPES for column in shape.columns} | {"context", "history", "sort"}


def fitting(columns: Collection[str]) -> list[Shape]:
    """The shapes that have all their columns here, without those that another one extends."""
    fits = [shape for shape in SHAPES if shape.columns <= set(columns)]
    fits = [shape for shape in fits if not shape.last_resort] or fits
    return [shape for shape in fits if not any(shape.columns < other.columns for other in fits)]
