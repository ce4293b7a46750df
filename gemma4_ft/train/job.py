"""Run a recipe from start to finish, or from where it stopped."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import torch
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from transformers import IntervalStrategy, PrinterCallback, ProgressCallback, set_seed
from trl import SFTConfig

from gemma4_ft.conversation import Json
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.files import atomic
from gemma4_ft.model.adapters import load_adapter_weights, save_adapter
from gemma4_ft.model.device import Device
from gemma4_ft.model.fingerprint import Base
from gemma4_ft.model.loading import load_unconverted
from gemma4_ft.model.placement import place
from gemma4_ft.recipe.checkpoints import last_whole, saving, step_of
from gemma4_ft.recipe.presets import load_recipe
from gemma4_ft.recipe.run import Run, TrainedSteps
from gemma4_ft.recipe.run_data import RunData, load_data, steps_trained_by
from gemma4_ft.recipe.schema import Recipe
from gemma4_ft.recipe.trees import Trees
from gemma4_ft.report.curves import write_curves
from gemma4_ft.report.findings import print_summary
from gemma4_ft.report.text import printable
from gemma4_ft.train.arguments import RECIPE_DEFAULTS, WARMUP_SHARE, check_recipe_fields
from gemma4_ft.train.callbacks import MetricsFile, Progress, SaveOnSignal, tell
from gemma4_ft.train.overview import Overview, adapt, start_folder
from gemma4_ft.train.ranks import launch_id
from gemma4_ft.train.sample import sample
from gemma4_ft.train.trainer import Gemma4Trainer


def plan_recipe(recipe: Recipe | str | Path, overrides: Sequence[str] = ()) -> Overview:
    """Convert the data and plan the memory. No weights are needed, and the output folder is not touched."""
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, overrides)
    args = _arguments(recipe)
    recipe, checkpoint = _settled(recipe, continued=None)
    return _overview(recipe, checkpoint, _data(recipe, checkpoint, args, continued=None), args, dry_run=True)


def train_recipe(recipe: Recipe | str | Path, overrides: Sequence[str] = (), overwrite: bool = False) -> Run:
    """Train, or continue the same job from its last checkpoint. Every process of a launcher calls this."""
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, overrides)
    run, args = Run(recipe.output), _arguments(recipe)
    run.check_folder(start_folder(recipe))
    continued = run.record if run.has_work and not overwrite else None
    recipe, base_checkpoint = _settled(recipe, continued)
    device, cpu_asked = Device.of(args.device), recipe.device == "cpu" or bool(recipe.trainer.get("use_cpu"))
    device.require_for_training(base_checkpoint, cpu_asked, "set device=cpu")
    device.avoid_fragmentation()
    data = _data(recipe, base_checkpoint, args, continued)
    overview = _overview(recipe, base_checkpoint, data, args, dry_run=False)
    say = _speaker(args)
    say("\n".join(overview.lines()), sys.stderr)
    if not overview.fits:
        raise Gemma4Error(overview.remedy())
    base = _checked_base(overview, continued)
    facts = data.facts() | {"base": base._asdict()}
    if continued:
        facts["format_version"] = continued["format_version"]
    with ExitStack() as held:
        place, finished, checkpoint = _claim(run, recipe, facts, data.trained, args, overwrite, held)
        try:
            if recipe.show_sample or not finished:
                model = _model(overview, args, place.adapter if finished else start_folder(recipe))
            if not finished:
                _train(model, overview, args, place, checkpoint, base)
        except torch.OutOfMemoryError as error:
            raise Gemma4Error(
                "The device ran out of memory. Free it of other programs, or set a lower memory.limit: the same"
                " command continues from the last checkpoint. A new run needs less with quantize=4bit."
            ) from error
        if args.process_index == 0:
            run.finish_overwriting()
        broadcast_object_list([None])  # the other ranks wait for that
    if losses := run.held_out_losses():
        kept = run.record.get("kept_step")
        best = f" That is the best checkpoint, of optimizer step {kept}." if kept else ""
        say(f"Held-out loss: {losses[0]:.4f} before training, {losses[-1]:.4f} after.{best}")
    if recipe.show_sample and (scored := _scored(overview)):
        say(sample(model, overview.checkpoint, scored[0]))
    say(f"The adapter is in {run.adapter}, and the loss curves are in {run.folder / 'report.html'}.")
    return run


def _arguments(recipe: Recipe) -> SFTConfig:
    check_recipe_fields(recipe.trainer)
    if os.environ.get("ACCELERATE_USE_FSDP") == "true" or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UsageError("Launch with accelerate's plain multi-GPU settings, and set parallel=fsdp2 to shard weights.")
    defaults: dict[str, Any] = {
        **RECIPE_DEFAULTS,
        "eval_strategy": "no" if recipe.eval_data is None else "steps",
        "use_cpu": recipe.device == "cpu" or Device.best().is_cpu,
    }
    if recipe.trainer.get("load_best_model_at_end"):  # only an adapter that was saved can be kept
        defaults["save_steps"] = recipe.trainer.get("eval_steps", defaults["eval_steps"])
    try:
        return SFTConfig(recipe.output, bf16=False, **defaults | recipe.trainer)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The recipe's trainer section is not valid: {error}") from error


def _speaker(args: SFTConfig) -> Callable[..., None]:
    def say(text: str, file: TextIO | None = None) -> None:
        if args.process_index == 0:
            tell(printable(text), file or sys.stdout)

    return say


def _settled(recipe: Recipe, continued: Json) -> tuple[Recipe, Checkpoint]:
    """The recipe with its defaults settled, and the base model. A `continued` run keeps those that it began with."""
    call_text: Any = "keep" if _of_first_format(continued) else "both"
    recipe = recipe.model_copy(update={"format": recipe.format.settled(call_text)})
    earlier = _earlier_run(recipe)
    for record in (continued, earlier and earlier.record):
        if record and "base" in record and record["recipe"]["model"] == recipe.model:
            return recipe, Checkpoint(recipe.model, record["base"]["revision"])
    return recipe, Checkpoint(recipe.model)


def _data(recipe: Recipe, checkpoint: Checkpoint, args: SFTConfig, continued: Json) -> RunData:
    earlier = _earlier_run(recipe)
    trained_before = steps_trained_by(earlier, checkpoint) if earlier else None
    if recipe.lora.start_from and trained_before is None and recipe.eval_data is not None:
        unknown = f"What {recipe.lora.start_from} was trained on is not known, so it may have seen the held-out data."
        _speaker(args)(f"warning: {unknown}", sys.stderr)
    report = partial(print_summary, to_stderr=True, with_account=False)
    return load_data(recipe, checkpoint, report, launch_id(), _of_first_format(continued), trained_before)


def _of_first_format(record: Json) -> Json:
    return record if record and record["format_version"] == 1 else None


def _earlier_run(recipe: Recipe) -> Run | None:
    """The run that `lora.start_from` names or lies in."""
    start = start_folder(recipe)
    return Run.around(start) if start else None


def _overview(recipe: Recipe, checkpoint: Checkpoint, data: RunData, args: SFTConfig, dry_run: bool) -> Overview:
    return Overview.of(recipe, checkpoint, data.train, data.held_out, args.device, args.world_size, dry_run=dry_run)


def _scored(overview: Overview) -> list[Trees]:
    return [part for part in overview.held_out if len(part.table)]


def _checked_base(overview: Overview, continued: Json) -> Base:
    """Fetch the weights. They must be those on which this run, and the adapter that it starts from, were trained."""
    recipe, base = overview.recipe, Base.of_checkpoint(overview.checkpoint)
    if continued and "base" in continued and continued["recipe"]["model"] == recipe.model:
        Base(**continued["base"]).require(base, recipe.model, Path(recipe.output))
    if (start := start_folder(recipe)) and (recorded := Base.of_adapter(start)):
        recorded.require(base, recipe.model, start)
    return base


def _claim(
    run: Run, recipe: Recipe, facts: Json, trained: TrainedSteps, args: SFTConfig, overwrite: bool, held: ExitStack
) -> tuple[Run, bool, Path | None]:
    """The first rank takes the folder, and tells all where to train, whether that is done, and where to continue."""
    verdict: Any = None
    if args.process_index == 0:
        try:
            run.folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(run.folder / ".lock", timeout=0))
            run.finish_overwriting()
            place = run.place_for(recipe, facts, overwrite)
            place.begin(recipe, facts, trained)
            verdict = place, place.finished, _where_to_continue(place, run, _speaker(args))
        except Timeout:
            verdict = Gemma4Error(f"Another process is training into {run.folder}. Stop it, or set another output.")
        except Gemma4Error as error:
            verdict = error
    (verdict,) = broadcast_object_list([verdict])
    if isinstance(verdict, Gemma4Error):
        raise verdict
    return verdict


def _where_to_continue(place: Run, run: Run, speak: Callable[..., None]) -> Path | None:
    say = partial(speak, file=sys.stderr)
    if place.finished:
        say(f"{place.folder} is finished already. Pass --overwrite to train it again.")
        return None
    if place is not run:
        say(f"Training in {place.folder}. The earlier run stays as it is until this one is finished.")
    checkpoint = last_whole(place.checkpoints(), say)
    if checkpoint:
        say(f"Continuing from {checkpoint}.")
    elif place.checkpoints():
        say("No checkpoint is whole, so the run starts from the beginning.")
    return checkpoint


def _model(overview: Overview, args: SFTConfig, adapter: Path | None) -> Any:
    recipe = overview.recipe
    model = load_unconverted(overview.checkpoint, overview.dtype, overview.towers)
    set_seed(args.seed)
    model = adapt(model, recipe)
    if adapter:
        load_adapter_weights(model, adapter)
    shard = recipe.parallel == "fsdp2" and args.world_size > 1
    place(model, args.device, bool(recipe.quantize), shard=shard, dtype=overview.dtype)
    return model


def _train(model: Any, overview: Overview, args: SFTConfig, run: Run, checkpoint: Path | None, base: Base) -> None:
    recipe, signals, held_out = overview.recipe, SaveOnSignal(), _scored(overview)
    args.output_dir = str(run.folder)
    if not held_out:
        if args.load_best_model_at_end:
            raise Gemma4Error("trainer.load_best_model_at_end needs held-out steps, and there are none. Set eval_data.")
        args.eval_strategy = IntervalStrategy.NO
    if "warmup_steps" not in recipe.trainer:  # rounded down: warm-up starts at 0, which a short run cannot spare
        args.warmup_steps = int(WARMUP_SHARE * overview.optimizer_steps)
    args.eval_on_start = bool(held_out) and checkpoint is None
    trainer = Gemma4Trainer(
        model,
        args,
        train_dataset=overview.train,
        eval_dataset=held_out or None,
        batch_size=recipe.batch_size,
        memory=overview.plan,
        compile=recipe.compile,
        callbacks=[MetricsFile(run.metrics), Progress(), signals],
    )
    trainer.base, untrained = base, _checksum(model)
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    with signals.listening():
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if signals.stopped:
        raise Gemma4Error(
            f"Stopped and saved after optimizer step {trainer.state.global_step}. The same command continues."
        )
    if _checksum(model) == untrained:
        raise Gemma4Error(
            "Training has not changed the adapter, so it is not saved. The learning rate was 0 throughout:"
            " lower trainer.warmup_steps or raise trainer.max_steps, and pass --overwrite."
        )
    best = trainer.state.best_model_checkpoint if args.load_best_model_at_end else None
    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if held_out and not best and trainer.state.global_step not in evaluated:
        trainer.evaluate()
    if args.should_save:
        verdict = trainer.runner.verdict
        if best:
            run.keep(step_of(best))
        with atomic(run.adapter) as folder, saving(folder):
            save_adapter(model, folder)
            base.save(folder)
            write_curves(
                run.folder / "report.html", run.history(), [*overview.lines(), *(verdict.lines() if verdict else [])]
            )
    trainer.accelerator.wait_for_everyone()


def _checksum(model: Any) -> list[float]:
    """Of the adapter's weights, to tell whether they have changed."""
    return torch.stack(
        [weight.detach().double().sum() for weight in model.parameters() if weight.requires_grad]
    ).tolist()
