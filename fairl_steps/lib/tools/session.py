"""One episode as messages: the model's replies, and what its tools answer. Models and endpoints share it."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from numbers import Real

from fairl_steps.core.errors import Outage, UserError, brief
from fairl_steps.core.secrets import hide_secrets
from fairl_steps.lib.data.markup import GENERIC_MARKS, defused
from fairl_steps.lib.data.messages import Message, before_reply, conversation, with_observation
from fairl_steps.lib.data.replies import ParsedReply
from fairl_steps.lib.data.stored import own_columns
from fairl_steps.lib.data.tool_calls import MALFORMED
from fairl_steps.lib.data.values import Row
from fairl_steps.lib.tools.toolbox import Toolbox, failure_of, is_outage
from fairl_steps.lib.tools.worker import Worker

# What is counted of each episode. The last two say which limit ended it.
COUNTS = ("turns", "calls", "errors", "malformed", "timeouts", "shortened", "max_turns", "max_length")
# When this many calls have all timed out, the fault is not the model's.
ENOUGH_TO_TELL = 4


class Session:
    """`row` has the tools that are offered. `marks` finds what the chat template would take for its own markup."""

    def __init__(self, toolbox: Toolbox, row: Row, marks: re.Pattern[str] = GENERIC_MARKS) -> None:
        self.toolbox, self.settings, self.marks = toolbox, toolbox.settings, marks
        self.bench = toolbox.take(row)
        self.observation = self._reset(row) if self.bench.environment is not None else ""
        self.row = with_observation(row, self.observation)
        # All that follows the prompt.
        self.messages: list[Message] = []
        self.reply = ParsedReply("", finished=False)
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self.own_rewards: dict[str, float] = {}

    def _reset(self, row: Row) -> str:
        reset = self.bench.environment.reset
        given = own_columns(row) | {"prompt": before_reply(conversation(row))}
        if self.bench.name:
            del given["environment"]
        parameters = inspect.signature(reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            given = {name: value for name, value in given.items() if name in parameters}
        observation = self.toolbox.call_environment(self.bench, partial(reset, **given))
        if not isinstance(observation, str | None):
            raise UserError(f"the environment's `reset` gave {brief(observation)}. Return text, or nothing.")
        return defused(observation or "", self.marks)

    def add_reply(self, reply: ParsedReply, is_malformed: bool) -> bool:
        """Returns whether the episode goes on, with `results`."""
        message = reply.to_message()
        if reply.tool_calls:
            # Some templates insist on an id of nine characters.
            numbered = enumerate(reply.tool_calls, self.counts["calls"] + 1)
            message["tool_calls"] = [{"id": f"call{number:05}"} | call for number, call in numbered]
        self.messages.append(message)
        self.reply = reply
        self.counts.update(turns=1, malformed=int(is_malformed))
        if not (reply.tool_calls or is_malformed):
            return False
        if self.counts["turns"] == self.settings.max_turns:
            self.stop_at("max_turns")
        return not self.counts["max_turns"]

    def stop_at(self, limit: str) -> None:
        """The last reply is then no answer: it only asks for a result that does not come."""
        self.counts[limit], self.reply = 1, replace(self.reply, tool_calls=[], finished=False)

    def results(self) -> list[Message]:
        """Runs the last reply's calls, in order, and adds their results. Raises `Outage` if a service is down."""
        calls = self.messages[-1].get("tool_calls", [])
        results = [
            {"role": "tool", "name": defused(call["function"]["name"], self.marks), "tool_call_id": call["id"]}
            | {"content": self._as_shown(self._run(**call["function"]))}
            for call in calls
        ] or [{"role": "tool", "name": "error", "tool_call_id": "call00000", "content": MALFORMED}]
        self.messages += results
        return results

    def _run(self, name: str, arguments: Row) -> str:
        bench, seconds = self.bench, self.settings.tool_timeout
        self.counts["calls"] += 1
        if name not in bench.tools:
            self.counts["errors"] += 1
            return f"Error: there is no tool called '{name}'. The tools are: {', '.join(bench.tools)}."
        future = bench.worker.submit(partial(bench.tools[name], **arguments))
        if not wait([future], seconds).done:
            bench.worker.close()
            bench.worker, bench.is_spoilt = Worker(), True
            self.counts["timeouts"] += 1
            return f"Error: {name} did not answer within {seconds:g} seconds."
        if (error := future.exception()) is None:
            return str(future.result())
        if is_outage(error):
            raise failure_of(f"the tool {name}", error)
        self.counts["errors"] += 1
        return f"Error: {type(error).__name__}: {error}"

    def _as_shown(self, text: str) -> str:
        text, half = hide_secrets(text).encode(errors="replace").decode(), self.settings.max_tool_output // 2
        if len(text) > self.settings.max_tool_output:
            self.counts["shortened"] += 1
            text = f"{text[:half]}\n[{len(text) - 2 * half} characters are left out]\n{text[-half:]}"
        return defused(text, self.marks)

    def finish(self) -> None:
        if get_reward := getattr(self.bench.environment, "get_reward", None):
            reward = self.toolbox.call_environment(self.bench, get_reward)
            if not (isinstance(reward, Real) and math.isfinite(reward)):
                raise UserError(f"the environment's `get_reward` gave {brief(reward)}. Return one finite number.")
            self.own_rewards = {type(self.bench.environment).__name__: float(reward)}

    def close(self) -> None:
        """Another episode may now have its environment."""
        self.toolbox.give_back(self.bench)

    def to_line(self) -> Row:
        """For responses.jsonl."""
        others = {
            "tools": self.row.get("tools"),
            "observation": self.observation,
            "environment_reward": self.own_rewards,
        }
        episode = {"trajectory": self.messages, "tool_use": dict(self.counts)}
        return self.reply.to_line() | episode | {name: value for name, value in others.items() if value}


def check_tools_answer(counts: Iterable[dict[str, int]]) -> None:
    """Raises `Outage` if every call of some episodes has timed out."""
    total = sum(map(Counter, counts), Counter[str]())
    if total["timeouts"] == total["calls"] >= ENOUGH_TO_TELL:
        raise Outage(f"all {total['calls']} tool calls timed out. Check the tools' service, or raise `tool_timeout`.")


def tool_use_of(lines: list[Row]) -> dict[str, int]:
    """The counts of all the episodes in some lines of responses.jsonl."""
    return {name: sum((line.get("tool_use") or {}).get(name, 0) for line in lines) for name in COUNTS}


def describe_tool_use(lines: list[Row]) -> str:
    counts = tool_use_of(lines)
    faults = "{errors} raised, {timeouts} timed out and {malformed} more could not be read".format(**counts)
    return f"{len(lines)} episodes took {counts['turns']} turns and {counts['calls']} tool calls, of which {faults}"
