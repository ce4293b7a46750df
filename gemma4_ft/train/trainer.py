"""TRL's `SFTTrainer` on prefix trees. Callbacks, schedulers, loggers and checkpoints work as they do there."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import AutoTokenizer
from transformers.trainer_utils import EvalLoopOutput
from trl import SFTConfig

from gemma4_ft.engine.memory import MemoryPlan
from gemma4_ft.engine.setup import capacity, make_engine, make_layout
from gemma4_ft.engine.tower_memory import MediaFootprint
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.model.placement import place
from gemma4_ft.model.processor import Processor
from gemma4_ft.model.structure import base_model
from gemma4_ft.read import ReadOptions
from gemma4_ft.recipe.data import Trees, join, load_trees, longest_step
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.recipe.source import Source
from gemma4_ft.recipe.stored_media import longest_media
from gemma4_ft.report.findings import print_summary
from gemma4_ft.train.arguments import for_tree_training
from gemma4_ft.train.batching import Batches, plan_loader
from gemma4_ft.train.ranks import launch_id
from gemma4_ft.train.saving import AdapterSaving
from gemma4_ft.train.script import checkpoint_of, is_named, load_named, with_adapters


class Gemma4Trainer(AdapterSaving):
    """Train a LoRA adapter on every step of each conversation, in the context that a server gives it.

    `model` is a name, a folder, or a loaded `...ForConditionalGeneration` model, with or without PEFT. A dataset is
    anything that `convert_data` reads, converted data, or a list of `Source`. `batch_size` counts the conversations of
    an optimizer step over all processes, and by default is what `args` would give. Other arguments go to `SFTTrainer`.
    """

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        *,
        train_dataset: Any,
        eval_dataset: Any = None,
        processing_class: Any = None,
        peft_config: LoraConfig | None = None,
        format: FormatOptions | None = None,
        reading: ReadOptions | None = None,
        batch_size: int | None = None,
        memory: MemoryOptions | MemoryPlan | None = None,
        compile: bool | None = None,
        **settings: Any,
    ) -> None:
        for name in ("data_collator", "formatting_func", "compute_loss_func", "compute_metrics", "quantization_config"):
            if settings.pop(name, None) is not None:
                raise UsageError(f"Gemma4Trainer takes no {name}: it renders, batches and scores the data itself.")
        args = args or SFTConfig("runs/gemma4-ft", learning_rate=2e-4, bf16=False)
        per_process = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self.batch_size = batch_size or per_process * args.world_size
        args = for_tree_training(args)
        self._defaults, self._scratch = (format or FormatOptions(), reading or ReadOptions()), TemporaryDirectory()
        if not is_named(model):
            model = with_adapters(model, peft_config, args.seed)
        self.checkpoint = checkpoint_of(model, processing_class, self._scratch.name)
        self._processor = Processor(self.checkpoint)

        train_table, self._weights = join(self._trees(train_dataset))
        eval_table = None if eval_dataset is None else self._eval_table(eval_dataset)
        held_out = eval_table.values() if isinstance(eval_table, dict) else [eval_table]
        tables = [table for table in (train_table, *held_out) if table is not None]
        media = longest_media(tables)
        if is_named(model):
            model = load_named(model, args, peft_config, media)
        self.sharded = isinstance(base_model(model), FSDPModule)
        if not self.sharded:
            place(model, args.device)

        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        super().__init__(
            model,
            args,
            data_collator=list,
            train_dataset=train_table,
            eval_dataset=eval_table,
            processing_class=tokenizer or AutoTokenizer.from_pretrained(self.checkpoint.folder),
            **settings,
        )
        if self.sharded:
            # FSDP2 has the frozen weights and `training_step` sums the adapters' gradients, so DDP must stay out.
            self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)

        footprint = MediaFootprint(model, args.device.type, media=media, shards=args.world_size if self.sharded else 1)
        if not isinstance(memory, MemoryPlan):
            options = memory or MemoryOptions()
            in_use = footprint.weight_bytes + 4 * footprint.trainable if args.device.type != "cpu" else 0
            memory = footprint.plan(capacity(options, args.device, in_use), longest_step(tables), options)
        self.memory_plan = memory
        self.layout = make_layout(footprint, self.memory_plan, args.process_index, args.world_size, self.sharded)
        self.engine = make_engine(footprint, self.memory_plan, args.device, compile)
        self._planner = ThreadPoolExecutor(1, "gemma4-ft-planner")
        self._ahead: tuple[Iterator[Any], Future[Any]] | None = None
        self._since_log: Counter[str] = Counter()
        self._clock = time.perf_counter()

    def get_train_dataloader(self) -> Any:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        batches: Batches = Batches(self._weights, self.batch_size, seed, lambda: self.state.global_step // len(batches))
        self._clock = time.perf_counter()
        return plan_loader(self.train_dataset, batches, self.layout, self._processor)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        table = self.eval_dataset[eval_dataset] if _names_one_of(eval_dataset, self.eval_dataset) else eval_dataset
        if table is None and (table := self.eval_dataset) is None:
            raise UsageError("There is nothing to evaluate. Pass eval_dataset.")
        table = self._eval_table(table)
        rows, size = list(range(len(table))), self.batch_size if longest_media([table]) else max(self.batch_size, 64)
        return plan_loader(table, [rows[start : start + size] for start in rows[::size]], self.layout, self._processor)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.batch_size

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """Hand over this optimizer step's plan, and have the next one made while it runs."""
        if self.state.global_step >= self.state.max_steps:
            return [], None  # `Trainer` would run one more optimizer step when it resumes from the last
        ready = self._ahead is not None and self._ahead[0] is epoch_iterator
        item = self._ahead[1].result() if ready and self._ahead else next(epoch_iterator, None)
        self._ahead = epoch_iterator, self._planner.submit(next, epoch_iterator, None)
        return [] if item is None else [item], None

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        plan = inputs["plan"]
        if not model.training:
            model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        scale = self.args.world_size / plan.weight  # gradients and logged losses are averaged over ranks
        loss = self.engine.loss(model, plan, lambda part: self.accelerator.backward(part * scale)) * scale
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        if self.sharded:
            _average(gradients)
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise Gemma4Error(
                f"The gradients of optimizer step {self.state.global_step + 1} are not finite, so it was not applied."
                " Checkpoints are untouched. Lower the learning rate, or train in fp32."
            )
        self._since_log.update(step_tokens=plan.step_tokens, tree_tokens=plan.tree_tokens)
        return loss

    def evaluation_loop(self, dataloader: Any, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> EvalLoopOutput:
        """The mean loss over all trained tokens."""
        started = time.perf_counter()
        self.model.eval()
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        total, weight = torch.zeros((), device=self.args.device), 0
        items = iter(dataloader)
        ahead = self._planner.submit(next, items, None)
        while item := ahead.result():
            ahead = self._planner.submit(next, items, None)
            total += self.engine.loss(self.model, item["plan"])
            weight += item["plan"].weight
        loss = self.accelerator.reduce(total, "sum").item() / weight
        self._clock += time.perf_counter() - started
        return EvalLoopOutput(None, None, {f"{metric_key_prefix}_loss": loss}, len(dataloader.dataset))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._since_log:
            now, counts = time.perf_counter(), self._since_log
            logs["tokens_per_second"] = counts["step_tokens"] / (now - self._clock)
            logs["work_saved"] = 1 - counts["tree_tokens"] / counts["step_tokens"]
            self._clock, self._since_log = now, Counter()
        super().log(logs, start_time)

    def _send_telemetry(self) -> None:
        """Nothing is sent anywhere."""

    def _trees(self, data: Any) -> Sequence[Trees]:
        mixed = isinstance(data, list) and data and all(isinstance(part, Source | Trees) for part in data)
        report = partial(print_summary, to_stderr=True)
        return [
            part
            if isinstance(part, Trees)
            else load_trees(part.with_defaults(*self._defaults), self.checkpoint, report=report, launch=launch_id())
            for part in (data if mixed else [data if isinstance(data, Source) else Source(data)])
        ]

    def _eval_table(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: self._eval_table(part) for name, part in data.items()}
        return data if isinstance(data, Dataset) and "tree_ids" in data.column_names else join(self._trees(data))[0]


def _names_one_of(name: Any, datasets: Any) -> bool:
    return isinstance(name, str) and isinstance(datasets, dict) and name in datasets


def _average(gradients: list[Tensor]) -> None:
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    flat /= dist.get_world_size()
    for gradient, part in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))
