"""Models at the published widths, with random weights. Nothing is downloaded."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.initialization import no_init_weights

from gemma4_ft.conversation import Json
from gemma4_ft.model.sizes import SIZES, VOCABULARY


@dataclass(frozen=True)
class Shape:
    """`layers` cuts the depth. The vocabulary is then cut alike, so that the head keeps its share of the work.

    `narrow` divides the widths, for a trial on a small machine.
    """

    size: str
    layers: int | None = None
    narrow: int = 1

    def __str__(self) -> str:
        depth = f", {self.layers} of {self.full_depth} layers" if self.layers else ""
        return self.size + depth + (f", 1/{self.narrow} width" if self.narrow > 1 else "")

    @property
    def full_depth(self) -> int:
        return int(SIZES[self.size]["num_hidden_layers"])

    @property
    def vocabulary(self) -> int:
        return VOCABULARY * (self.layers or self.full_depth) // self.full_depth // self.narrow // 128 * 128

    @property
    def model_type(self) -> str:
        return "gemma4_unified" if self.size == "12B" else "gemma4"

    def text_config(self) -> dict[str, Json]:
        text, is_small = dict(SIZES[self.size]), self.size.startswith("E")
        full, period = self.full_depth, 5 if self.size == "E2B" else 6  # every period-th layer is global
        layers = self.layers or full
        shared = round(text["num_kv_shared_layers"] * layers / full)
        text.update(
            num_hidden_layers=layers,
            num_kv_shared_layers=shared,
            layer_types=[
                "sliding_attention" if (part - 1 - n) % period else "full_attention"
                for part in (layers - shared, shared)
                for n in range(part)
            ],
            head_dim=256,
            global_head_dim=512,
            vocab_size=self.vocabulary,
            vocab_size_per_layer_input=self.vocabulary,
            final_logit_softcapping=30.0,
            use_double_wide_mlp=self.size == "E2B",
            attention_k_eq_v=not is_small,
            use_bidirectional_attention=None if is_small else "vision",
        )
        if self.size == "26B-A4B":
            text.update(enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704)
        if self.narrow > 1:
            for name in text.keys() & {"hidden_size", "intermediate_size", "moe_intermediate_size"}:
                text[name] = max(text[name] // self.narrow // 64, 1) * 64
            text["hidden_size_per_layer_input"] = min(text["hidden_size_per_layer_input"], 64)
            text.update(head_dim=max(256 // self.narrow, 16), global_head_dim=max(512 // self.narrow, 32))
        return text

    def config(self) -> Any:
        return AutoConfig.for_model(
            self.model_type, text_config=self.text_config(), vision_config=None, audio_config=None
        )

    def model(self, dtype: torch.dtype = torch.bfloat16, device: torch.device | str = "cpu") -> Any:
        return random_model(self.config(), dtype, device)


def random_model(config: Any, dtype: torch.dtype, device: torch.device | str = "cpu") -> Any:
    """Matrices repeat one block of random numbers, since drawing billions would take minutes."""
    with no_init_weights(), torch.device(device):
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.tie_weights()
    block = (torch.randn(16_777_259, generator=torch.Generator().manual_seed(0)) * 0.02).to(device, dtype)
    for number, (name, weight) in enumerate(model.requires_grad_(False).named_parameters()):
        if "embed_tokens_per_layer" in name:  # rows that overlap in memory: the table is only ever looked up
            weight.data = block.as_strided(weight.shape, (61, 1))
        elif weight.ndim > 1:
            for part in weight.view(-1).split(len(block) - 100_003 * (number % 97 + 1)):
                part.copy_(block[-len(part) :])
        elif name.endswith("bias"):
            weight.zero_()
        elif "q_norm" in name:
            weight.fill_(0.1)  # Gemma 4 does not scale attention scores, so ones would saturate the softmax
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.reset_parameters()
    return model
