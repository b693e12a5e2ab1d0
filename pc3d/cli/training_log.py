"""The console output of `pc3d train`."""

from collections import deque
from statistics import fmean
from typing import Any

from pc3d.cli.console import print_result, print_table
from pc3d.core.progress import ProgressCallback
from pc3d.training import Observer
from pc3d.training.run import TrainingState
from pc3d.training.task import Task

_PROGRESS_LINE_COUNT = 20  # per run, for a log file, which has no progress bar


class TrainingLog(Observer):
    """Prints the task's summary, the progress and the validation scores."""

    def __init__(self, progress: ProgressCallback) -> None:
        self.progress, self.losses, self.line_count = progress, deque[float](maxlen=50), 0

    def preparing(self, title: str, done: float, total: float) -> None:
        self.progress(title, done, total)

    def planned(self, task: Task, state: TrainingState) -> None:
        self.task, self.line_count = task, int(state.progress * _PROGRESS_LINE_COUNT)
        print_result(f"Training on {task.card.trained_on}.")
        names = [sample.name for sample in task.held_out]
        name_list = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        print_result(f"Held out: {name_list or 'nothing, so the best model is the last'}.")
        for item in task.iterate_summary():
            if isinstance(item, str):
                print_result(item)
            else:
                print_table(item)
        if state.step:
            print_result(f"Resuming after step {state.step:,}, {state.progress:.0%} done.")

    def stepped(self, state: TrainingState, loss: float) -> None:
        self.losses.append(loss)
        status = f"step {state.step:,}, loss {fmean(self.losses):.4g}"
        self.progress(status, state.progress, 1)
        if (line_count := int(state.progress * _PROGRESS_LINE_COUNT)) > self.line_count:
            self.line_count = line_count
            remaining_seconds = state.seconds * (1 / state.progress - 1)
            print_result(f"{state.progress:4.0%}  {status}, {remaining_seconds / 60:.1f} min left")

    def validated(self, state: TrainingState, score: Any, is_best: bool) -> None:
        print_result(f"      held out: {self.task.format_score(score)}{' (best)' if is_best else ''}")
