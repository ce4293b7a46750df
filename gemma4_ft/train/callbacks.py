"""What a recipe's run adds to the trainer: the metrics file, progress, and saving before it stops."""

import json
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from gemma4_ft.files import write_text

_SPIKE = 10


class MetricsFile(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Start from the checkpoint's history, since the steps after it will run again."""
        if state.is_world_process_zero:
            write_text(self.path, "".join(map(_line, state.log_history)))

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(_line(state.log_history[-1]))


def _line(entry: dict[str, Any]) -> str:
    if "loss" not in entry and "eval_loss" not in entry:
        return ""
    return json.dumps({"step": entry["step"], **entry}) + "\n"


class Progress(TrainerCallback):
    """A line that renews itself on a terminal, and one every few seconds in a log."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.started, self.first_step, self.shown = time.monotonic(), state.global_step, 0.0

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        step, now = f"step {state.global_step}/{state.max_steps}", time.monotonic()
        if "eval_loss" in logs:
            _show(f"{step}  held-out loss {logs['eval_loss']:.4f}")
        if "loss" not in logs:
            return
        norms = [entry["grad_norm"] for entry in state.log_history[-21:-1] if "grad_norm" in entry]
        if len(norms) >= 5 and logs["grad_norm"] > max(_SPIKE * statistics.median(norms), args.max_grad_norm):
            _show(f"{step}  gradient norm spiked to {logs['grad_norm']:.3g}, from about {statistics.median(norms):.3g}")
        last = state.global_step == state.max_steps
        if sys.stderr.isatty() or now - self.shown > 5 or last:
            pace = (now - self.started) / (state.global_step - self.first_step)
            left = pace * (state.max_steps - state.global_step)
            _show(
                f"{step}  loss {logs['loss']:.4f}  {logs['tokens_per_second']:,.0f} tokens/s"
                f"  {logs['work_saved']:.0%} saved by sharing  {timedelta(seconds=round(left))} left",
                keep=last,
            )
            self.shown = now


def _show(line: str, keep: bool = True) -> None:
    if sys.stderr.isatty():
        tell(f"\r\x1b[K{line}", end="\n" if keep else "")
    else:
        tell(line)


def tell(text: str, file: TextIO | None = None, end: str = "\n") -> None:
    """Print, by default to standard error. Training and saving go on if nobody reads it any more.

    Ctrl-C on `train | tee log` ends `tee` first, and a closed terminal is much the same.
    """
    file = file or sys.stderr
    try:
        print(text, file=file, end=end, flush=True)
    except OSError:
        with suppress(OSError), Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())


class SaveOnSignal(TrainerCallback):
    """After a signal to any rank, all finish the optimizer step, save and stop. A second Ctrl-C stops now."""

    def __init__(self) -> None:
        self.signalled = self.stopped = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: Any) -> None:
        if self.signalled and number == signal.SIGINT and not dist.is_initialized():
            raise KeyboardInterrupt
        self.signalled = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        signalled = self.signalled
        if dist.is_initialized():
            dist.all_reduce(anyone := torch.tensor(int(signalled), device=args.device))
            signalled = bool(anyone)
        if signalled and state.global_step < state.max_steps:
            self.stopped = control.should_save = control.should_training_stop = True
            control.should_evaluate = False
