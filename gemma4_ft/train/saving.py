"""How the trainer saves and resumes: the adapter alone, in checkpoints that are whole or absent."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn
from trl import SFTTrainer

from gemma4_ft.model.adapters import load_adapter_weights, save_adapter
from gemma4_ft.recipe.checkpoints import STAGING, publish, saving


class AdapterSaving(SFTTrainer):
    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self.args.should_save:
            save_adapter(self.model, output_dir or self.args.output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_adapter_weights(self.model, Path(resume_from_checkpoint))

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
