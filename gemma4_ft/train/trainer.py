"""TRL's `SFTTrainer` on prefix trees. Callbacks, schedulers, loggers and checkpoints work as they do there."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import AutoTokenizer
from transformers.trainer_utils import EvalLoopOutput
from trl import SFTConfig

from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.memory import MemoryPlan
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.model.device import Device
from gemma4_ft.model.placement import place
from gemma4_ft.model.processor import Processor
from gemma4_ft.model.structure import is_sharded
from gemma4_ft.read import ReadOptions
from gemma4_ft.recipe.data import join, longest_step
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.recipe.stored_media import longest_media
from gemma4_ft.report.text import printable
from gemma4_ft.train import supervised
from gemma4_ft.train.arguments import check_asks_for_lora, for_tree_training
from gemma4_ft.train.batching import Batches, tree_loader
from gemma4_ft.train.callbacks import tell
from gemma4_ft.train.hub import AdapterUploads
from gemma4_ft.train.ranks import copy_from_first_rank
from gemma4_ft.train.runner import Batch, Extent, Runner
from gemma4_ft.train.script import checkpoint_of, is_named, load_named, with_adapters
from gemma4_ft.train.script_data import ScriptData

_EVALUATED_TOGETHER = 64  # conversations of text


class Gemma4Trainer(AdapterUploads):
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
        check_asks_for_lora(model, peft_config)
        for name in ("data_collator", "formatting_func", "compute_loss_func", "compute_metrics", "quantization_config"):
            if settings.pop(name, None) is not None:
                raise UsageError(f"Gemma4Trainer takes no {name}: it renders, batches and scores the data itself.")
        args = args or SFTConfig("runs/gemma4-ft", learning_rate=2e-4, bf16=False)
        per_process = args.per_device_train_batch_size * args.gradient_accumulation_steps
        self.batch_size = batch_size or per_process * args.world_size
        args = for_tree_training(args)
        self._scratch = TemporaryDirectory()
        if not is_named(model):
            model = with_adapters(model, peft_config, args.seed)
        self.checkpoint = checkpoint_of(model, processing_class, self._scratch.name)
        device = Device.of(args.device)
        device.require_for_training(self.checkpoint, args.use_cpu, "set use_cpu=True in SFTConfig")
        device.avoid_fragmentation()

        self._data = ScriptData(train_dataset, self.checkpoint, format or FormatOptions(), reading or ReadOptions())
        train_table, self._weights = join(self._data.train)
        eval_table = None if eval_dataset is None else self._data.eval_table(eval_dataset)
        held_out = eval_table.values() if isinstance(eval_table, dict) else [eval_table]
        tables = [table for table in (train_table, *held_out) if table is not None]
        media = longest_media(tables)
        if is_named(model):
            model = load_named(model, args, peft_config, media)
        elif not is_sharded(model):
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
        if args.world_size > 1:
            # `training_step` sums the gradients over the ranks in one call, so DDP and its buckets must stay out.
            self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
            copy_from_first_rank(weight for weight in model.parameters() if weight.requires_grad)

        extent, ranks = Extent(longest_step(tables), media), (args.process_index, args.world_size)
        memory = memory or MemoryOptions()
        self.runner = Runner(model, device, Processor(self.checkpoint), extent, memory, compile, *ranks, self._say)
        self._planner = ThreadPoolExecutor(1, "gemma4-ft-planner")
        self._ahead: tuple[Iterator[Any], Future[Batch | None]] | None = None
        self._since_log: Counter[str] = Counter()
        self._clock = time.perf_counter()

    def train(self, *arguments: Any, **settings: Any) -> Any:
        self.runner.start(self._sample_ids())
        # `Trainer` calls it after each optimizer step, and the model's own would walk through every module.
        self.model.zero_grad = self._zero_grad
        try:
            return super().train(*arguments, **settings)
        finally:
            del self.model.zero_grad

    def get_train_dataloader(self) -> Any:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        batches: Batches = Batches(self._weights, self.batch_size, seed, lambda: self.state.global_step // len(batches))
        self._clock = time.perf_counter()
        return tree_loader(self.train_dataset, batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        table = self.eval_dataset[eval_dataset] if _names_one_of(eval_dataset, self.eval_dataset) else eval_dataset
        if table is None and (table := self.eval_dataset) is None:
            raise UsageError("There is nothing to evaluate. Pass eval_dataset.")
        table = self._data.eval_table(table)
        size = self.batch_size if longest_media([table]) else max(self.batch_size, _EVALUATED_TOGETHER)
        return tree_loader(table, [list(rows) for rows in batched(range(len(table)), size)])

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.batch_size

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """Hand over this optimizer step's plan, and have the next one made while it runs."""
        if self.state.global_step >= self.state.max_steps:
            return [], None  # `Trainer` would run one more optimizer step when it resumes from the last
        optimizer_step = self.state.global_step
        if self._ahead is None or self._ahead[0] is not epoch_iterator:
            self._ahead = epoch_iterator, self._planner.submit(self._next_batch, epoch_iterator, optimizer_step)
        batch = self._ahead[1].result()
        self._ahead = epoch_iterator, self._planner.submit(self._next_batch, epoch_iterator, optimizer_step + 1)
        return [] if batch is None else [{"batch": batch}], None

    def training_step(self, model: nn.Module, inputs: dict[str, Batch], num_items_in_batch: Any = None) -> Tensor:
        batch = inputs["batch"]
        if not model.training:
            model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        loss = self.runner.run(batch, supervised.backward)
        gradients = self.runner.engine.gradients
        if self.args.world_size > 1:
            gradients.sum_over_ranks()
        self._gradient_norm = gradients.norm()
        if not self._gradient_norm.isfinite():  # the one wait for the device in an optimizer step
            raise Gemma4Error(
                f"The gradients of optimizer step {self.state.global_step + 1} are not finite, so it was not applied."
                " Checkpoints are untouched. Lower the learning rate, or train in fp32."
            )
        unshared = sum(step.length for tree in batch.trees for step in tree.steps)
        self._since_log.update(unshared=unshared, computed=batch.plan.tree_tokens)
        return loss * self.args.world_size  # `Trainer` logs the mean over the ranks

    def evaluation_loop(self, dataloader: Any, *_: Any, metric_key_prefix: str = "eval", **__: Any) -> EvalLoopOutput:
        """The mean loss over all trained tokens."""
        started = time.perf_counter()
        with self.runner.own_engine(self._sample_ids()):  # a callback may have switched the adapter off
            loss = self._mean_loss(iter(dataloader))
        self._clock += time.perf_counter() - started
        return EvalLoopOutput(None, None, {f"{metric_key_prefix}_loss": loss}, len(dataloader.dataset))

    def _mean_loss(self, batches: Iterator[list[Tree]]) -> float:
        self.model.eval()
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        total, tokens = torch.zeros((), device=self.args.device), 0.0
        ahead = self._planner.submit(self._next_batch, batches)
        while batch := ahead.result():
            ahead = self._planner.submit(self._next_batch, batches)
            loss, count = self.runner.run(batch, supervised.summed_loss)
            total, tokens = total + loss, tokens + count
        return float(self.accelerator.reduce(total, "sum").item() / tokens)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._since_log:
            now, counts = time.perf_counter(), self._since_log
            logs["tokens_per_second"] = counts["unshared"] / (now - self._clock)
            logs["work_saved"] = 1 - counts["computed"] / counts["unshared"]
            self._clock, self._since_log = now, Counter()
        super().log(logs, start_time)

    def _sample_ids(self) -> np.ndarray:
        return next(tree for part in self._data.train for tree in part.trees()).ids

    def _next_batch(self, batches: Iterator[list[Tree]], optimizer_step: int = 0) -> Batch | None:
        trees = next(batches, None)
        # The seed of dropout is the same on every rank, and after resuming.
        return None if trees is None else self.runner.prepare(trees, seed=(self.args.seed << 32) + optimizer_step)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.runner.engine.gradients.clip(self.args.max_grad_norm, self._gradient_norm)
        return self._gradient_norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._gradient_norm

    def _zero_grad(self, set_to_none: bool = True) -> None:
        self.runner.engine.gradients.detach()

    def _say(self, text: str) -> None:
        if self.args.process_index == 0:
            tell(printable(text))

    def _send_telemetry(self) -> None:
        """Nothing is sent anywhere."""


def _names_one_of(name: Any, datasets: Any) -> bool:
    return isinstance(name, str) and isinstance(datasets, dict) and name in datasets
