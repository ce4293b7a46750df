"""The items of OpenAI's Responses API, other than its plain messages."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.dialects.parts import read_result
from gemma4_ft.read.draft import HIDDEN_THOUGHT, UNSUPPORTED_CONTENT, Draft
from gemma4_ft.read.endings import check_ending
from gemma4_ft.read.fields import Fields

_ITEMS = frozenset(
    {"reasoning", "additional_tools", "mcp_list_tools", "item_reference", "program", "compaction"}
    | {"mcp_approval_request", "mcp_approval_response"}
)


def is_item(message: dict[str, Json]) -> bool:
    kind = message.get("type")
    if not isinstance(kind, str) or (message.get("role") and kind != "additional_tools") or message.get("from"):
        return False
    return kind in _ITEMS or kind.endswith(("_call", "_output"))


def read_item(item: Fields, draft: Draft) -> None:
    draft.saw("Responses")
    kind, key = item.pop("type"), item.take("call_id", "id")
    if tools := item.take("tools"):
        draft.tools.append(tools)
    if kind == "reasoning":
        _reasoning(item, draft)
    elif kind == "function_call":
        check_ending(item, f"Message {draft.number}")
        draft.call(item.take("name"), item.take("arguments"), key)
    elif kind == "custom_tool_call":
        draft.call(item.take("name"), {"input": item.pop("input", None)}, key)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        read_result(item.pop("output", None), key, None, draft)
    elif kind == "mcp_call" and (output := item.take("output", "error")) is not None:
        draft.call(item.take("name"), item.take("arguments"), key)
        draft.result(output, key)
    elif kind == "code_interpreter_call" and item.get("outputs"):
        draft.call("code_interpreter", {"code": item.pop("code", None)}, key)
        draft.result(item.pop("outputs"), key)
    elif kind in ("tool_search_call", "tool_search_output"):
        item.discard("arguments")
        draft.notes.counts["tool search items replaced by declarations"] += 1
    elif kind not in ("additional_tools", "mcp_list_tools"):
        item.clear()
        draft.fault(
            UNSUPPORTED_CONTENT,
            f"is a {kind:.40} item, whose work was done at the vendor. The model would learn to make up its outcome",
        )


def _reasoning(item: Fields, draft: Draft) -> None:
    """The thought itself where the log has it, else its summary."""
    parts = item.take("content", "summary")
    item.discard("summary")
    if parts is None:
        draft.fault(HIDDEN_THOUGHT, "is a thought that its vendor withheld")
        return
    for part in parts if isinstance(parts, list) else [parts]:
        draft.think(part.get("text") if isinstance(part, dict) else part)
