"""How the trainer saves and resumes: the adapter alone, in checkpoints that are whole or absent."""

import shutil
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn
from trl import SFTTrainer

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.format.template import TemplateMismatch
from gemma4_ft.model.adapters import ADAPTER_FILE, load_adapter_weights, save_adapter
from gemma4_ft.model.fingerprint import Base
from gemma4_ft.recipe.checkpoints import STAGING, checkpoints_in, is_sound, last_whole, publish, saving
from gemma4_ft.train.arguments import check_learns
from gemma4_ft.train.callbacks import tell


class AdapterSaving(SFTTrainer):
    checkpoint: Checkpoint

    @cached_property
    def base(self) -> Base:
        """Which weights the adapter belongs to. A recipe sets this from the checkpoint's files."""
        return Base.of_model(self.model)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *others: Any, **settings: Any) -> Any:
        rates = [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []
        check_learns(vars(self.args) | {"learning_rate": max([self.args.learning_rate, *rates])}, "SFTConfig")
        checkpoint = self._whole_checkpoint(resume_from_checkpoint) if resume_from_checkpoint else None
        return super().train(checkpoint, *others, **settings)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """With the tokenizer, as in TRL. Checkpoints go without, since it is larger than many an adapter."""
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save and folder.parent.name != STAGING:
            self.processing_class.save_pretrained(folder)
            (folder / "chat_template.jinja").write_text(_template_of_training(self.checkpoint), "utf-8")
            processor = self.checkpoint.folder / "processor_config.json"
            if processor.is_file() and folder.resolve() != processor.parent.resolve():
                shutil.copyfile(processor, folder / processor.name)
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self.args.should_save:
            save_adapter(self.model, folder := Path(output_dir or self.args.output_dir))
            self.base.save(folder)

    def _whole_checkpoint(self, wanted: str | Path | bool) -> str:
        """The one that is named, or the last; if that is damaged, the one before."""
        if isinstance(wanted, bool):
            place = Path(self.args.output_dir)
            candidates = checkpoints_in(place)
        else:
            place = Path(wanted)
            siblings = checkpoints_in(place.parent)
            candidates = siblings[: siblings.index(place) + 1] if place in siblings else [place]
        if (checkpoint := last_whole(candidates, tell)) is None:
            raise Gemma4Error(f"There is no whole checkpoint in {place}. Train without resume_from_checkpoint.")
        return str(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if recorded := Base.of_adapter(folder):
            recorded.require(self.base, "The model", folder)
        load_adapter_weights(self.model, folder)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if is_sound(Path(best, ADAPTER_FILE)):
            self._load_from_checkpoint(best)
        else:
            tell(f"warning: The best checkpoint, {best}, is missing or damaged, so the last adapter is kept.")
            self.state.best_model_checkpoint = None

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """`Trainer` writes in place. Here a checkpoint gets its name only when every rank has finished with it."""
        run, name = Path(self.args.output_dir), f"checkpoint-{self.state.global_step}"
        staged = run / STAGING / name
        with ExitStack() as undo, saving(staged):
            for key in ("output_dir", "push_to_hub"):
                undo.callback(setattr, self.args, key, getattr(self.args, key))
            self.args.output_dir, self.args.push_to_hub = str(staged.parent), False
            staged.mkdir(parents=True, exist_ok=True)
            super(SFTTrainer, self)._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()
        if self.state.best_global_step == self.state.global_step:
            self.state.best_model_checkpoint = str(run / name)
        if self.args.should_save:
            self.state.save_to_json(str(staged / "trainer_state.json"))
            publish(staged, run, self.args.save_total_limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run / name))


def _template_of_training(checkpoint: Checkpoint) -> str:
    """A tokenizer may have no template, or an older one, with which data converts only in the current format."""
    try:
        return checkpoint.template(FormatOptions())
    except TemplateMismatch:
        return checkpoint.template(FormatOptions(template="current"))
