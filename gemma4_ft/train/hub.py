"""What a script's `push_to_hub` uploads: the adapter and a card, and nothing else of the output folder."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi
from transformers.trainer_utils import HubStrategy

from gemma4_ft.encode.checkpoint import is_hub_name
from gemma4_ft.train.saving import AdapterSaving
from gemma4_ft.version import VERSION


class AdapterUploads(AdapterSaving):
    """`Trainer` would upload the whole folder, with logs, arguments and local paths, to a public repository."""

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if not self.is_world_process_zero():
            return
        if private is None:
            private = self.args.hub_private_repo is not False
        name = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        api = HfApi(token=token or self.args.hub_token)
        self.hub_model_id = api.create_repo(name, private=private, exist_ok=True).repo_id
        self.push_in_progress = None

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_fields: Any,
    ) -> Any:
        """Like `Trainer`, it saves the adapter locally too. The upload is small, so it always blocks."""
        self.save_model(_internal_call=True)
        return self._upload(commit_message, token, revision, private)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.hub_strategy != HubStrategy.END:
            self._upload(f"Training in progress, optimizer step {self.state.global_step}")

    def _upload(
        self, message: str | None, token: str | None = None, revision: str | None = None, private: bool | None = None
    ) -> Any:
        if not self.is_world_process_zero():
            return None
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        with TemporaryDirectory() as folder:
            self._save(folder)
            _make_public(Path(folder))
            return HfApi(token=token or self.args.hub_token).upload_folder(
                repo_id=self.hub_model_id,
                folder_path=folder,
                commit_message=message,
                revision=revision or self.args.hub_revision,
            )


def _make_public(adapter: Path) -> None:
    """PEFT writes the path of a local base model into its configuration and its card."""
    path = adapter / "adapter_config.json"
    config = json.loads(path.read_bytes())
    base = config["base_model_name_or_path"]
    if not (base and is_hub_name(base)):
        base = config["base_model_name_or_path"] = None
    path.write_text(json.dumps(config, indent=2), "utf-8")
    lines = [
        "---",
        *([f"base_model: {base}"] if base else []),
        "library_name: peft",
        "tags: [gemma4, gemma4-ft, lora]",
        "---",
        "",
        f"A LoRA adapter of rank {config['r']} for {base or 'a Gemma 4 checkpoint'},"
        f" trained by gemma4-ft {VERSION}. The base model's licence applies.",
    ]
    (adapter / "README.md").write_text("\n".join(lines) + "\n", "utf-8")
