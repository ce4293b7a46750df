"""How to start each server so that its prompts are those of training, and what is left to its clients."""

import json
import shlex
from collections.abc import Iterator

from gemma4_ft.conversation import Json
from gemma4_ft.model.served import Served

MODEL_FILE, PROJECTOR_FILE, TEMPLATE_FILE = "model.gguf", "mmproj.gguf", "chat_template.jinja"
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_SAMPLING = ("temperature", "top_k", "top_p")


def vllm_command(served: Served, name: str) -> str:
    return _command("vllm serve .", f"--served-model-name {name}", *_vllm_flags(served))


def vllm_adapter_command(served: Served, name: str, base: str) -> str:
    config = _adapter_config(served)
    revision = served.checkpoint.revision
    rank = max([config["r"], *config["rank_pattern"].values()])
    return _command(
        f"vllm serve {shlex.quote(base)}" + (f" --revision {revision}" if revision else ""),
        f"--enable-lora --lora-modules {name}=RUN/adapter",
        f"--max-lora-rank {next((size for size in _VLLM_RANKS if size >= rank), rank)}",
        f"--chat-template {TEMPLATE_FILE}",
        *_vllm_flags(served),
    )


def adapter_obstacle(served: Served) -> str | None:
    """Why the adapter must not be served without merging."""
    if served.adapter is None:
        return None
    config = _adapter_config(served)
    if config.get("target_parameters"):
        return "vLLM can ignore adapters on experts without a word"
    if config.get("use_dora"):
        return "vLLM has no DoRA"
    if config["rank_pattern"] or config["alpha_pattern"]:
        return "vLLM gives every module the same scale, and this adapter has several"
    return None


def llama_command(served: Served, name: str, projector: bool) -> str:
    mmproj = f" --mmproj {PROJECTOR_FILE}" if projector else ""
    return _command(
        f"llama-server --model {MODEL_FILE}{mmproj} --alias {name}",
        f"--jinja --reasoning {'on' if served.thinking else 'off'}",
        f"--chat-template-kwargs {_json({'preserve_thinking': served.options.preserve_thinking})}",
    )


def modelfile(served: Served) -> str:
    """Ollama ignores the template. Its two renderers differ in the empty channel, not in the model's size."""
    lines = [
        f"FROM ./{MODEL_FILE}",
        f"RENDERER {'gemma4-large' if served.style(thinking=False).empty_thought else 'gemma4-small'}",
        f"PARSER {'gemma4' if served.thinking else 'gemma4-no-thinking'}",
        *(f"PARAMETER stop {stop}" for stop in ("<turn|>", "<|tool_response>")),
        "PARAMETER repeat_penalty 1",
    ]
    if (path := served.checkpoint.folder / "generation_config.json").exists():
        settings = json.loads(path.read_bytes())
        lines += [f"PARAMETER {name} {float(settings[name]):g}" for name in _SAMPLING if name in settings]
    if system := _ollama_system(served):
        lines.append(f'SYSTEM """{system}"""')
    return "\n".join(lines) + "\n"


def client_duties(served: Served) -> Iterator[str]:
    """What no template or flag can do."""
    options = served.options
    if names := served.differing_options:
        yield f"The training sources differ in {', '.join(names)}. The export follows the one that the model saw most."
    if any(each.tools for each in served.formats):
        yield "Training declared the tools of a file. Clients must send the same declarations, in the same order."
    if served.thinking:
        yield "Clients must send each thought back with its call, as `reasoning_content` or `reasoning`."
    if options.call_text == "drop":
        yield "Training dropped text that came with a call. Clients must send such messages back with empty content."
    if options.results == "objects":
        yield "Training wrote tool results as objects, but OpenAI-style servers pass strings, so their prompts differ."
    if options.image_tokens:
        yield (
            f"Training gave an image up to {options.image_tokens} tokens. Set the server's budget to that:"
            " `--image-max-tokens` in llama.cpp, `max_soft_tokens` in the processor's settings for vLLM."
        )
    if options.transcribe:
        yield "Training used Gemma 4's fixed speech prompt. Clients must send it to the letter."
    if options.empty_thought == "every-turn":
        yield "Training kept the empty thought channel in earlier turns. Servers put it in the last turn only."


def ollama_differences(served: Served) -> Iterator[str]:
    yield (
        "Ollama drops tool parameters that are named like schema keywords (such as `type` or `description`), sorts keys"
        " with case, and writes 1.0 as 1. Such prompts differ from training."
    )
    if served.thinking:
        yield "After a tool result Ollama 0.24 does not open the thought as the template does, so the model has to."
    if served.checkpoint.config.get("vision_config"):
        yield f"The Modelfile is for text only: Ollama 0.24 takes no separate projector such as {PROJECTOR_FILE}."
    if served.options.preserve_thinking:
        yield "Ollama has no `preserve_thinking`, so it drops earlier thoughts that training kept."
    if served.options.system:
        which = "with a system message of its own" if _ollama_system(served) else "to Ollama"
        yield f"A request {which} must start its system message with the run's system text and a blank line."


def _ollama_system(served: Served) -> str:
    """A Modelfile cannot escape quotes."""
    text = (served.options.system or "").strip()
    return "" if '"' in text else text


def _vllm_flags(served: Served) -> list[str]:
    switches = {"enable_thinking": served.thinking, "preserve_thinking": served.options.preserve_thinking}
    return [
        "--chat-template-content-format string",
        f"--default-chat-template-kwargs {_json(switches)}",
        "--enable-auto-tool-choice --tool-call-parser gemma4 --reasoning-parser gemma4",
    ]


def _adapter_config(served: Served) -> dict[str, Json]:
    assert served.adapter is not None
    return json.loads((served.adapter / "adapter_config.json").read_bytes())


def _json(value: dict[str, bool]) -> str:
    return shlex.quote(json.dumps(value))


def _command(*lines: str) -> str:
    return " \\\n  ".join(lines)
