"""Observers for the training tests."""

from pc3d.training import Observer


class InterruptingObserver(Observer):
    def __init__(self, stop_step):
        self.stop_step = stop_step

    def stepped(self, state, loss):
        if state.step == self.stop_step:
            raise KeyboardInterrupt


class RecordingObserver(Observer):
    """Records `measure(state, loss)` after each step."""

    def __init__(self, measure):
        self.measure, self.values = measure, []

    def stepped(self, state, loss):
        self.values.append(self.measure(state, loss))
