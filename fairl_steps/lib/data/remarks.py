"""Tells the user of keys in a row or a message that training does not act on."""

from fairl_steps.lib.data.messages import REASONING_KEYS, UNTRAINED, Message
from fairl_steps.lib.data.roles import TURNS
from fairl_steps.lib.data.tool_calls import lists_tools
from fairl_steps.lib.data.values import Row, RowCounts

MESSAGE_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", UNTRAINED, *REASONING_KEYS}
# In other tools, these change what is learned.
WEIGHTY_COLUMNS = {
    "margin", "weight", "sample_weight", "loss_weight", "loss_scale", "loss_mask", "labels", "completion_mask",
    "assistant_masks", "rejected_tools", "ref_chosen_logps", "ref_rejected_logps",
}  # fmt: skip


def _remark_on_message(message: Message, tally: RowCounts) -> None:
    weight = message.get("weight", 0)
    if message["role"] != "assistant" and (weight or UNTRAINED in message):
        tally.warnings[f"{message['role']} turns are marked to be learned, but only the assistant's are"] += 1
    elif weight:
        tally.warnings["turns have a weight other than 0 or 1, and are learned as if it were 1"] += 1
    for key in sorted(message.keys() - MESSAGE_KEYS - ({"name"} if message["role"] == "tool" else set())):
        tally.notes[f"messages with the key '{key}', which is unused unless the chat template reads it"] += 1


def remark_on(row: Row, unused: dict[str, None], tally: RowCounts) -> None:
    """For a converted row. Its `tools` are removed if its own system prompt lists them."""
    messages = [turn for value in map(row.get, TURNS) if isinstance(value, list) for turn in value]
    for message in {id(message): message for message in messages}.values():
        _remark_on_message(message, tally)
    for name in sorted(WEIGHTY_COLUMNS.intersection(unused)):
        if row.get(name) is not None:
            tally.warnings[f"rows have a '{name}', which does not change their loss in fairl"] += 1
    own_system = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
    if own_system is not None and row.get("system") not in (None, "", own_system):
        tally.notes["rows whose `system` is unused, since their chat has a system turn"] += 1
    if row.get("tools") and lists_tools(own_system or row.get("system") or "", row["tools"]):
        tally.notes[
            "rows whose system prompt lists their tools, so that the chat template does not list them again"
        ] += 1
        row["tools"] = None
