"""The items of OpenAI's Responses API, other than its plain messages."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import first
from gemma4_ft.read.dialects.parts import read_result
from gemma4_ft.read.draft import HIDDEN_THOUGHT, UNSUPPORTED_CONTENT, Draft

_ITEMS = frozenset(
    {"reasoning", "additional_tools", "mcp_list_tools", "item_reference", "program", "compaction"}
    | {"mcp_approval_request", "mcp_approval_response"}
)


def is_item(message: dict[str, Json]) -> bool:
    kind = message.get("type")
    if not isinstance(kind, str) or (message.get("role") and kind != "additional_tools") or message.get("from"):
        return False
    return kind in _ITEMS or kind.endswith(("_call", "_output"))


def read_item(item: dict[str, Json], draft: Draft) -> None:
    draft.next_message()
    kind, key = item["type"], item.get("call_id") or item.get("id")
    if item.get("tools"):
        draft.tools.append(item["tools"])
    if kind == "reasoning":
        _reasoning(item, draft)
    elif kind == "function_call":
        draft.call(item.get("name"), item.get("arguments"), key)
    elif kind == "custom_tool_call":
        draft.call(item.get("name"), {"input": item.get("input")}, key)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        read_result(item.get("output"), key, None, draft)
    elif kind == "mcp_call" and (output := first(item, ("output", "error"))) is not None:
        draft.call(item.get("name"), item.get("arguments"), key)
        draft.result(output, key)
    elif kind == "code_interpreter_call" and item.get("outputs"):
        draft.call("code_interpreter", {"code": item.get("code")}, key)
        draft.result(item["outputs"], key)
    elif kind in ("tool_search_call", "tool_search_output"):
        draft.notes.counts["tool search items replaced by declarations"] += 1
    elif kind not in ("additional_tools", "mcp_list_tools"):
        draft.fault(
            UNSUPPORTED_CONTENT,
            f"is a {kind:.40} item, whose work was done at the vendor. The model would learn to make up its outcome",
        )


def _reasoning(item: dict[str, Json], draft: Draft) -> None:
    """The thought itself where the log has it, else its summary."""
    parts = first(item, ("content", "summary"))
    if parts is None:
        draft.fault(HIDDEN_THOUGHT, "is a thought that its vendor withheld")
        return
    for part in parts if isinstance(parts, list) else [parts]:
        draft.think(part.get("text") if isinstance(part, dict) else part)
