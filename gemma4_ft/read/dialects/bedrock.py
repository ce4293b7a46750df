"""The content blocks of Amazon Bedrock's Converse API. Like Gemini's parts, each is known by its one key."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import folded
from gemma4_ft.read.draft import HIDDEN_THOUGHT, TEXT, UNSUPPORTED_CONTENT, Draft, Role
from gemma4_ft.read.fields import Fields
from gemma4_ft.read.media import media_from
from gemma4_ft.read.values import as_text, describe


def read_block(role: Role, block: Fields, draft: Draft) -> bool:
    """Whether the block is one that only Bedrock has."""
    if call := block.take("tool_use"):
        draft.calls([call])
    elif isinstance(block.get("tool_result"), dict):
        _result(draft.open(block.pop("tool_result"), "part"), draft)
    elif reasoning := block.take("reasoning_content"):
        if (thought := folded(folded(reasoning).get("reasoning_text")).get("text")) is None:
            draft.fault(HIDDEN_THOUGHT, "has a thought that its vendor encrypted")
        draft.think(thought or "")
    elif "text" in folded(folded(block.get("guard_content")).get("text")):
        draft.say(role, as_text(block.pop("guard_content")["text"]["text"]))
    elif cited := block.take("citations_content"):
        draft.say(role, _joined(cited))
    elif not block.take("cache_point"):
        return False
    draft.saw("Bedrock")
    return True


def cited_text(block: Json) -> Json:
    """A block with citations as a plain text block. Any other comes back as it is."""
    if isinstance(block, dict) and block.get("citationsContent"):
        return {"text": _joined(block["citationsContent"])}
    return block


def media_source(source: dict[str, Json]) -> Json:
    """In JSON, `bytes` holds base64."""
    if isinstance(source.get("bytes"), str):
        return {"data": source["bytes"]}
    return source.get("s3Location", source)


def _joined(cited: Json) -> str:
    pieces = folded(cited).get("content")
    return "".join(as_text(folded(piece).get("text", "")) for piece in (pieces if isinstance(pieces, list) else ()))


def _result(result: Fields, draft: Draft) -> None:
    key, content = result.take("tool_use_id"), result.take("content") or []
    blocks = [folded(block) for block in (content if isinstance(content, list) else [{"text": content}])]
    if len(blocks) == 1 and "json" in blocks[0]:
        draft.result(blocks[0]["json"], key)
        return
    draft.result(TEXT, key)
    for block in blocks:
        if "text" in block or "json" in block:
            draft.say("tool", as_text(block.get("text", block.get("json"))))
        elif source := folded(folded(block.get("image")).get("source")):
            draft.say("tool", media_from("image", media_source(source)))
        else:
            draft.fault(UNSUPPORTED_CONTENT, f"has a result that is {describe(block)}, which Gemma 4 cannot hold")
