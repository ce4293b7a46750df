"""Let the tuned model answer a held-out request."""

import re
from typing import Any

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.attention.sdpa import without_cudnn
from gemma4_ft.format.control import AUDIO, IMAGE, STOPS, TURN, spell
from gemma4_ft.model.processor import Processor
from gemma4_ft.recipe.trees import Trees


def sample(model: Any, checkpoint: Checkpoint, held_out: Trees) -> str:
    tree, tokenizer = held_out.tree(0), checkpoint.tokenizer
    steps = zip(tree.sequences(), tree.step_media(), strict=True)
    step, ids, media = next((step, ids, media) for (step, ids, _), media in steps if step.weight)
    prompt = Processor(checkpoint).prompt(ids[: step.prompt], media)
    with without_cudnn():
        output = model.eval().generate(
            **{name: tensor.to(model.device) for name, tensor in prompt.items()},
            max_new_tokens=2 * (step.length - step.prompt) + 32,
            eos_token_id=[tokenizer.control_ids[stop] for stop in STOPS],
            do_sample=False,
            use_cache=True,
        )
    request = re.sub(f"[{IMAGE}{AUDIO}]+", "…", tokenizer.decode(ids[: step.prompt].tolist()))
    last_turn = request[max(request.rfind(f"{TURN}user"), 0) :]
    return "\n".join(
        [
            f"Held-out request:\n{spell(last_turn).strip()}",
            f"Tuned model:\n{spell(tokenizer.decode(output[0, step.prompt :].tolist()))}",
            f"Expected:\n{spell(tokenizer.decode(ids[step.prompt :].tolist()))}",
        ]
    )
