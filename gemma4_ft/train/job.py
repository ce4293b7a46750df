"""Run a recipe from start to finish, or from where it stopped."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from transformers import PrinterCallback, ProgressCallback, set_seed
from trl import SFTConfig

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.files import atomic
from gemma4_ft.model.adapters import load_adapter_weights, save_adapter
from gemma4_ft.model.loading import load_model
from gemma4_ft.model.placement import place
from gemma4_ft.recipe.checkpoints import saving
from gemma4_ft.recipe.presets import load_recipe
from gemma4_ft.recipe.run import Run
from gemma4_ft.recipe.schema import Recipe
from gemma4_ft.report.curves import write_curves
from gemma4_ft.report.findings import print_summary
from gemma4_ft.report.text import printable
from gemma4_ft.train.arguments import RECIPE_DEFAULTS, WARMUP_SHARE, check_recipe_fields
from gemma4_ft.train.callbacks import MetricsFile, Progress, SaveOnSignal
from gemma4_ft.train.job_data import data_facts, load_data
from gemma4_ft.train.overview import Overview, adapt, start_folder
from gemma4_ft.train.sample import sample
from gemma4_ft.train.trainer import Gemma4Trainer


def plan_recipe(recipe: Recipe | str | Path, overrides: Sequence[str] = ()) -> Overview:
    """Convert the data and plan the memory. No weights are needed, and the output folder is not touched."""
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, overrides)
    return _overview(recipe, _arguments(recipe))


def train_recipe(recipe: Recipe | str | Path, overrides: Sequence[str] = (), overwrite: bool = False) -> Run:
    """Train, or continue the same job from its last checkpoint. Every process of a launcher calls this."""
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, overrides)
    run, args = Run(recipe.output), _arguments(recipe)
    run.check_folder(start_folder(recipe))
    overview = _overview(recipe, args)
    say = _speaker(args)
    say("\n".join(overview.lines()), file=sys.stderr)
    if not overview.fits:
        raise Gemma4Error(overview.remedy())
    overview.checkpoint.with_weights()
    with ExitStack() as held:
        finished, checkpoint = _claim(run, overview, args, overwrite, held)
        if finished:
            say(f"{run.folder} is finished already. Pass --overwrite to train it again.", file=sys.stderr)
        elif checkpoint:
            say(f"Continuing from {checkpoint}.", file=sys.stderr)
        try:
            if recipe.show_sample or not finished:
                model = _model(overview, args, run.adapter if finished else start_folder(recipe))
            if not finished:
                _train(model, overview, args, run, checkpoint)
        except torch.OutOfMemoryError as error:
            raise Gemma4Error(
                f"The device ran out of memory. Run the same command with memory.token_budget="
                f"{max(overview.plan.budget // 2, 16)}, or a lower memory.limit: it continues from the last checkpoint."
            ) from error
    if losses := run.held_out_losses():
        say(f"Held-out loss: {losses[0]:.4f} before training, {losses[-1]:.4f} after.")
    if recipe.show_sample and overview.held_out:
        say(sample(model, overview.checkpoint, overview.held_out[0]))
    say(f"The adapter is in {run.adapter}, and the loss curves are in {run.folder / 'report.html'}.")
    return run


def _arguments(recipe: Recipe) -> SFTConfig:
    check_recipe_fields(recipe.trainer)
    if os.environ.get("ACCELERATE_USE_FSDP") == "true" or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UsageError("Launch with accelerate's plain multi-GPU settings, and set parallel=fsdp2 to shard weights.")
    defaults: dict[str, Any] = {
        **RECIPE_DEFAULTS,
        "eval_strategy": "no" if recipe.eval_data is None else "steps",
        "use_cpu": not torch.cuda.is_available(),
    }
    try:
        return SFTConfig(recipe.output, bf16=False, **defaults | recipe.trainer)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The recipe's trainer section is not valid: {error}") from error


def _speaker(args: SFTConfig) -> Any:
    return lambda text, **where: print(printable(text), flush=True, **where) if args.process_index == 0 else None


def _overview(recipe: Recipe, args: SFTConfig) -> Overview:
    checkpoint = Checkpoint(recipe.model)
    data = load_data(recipe, checkpoint, lambda summary: print_summary(summary, to_stderr=True))
    return Overview.of(recipe, checkpoint, *data, args.device, args.world_size)


def _claim(run: Run, overview: Overview, args: SFTConfig, overwrite: bool, held: ExitStack) -> tuple[bool, Path | None]:
    """The first rank takes the folder, and tells the others whether the run is finished and where it continues."""
    verdict: Any = None
    if args.process_index == 0:
        try:
            run.folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(run.folder / ".lock", timeout=0))
            run.begin(overview.recipe, data_facts(overview.train, overview.held_out), overwrite)
            verdict = run.finished, next(reversed(run.checkpoints()), None)
        except Timeout:
            verdict = Gemma4Error(f"Another process is training into {run.folder}. Stop it, or set another output.")
        except Gemma4Error as error:
            verdict = error
    (verdict,) = broadcast_object_list([verdict])
    if isinstance(verdict, Gemma4Error):
        raise verdict
    return verdict


def _model(overview: Overview, args: SFTConfig, adapter: Path | None) -> Any:
    recipe = overview.recipe
    model = load_model(overview.checkpoint, overview.dtype, overview.towers)
    set_seed(args.seed)
    model = adapt(model, recipe)
    if adapter:
        load_adapter_weights(model, adapter)
    place(model, args.device, bool(recipe.quantize), shard=recipe.parallel == "fsdp2" and args.world_size > 1)
    return model


def _train(model: Any, overview: Overview, args: SFTConfig, run: Run, checkpoint: Path | None) -> None:
    recipe, signals = overview.recipe, SaveOnSignal()
    if "warmup_steps" not in recipe.trainer:  # rounded down: warm-up starts at 0, which a short run cannot spare
        args.warmup_steps = int(WARMUP_SHARE * overview.optimizer_steps)
    args.eval_on_start = bool(overview.held_out) and checkpoint is None
    trainer = Gemma4Trainer(
        model,
        args,
        train_dataset=overview.train,
        eval_dataset=overview.held_out or None,
        batch_size=recipe.batch_size,
        memory=overview.plan,
        compile=recipe.compile,
        callbacks=[MetricsFile(run.metrics), Progress(), signals],
    )
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    with signals.listening():
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if signals.stopped:
        raise Gemma4Error(
            f"Stopped and saved after optimizer step {trainer.state.global_step}. The same command continues."
        )
    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if overview.held_out and trainer.state.global_step not in evaluated:
        trainer.evaluate()
    if args.should_save:
        with atomic(run.adapter) as folder, saving(folder):
            save_adapter(model, folder)
            write_curves(run.folder / "report.html", run.history(), list(overview.lines()))
    trainer.accelerator.wait_for_everyone()
