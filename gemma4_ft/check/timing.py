"""One timed training run for each side, through its real trainer, on the same model with the same adapters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer
from trl.chat_template_utils import get_training_chat_template

from gemma4_ft.check.meters import clock, compiled_graphs, peak_memory, release_memory
from gemma4_ft.encode import store
from gemma4_ft.encode.tree import MASKED, Tree, build_tree
from gemma4_ft.findings import Notes
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.device import Device
from gemma4_ft.model.structure import base_model
from gemma4_ft.pipeline.job import Job
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.recipe.trees import Trees
from gemma4_ft.train.batching import tree_loader
from gemma4_ft.train.trainer import Gemma4Trainer

Row = dict[str, list[int]]


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median of the optimizer steps after the first, which warms up."""
    start_up: float
    """From the trainer's constructor to the end of the first optimizer step."""
    peak: int
    losses: list[float]
    compiled_later: int
    """Graphs that were compiled after the first optimizer step."""


class _Stopwatch(TrainerCallback):
    def __init__(self, device: Device) -> None:
        self.device, self.marks = device, [clock(device)]
        self.graphs: list[int] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.marks.append(clock(self.device))
        self.graphs.append(compiled_graphs())

    def run(self, trainer: Any) -> Timing:
        trainer.add_callback(self)
        trainer.remove_callback(PrinterCallback)
        with peak_memory(self.device) as peak:
            trainer.train()
        first, *rest = np.diff(self.marks).tolist()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return Timing(median(rest), first, peak.bytes, losses, self.graphs[-1] - self.graphs[0])


def device_of(model: Any) -> Device:
    return Device.of(base_model(model).lm_head.weight.device)


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory()


def with_adapters(model: Any) -> Any:
    return add_adapters(model, LoraConfig(r=16, lora_alpha=32))


def arguments(device: Device, optimizer_steps: int, **settings: Any) -> SFTConfig:
    settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    return SFTConfig(_scratch().name, max_steps=optimizer_steps, learning_rate=1e-5, use_cpu=device.is_cpu, **settings)


def trees_of(
    rows: Sequence[Any], checkpoint: Path, vocabulary: int, options: FormatOptions | None = None
) -> list[Tree]:
    job, trees = Job(checkpoint, options), []
    for row in rows:
        job.render(prepared := job.check(row, Notes()), Notes())
        tree = build_tree(prepared.steps)
        trees.append(replace(tree, ids=tree.ids % vocabulary))
    return trees


def rows_per_step(trees: Sequence[Tree]) -> list[Row]:
    return [
        {"input_ids": ids.tolist(), "labels": np.where(trained, ids, MASKED).tolist()}
        for tree in trees
        for _, ids, trained in tree.sequences()
    ]


def rows_per_conversation(rows: Sequence[Any], tokenizer: Any, vocabulary: int) -> list[Row]:
    """What `assistant_only_loss` makes of each conversation: TRL's training template and its mask."""
    settings = {"chat_template": get_training_chat_template(tokenizer), "return_assistant_tokens_mask": True}
    encoded = [tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), **settings) for row in rows]
    pairs = [(np.array(row["input_ids"]) % vocabulary, row["assistant_masks"]) for row in encoded]
    return [{"input_ids": ids.tolist(), "labels": np.where(mask, ids, MASKED).tolist()} for ids, mask in pairs]


@contextmanager
def restored(model: Any) -> Iterator[None]:
    """Undo what a trainer does to the model, so that the next one starts alike."""
    patched = [(module, vars(module).get("forward")) for module in (model, model.get_base_model())]
    adapters = [(weight, weight.detach().clone()) for weight in model.parameters() if weight.requires_grad]
    try:
        yield
    finally:
        for module, forward in patched:
            for name in ("forward", "_original_forward", "_is_accelerate_prepared"):
                vars(module).pop(name, None)
            if forward:
                module.forward = forward
        for weight, before in adapters:
            weight.data, weight.grad = before, None
        model.gradient_checkpointing_disable()
        release_memory()


def time_ours(
    model: Any, tokenizer: Any, batches: Sequence[Sequence[Tree]], memory: MemoryOptions | None = None, **settings: Any
) -> tuple[Timing, Gemma4Trainer]:
    """`batches` holds the conversations of each optimizer step."""

    class InOrder(Gemma4Trainer):
        def get_train_dataloader(self) -> Any:
            ends = np.cumsum([len(each) for each in batches]).tolist()
            rows = [list(range(end - len(each), end)) for end, each in zip(ends, batches, strict=True)]
            return tree_loader(self.train_dataset, rows)

        def _say(self, text: str) -> None:
            pass

    data = _as_data([tree for each in batches for tree in each])
    with restored(model):
        stopwatch = _Stopwatch(device_of(model))
        trainer = InOrder(
            model,
            arguments(device_of(model), len(batches), bf16=False),
            train_dataset=data,
            processing_class=tokenizer,
            memory=memory,
            **settings,
        )
        return stopwatch.run(trainer), trainer


def time_trl(
    model: Any,
    tokenizer: Any,
    batches: Sequence[Sequence[Any]],
    batch: int,
    checkpointing: int,
    collate: Callable[[list[Any]], Any] | None = None,
    **settings: Any,
) -> Timing:
    """Each optimizer step takes its rows `batch` at a time. Every `checkpointing`-th layer is recomputed, or none."""

    class InOrder(SFTTrainer):
        def get_batch_samples(self, _: Any, __: int, device: Any) -> Any:
            rows = sorted(batches[self.state.global_step], key=lambda row: len(row["input_ids"]))
            micro_batches = [
                (collate or self.data_collator)(rows[start : start + batch]) for start in range(0, len(rows), batch)
            ]
            self.args.gradient_accumulation_steps = len(micro_batches)  # or transformers 5.17 would wait for more
            return micro_batches, self._get_num_items_in_batch(micro_batches, device)

        def _send_telemetry(self) -> None:
            pass

    # An epoch is one optimizer step, with room for more batches than any real one has.
    most = max(len(each) for each in batches) + 1
    args = arguments(
        device_of(model),
        len(batches),
        bf16=device_of(model).has_bf16,
        max_length=None,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=most,
        gradient_checkpointing=bool(checkpointing),
        gradient_checkpointing_kwargs={"every_n_layers": checkpointing, "use_reentrant": False}
        if checkpointing > 1
        else None,
        dataset_kwargs={"skip_prepare_dataset": True},
        **settings,
    )
    data = Dataset.from_list([{"input_ids": [0], "labels": [0]}] * most * batch)
    with restored(model):
        stopwatch = _Stopwatch(device_of(model))
        return stopwatch.run(InOrder(model, args, train_dataset=data, processing_class=tokenizer))


def _as_data(trees: Sequence[Tree]) -> Any:
    folder = Path(mkdtemp(dir=_scratch().name)) / "trees"
    writer = store.TableWriter(folder, "tree")
    for number, tree in enumerate(trees):
        writer.write(store.tree_rows(number, tree))
    writer.close()
    return [Trees("benchmark", Dataset.from_file(str(folder / store.TREE_FILE)), 1.0, {}, "")]
