"""The state of a user's torch objects before training, to which a refit resets them."""

import copy

from torch import nn, optim

from inkfit.inference.run import INITIAL_WEIGHTS_FILE, Run
from inkfit.training.optim import CustomObjects
from inkfit.training.weights import deserialize_tensors, load_weights, serialize_tensors


class InitialState:
    """Copies of the optimizer's and the scheduler's state. The weights are kept in the run."""

    def __init__(self, objects: CustomObjects) -> None:
        self._state_dicts = [
            (candidate, copy.deepcopy(candidate.state_dict()))
            for candidate in (objects.optimizer, objects.scheduler)
            if isinstance(candidate, optim.Optimizer | optim.lr_scheduler.LRScheduler)
        ]

    def store_weights(self, module: nn.Module, run: Run, resume_from: Run | None) -> bool:
        """Write the initial weights to `run`. Return False if they are unknown."""
        if resume_from is None:
            run.write(INITIAL_WEIGHTS_FILE, serialize_tensors(module.state_dict()))
            return True
        # On resuming, the module that the user passes may have been trained already.
        if not (resume_from.folder / INITIAL_WEIGHTS_FILE).exists():
            return False
        run.write(INITIAL_WEIGHTS_FILE, resume_from.read(INITIAL_WEIGHTS_FILE))
        return True

    def restore_objects(self, module: nn.Module, run: Run) -> None:
        """Reset `module`, the optimizer and the scheduler in place."""
        path = run.folder / INITIAL_WEIGHTS_FILE
        load_weights(module, deserialize_tensors(run.read(INITIAL_WEIGHTS_FILE), path), path)
        for target, state_dict in self._state_dicts:
            target.load_state_dict(state_dict)
