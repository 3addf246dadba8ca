"""Saving a trainer's state between epochs, and restoring it to resume a run."""

import json
from dataclasses import astuple

import torch
from torch import Tensor

from inkfit.config.schema import OWN
from inkfit.errors import ModelError, TrainingError
from inkfit.inference.migrations import migrate_checkpoint_key
from inkfit.inference.run import CHECKPOINT_FILE, HistoryRecord, Run
from inkfit.training.devices import get_rng_state, set_rng_state
from inkfit.training.trainer import Trainer
from inkfit.training.weights import deserialize_tensors, load_weights, serialize_tensors


def save_checkpoint(run: Run, trainer: Trainer) -> None:
    """Write the whole state as one file, so that it is replaced atomically."""
    state = trainer.state
    position = {
        "epoch": state.epoch,
        "step": state.step,
        "temperature": trainer.evaluator.temperature,
        "history": [astuple(record) for record in state.history],
        "gradients": state.gradient_history,
        "best_epoch": state.best_epoch,
        "epoch_metrics": state.epoch_metrics,
    }
    if streams := trainer.store.random_streams:
        position["random_streams"] = streams.to_list()
    position_bytes = bytearray(json.dumps(position), "ascii")
    groups = {
        "network": trainer.network.trainable_module.state_dict(),
        "best": trainer.best_weights,
        "optimiser": trainer.optimizer.state_dict(),
        "margins": trainer.margins.state_dict(),
        "random": get_rng_state(trainer.store.device),
        "position": {"json": torch.frombuffer(position_bytes, dtype=torch.uint8)},
    }
    tensors = {
        f"{group}/{key}": tensor
        for group, group_tensors in groups.items()
        for key, tensor in group_tensors.items()
    }
    run.write(CHECKPOINT_FILE, serialize_tensors(tensors))


def load_checkpoint(run: Run, trainer: Trainer) -> None:
    path, state = run.folder / CHECKPOINT_FILE, trainer.state
    if trainer.plan.recipe.learning.optimiser == OWN:
        raise TrainingError("training.custom_optimizer_not_resumable", path=run.folder)
    stored = deserialize_tensors(run.read(CHECKPOINT_FILE), path)
    tensors = {migrate_checkpoint_key(key): tensor for key, tensor in stored.items()}

    def get_group(name: str) -> dict[str, Tensor]:
        return {k.partition("/")[2]: v for k, v in tensors.items() if k.startswith(f"{name}/")}

    load_weights(trainer.network.trainable_module, get_group("network"), path)
    try:
        trainer.optimizer.load_state_dict(get_group("optimiser"))
        real_count = len(trainer.plan.dataset.train)  # extra samples' margins are never read
        for key, tensor in trainer.margins.state_dict().items():
            tensor[:real_count] = tensors[f"margins/{key}"][:real_count]
        position = json.loads(tensors["position/json"].numpy().tobytes())
        state.epoch, state.step = position["epoch"], position["step"]
        state.history = [HistoryRecord(*row) for row in position["history"]]
        state.gradient_history = position["gradients"]
        state.best_epoch, trainer.best_weights = position.get("best_epoch"), get_group("best")
        # Replaying restores the scheduler, and lets it follow a changed `lr` or `epochs`.
        for loss, accuracy in position.get("epoch_metrics", ()):
            trainer.schedule.finish_epoch(loss, accuracy)
            state.epoch_metrics.append((loss, accuracy))
        trainer.evaluator.temperature = position["temperature"]
        if (streams := trainer.store.random_streams) and "random_streams" in position:
            streams.load_list(position["random_streams"])
        set_rng_state(get_group("random"), trainer.store.device)
    except (KeyError, RuntimeError, ValueError) as error:
        raise ModelError("training.checkpoint_mismatch", path=path) from error
