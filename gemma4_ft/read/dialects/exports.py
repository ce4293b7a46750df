"""What chat products export: a tree of messages in ChatGPT and Open WebUI, and lists with attachments in Claude."""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.columns import folded
from gemma4_ft.read.draft import BAD_MESSAGE, Draft
from gemma4_ft.read.fields import Columns


def open_export(record: Columns, draft: Draft) -> bool:
    """Give an exported chat a list of `messages`. Returns whether the record is one."""
    messages: Json
    if isinstance(record.get("mapping"), dict) and all("children" in folded(n) for n in record["mapping"].values()):
        nodes = _shown_branch(record.pop("mapping"), record.take("current_node"), "parent", draft)
        messages = [_chatgpt_message(node["message"]) for node in nodes if isinstance(node.get("message"), dict)]
        record["messages"], record.mapped["messages"] = [each for each in messages if each], "mapping"
    elif isinstance(record.get("chat"), dict) and "messages" in record["chat"]:
        chat = record.pop("chat")
        history, messages = folded(chat.get("history")), chat["messages"]
        if isinstance(history.get("messages"), dict) and history["messages"]:
            messages = _shown_branch(history["messages"], history.get("current_id"), "parentId", draft)
        record["messages"], record.mapped["messages"] = messages, "chat"
        record.setdefault("system", chat.get("system") or folded(chat.get("params")).get("system"))
    elif isinstance(record.get("chat_messages"), list):
        record["chat_messages"] = list(map(_claude_message, record["chat_messages"]))
    else:
        return False
    draft.dialect = "chat export"
    record.find_parts()
    return True


def _shown_branch(nodes: dict[str, Json], last: Json, parent_key: str, draft: Draft) -> list[dict[str, Json]]:
    """The path from the root to the message that the user saw last. Other branches were edited or regenerated."""
    branch: list[dict[str, Json]] = []
    key = last or next(reversed(nodes), None)
    while key is not None and len(branch) < len(nodes):
        if not isinstance(node := nodes.get(str(key)), dict):
            raise RecordStopped(BAD_MESSAGE, f"The export refers to the message {key!r:.60}, which it does not have.")
        branch.append(node)
        key = node.get(parent_key)
    draft.notes.counts["messages on abandoned branches left out"] += len(nodes) - len(branch)
    return branch[::-1]


def _chatgpt_message(given: dict[str, Json]) -> dict[str, Json] | None:
    message = dict(given)
    message.pop("weight", None)  # It says whether the message is shown, and is no training weight.
    content = folded(message.pop("content", None))
    kind = content.get("content_type")
    if kind == "reasoning_recap":  # "Thought for 4 seconds"
        return None
    if kind == "thoughts" and isinstance(thoughts := content.get("thoughts"), list):
        message["reasoning"] = "\n\n".join(str(folded(thought).get("content", "")) for thought in thoughts)
    elif kind == "user_editable_context":
        texts = [content.get("user_profile"), content.get("user_instructions")]
        return {"role": "system", "content": [text for text in texts if text]}
    else:
        message["content"] = content.get("parts", content.get("text", content.get("result")))
        is_hidden = folded(message.get("author")).get("role") != "tool" and message.get("end_turn") is not False
        if message["content"] in (None, [], [""], "") and (is_hidden or kind == "model_editable_context"):
            return None
    return message


def _claude_message(given: Json) -> Json:
    """`text` is a flattened copy of `content`, and an attachment's text stands before the question."""
    if not isinstance(given, dict):
        return given
    message = dict(given)
    text = message.pop("text", None)
    content = message.get("content") or text
    attachments = message.get("attachments")
    if isinstance(attachments, list) and all(folded(each).get("extracted_content") for each in attachments):
        texts = [folded(each)["extracted_content"] for each in message.pop("attachments")]
        content = [*texts, content]
        if isinstance(files := message.get("files"), list) and len(files) <= len(texts):  # the same, by name
            message.pop("files", None)
    return message | {"content": content}
