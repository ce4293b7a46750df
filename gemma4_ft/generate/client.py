"""Ask an OpenAI-compatible server for steps."""

import json
import os
from dataclasses import replace
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from gemma4_ft.conversation import Call, Conversation, Json, Message, Model, User
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.format import control as c
from gemma4_ft.format.adjust import as_string
from gemma4_ft.format.clean import clean_record
from gemma4_ft.format.structures import write_call
from gemma4_ft.generate.replies import Reply, read_reply

API_KEY = "GEMMA4_FT_API_KEY"
_TIMEOUT = 1800
_ONE_REQUEST = (400, 413, 422, 500)  # a prompt beyond the context, or output that the server's parser gave up on


class _Refused(Gemma4Error):
    pass


class Server:
    """`thinking` is the default that the server should have. Only steps that differ from it say so in their request."""

    def __init__(self, url: str, thinking: bool) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError(f"{url} is not a URL. Give one such as http://127.0.0.1:8080.")
        self.url, self.thinking = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1"), thinking

    def only_model(self) -> str:
        try:
            names = [entry["id"] for entry in self._ask("models")["data"] or ()]
        except (KeyError, TypeError) as error:
            raise self._foreign() from error
        if len(names) != 1:
            raise UsageError(f"The server has the models {', '.join(names) or '(none)'}. Name one with --served-model.")
        return names[0]

    def reply(self, model: str, before: Conversation, thinking: bool, limit: int) -> Reply:
        request = {"model": model, **request_body(before), "temperature": 0, "max_tokens": limit}
        if thinking != self.thinking:
            request["chat_template_kwargs"] = {"enable_thinking": thinking}
        try:
            return _reply(self._ask("chat/completions", request), thinking)
        except _Refused as error:
            return Reply("", False, None, [], failure=str(error))
        except (AttributeError, LookupError, TypeError) as error:
            raise self._foreign() from error

    def _ask(self, path: str, body: Json = None) -> Json:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = Request(f"{self.url}/v1/{path}", data, {"Content-Type": "application/json"})
            if key := os.environ.get(API_KEY):
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            with urlopen(request, timeout=_TIMEOUT) as response:
                return json.load(response)
        except HTTPError as error:
            said = f"The server answered {error.code}: {error.read(300).decode(errors='replace').strip()}"
            if error.code in _ONE_REQUEST:
                raise _Refused(said) from error
            remedy = f"Put its key in {API_KEY}." if error.code in (401, 403) else "Check the URL and --served-model."
            raise Gemma4Error(f"{said}\n{remedy}") from error
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise Gemma4Error(f"{self.url} does not answer ({reason}). Start the server, or check the URL.") from error
        except ValueError as error:
            raise self._foreign() from error

    def _foreign(self) -> Gemma4Error:
        return Gemma4Error(f"{self.url} does not answer as an OpenAI-compatible server does. Check the URL.")


def request_body(conversation: Conversation) -> dict[str, Json]:
    """The messages and tools that a careful client sends: arguments and results as strings, and its thoughts back."""
    last_user = max((n for n, message in enumerate(conversation.messages) if isinstance(message, User)), default=0)
    messages = [_as_sent(message, n < last_user) for n, message in enumerate(conversation.messages)]
    body = clean_record(Conversation(messages, conversation.tools))
    for message in body["messages"]:
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]  # llama.cpp reads the one, vLLM and Ollama the other
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return body


def _as_sent(message: Message, past: bool) -> Message:
    if not isinstance(message, Model):
        return replace(message, trained=True)
    text = f"{message.summary.strip() * past}\n\n{message.text.strip()}".strip()
    results = [replace(result, value=as_string(result.value)) for result in message.results]
    return Model(text, message.thought.strip(), message.calls, results)


def _reply(response: Json, thinking: bool) -> Reply:
    """Write the server's message back as the model wrote it. What the server could not parse is left in its content."""
    choice = response["choices"][0]
    message, stopped = choice["message"], choice["finish_reason"] != "length"
    thought = message.get("reasoning_content") or message.get("reasoning") or ""
    content, calls = message.get("content") or "", [_call(call["function"]) for call in message.get("tool_calls") or ()]
    marked = f"{c.THOUGHT_OPEN}{c.mark(thought.strip())}\n{c.CHANNEL_END}" if thought.strip() else ""
    marked += c.mark(content) + "".join(calls) + (c.RESULT if calls else c.TURN_END) * stopped
    reply = read_reply(marked, thinking, thought_opened=False)
    if c.CALL in c.mark(thought + content):
        reply = replace(reply, step=None, calls=None)  # however well formed, the client got no call
    return replace(reply, prompt_tokens=(response.get("usage") or {}).get("prompt_tokens"))


def _call(function: Json) -> str:
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return write_call(Call(function["name"], arguments))
    return f"{c.CALL}call:{function['name']} {function['arguments']}"
