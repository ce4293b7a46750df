"""Let the tuned model answer a held-out request."""

from typing import Any

import torch

from gemma4_ft.encode.store import tree_of
from gemma4_ft.encode.tokenizer import Tokenizer
from gemma4_ft.format.control import STOPS, TURN, spell
from gemma4_ft.train.data import Trees


def sample(model: Any, tokenizer: Tokenizer, held_out: Trees) -> str:
    step, ids, _ = next(tree_of(held_out.table.with_format("arrow")[0]).sequences())
    prompt = torch.tensor(ids[: step.prompt], dtype=torch.long, device=model.device)[None]
    output = model.eval().generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=2 * (step.length - step.prompt) + 32,
        eos_token_id=[tokenizer.control_ids[stop] for stop in STOPS],
        do_sample=False,
        use_cache=True,
    )
    request = tokenizer.decode(ids[: step.prompt].tolist())
    return "\n".join(
        [
            f"Held-out request:\n{spell(request[max(request.rfind(f'{TURN}user'), 0) :]).strip()}",
            f"Tuned model:\n{spell(tokenizer.decode(output[0, step.prompt :].tolist()))}",
            f"Expected:\n{spell(tokenizer.decode(ids[step.prompt :].tolist()))}",
        ]
    )
