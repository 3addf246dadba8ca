"""The samples of each epoch, their order, and their batches."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from inkfit.training.evaluate import MarginTracker
from inkfit.training.inputs import ImageStore, Inputs
from inkfit.training.plan import TrainingPlan

if TYPE_CHECKING:
    from inkfit.training.trainer import TrainState

_MAX_OVERSAMPLING = 30  # repeats of a rare class's images in one epoch
_MAX_CHUNK_STEPS = 64
_HARD_FRACTION = 0.2  # of the images sampled so far: those with the lowest margins
_HARD_MINING_START = 0.65  # progress in a run of one epoch; longer runs start in the second epoch
# The last steps use weaker augmentation, so that batch norm's statistics match unaugmented inputs.
_FINAL_PHASE_START, _FINAL_PHASE_STRENGTH = 0.9, 0.3


class BatchSampler:
    """Yields batches, built several at a time because augmenting in bulk is much faster."""

    def __init__(
        self, plan: TrainingPlan, store: ImageStore, margins: MarginTracker, has_batch_norm: bool
    ) -> None:
        self._plan, self._store, self._margins = plan, store, margins
        self._config, self._has_batch_norm = plan.recipe.sampling, has_batch_norm

    def iterate_batches(self, state: "TrainState") -> Iterator[tuple[Tensor, Inputs, Tensor]]:
        """Yield each batch's indices, inputs and labels until `state.is_epoch_done`."""
        config, store = self._config, self._store
        state.start_epoch(self._get_epoch_size(len(self._build_pool(state.epoch))))
        hard_indices = None
        for indices in self._iterate_chunks(state):
            if config.hard_examples and (state.epoch or state.progress >= _HARD_MINING_START):
                if hard_indices is None:
                    hard_indices = self._margins.find_hard_examples(_HARD_FRACTION)
                indices = _mix_hard_examples(indices, hard_indices, config.hard_examples)
            strength = _FINAL_PHASE_STRENGTH if state.progress >= _FINAL_PHASE_START else 1
            chunk = indices, *store.draw_train_inputs(indices, strength), store.labels[indices]
            for batch in zip(*(tensor.split(config.batch_size) for tensor in chunk), strict=True):
                yield batch[0], batch[1:-1], batch[-1]
                if state.is_epoch_done:
                    return

    def sample_epoch_indices(self, epoch: int) -> Tensor:
        """One epoch's indices, from the random numbers that a DataLoader would draw.

        An epoch that is shorter than the data takes the images that were sampled least often.
        """
        plan, config, pool = self._plan, self._config, self._build_pool(epoch)
        epoch_size, sample_counts = self._get_epoch_size(len(pool)), self._margins.get_counts()
        draw_seed()  # a DataLoader seeds its workers even when it has none
        generator = torch.Generator().manual_seed(draw_seed()) if config.shuffle else None

        def sample_indices(indices: Tensor, count: int) -> Tensor:
            pass_count = max(-(-count // len(indices)), 1)
            if generator is None:
                return indices.repeat(pass_count)[:count]
            orders = [torch.randperm(len(indices), generator=generator) for _ in range(pass_count)]
            return indices[torch.cat(orders)[:count]]

        extra, offset = [], len(plan.dataset.train)
        for fraction, split in plan.extra_splits:
            split_indices = offset + torch.arange(len(split))
            extra.append(sample_indices(split_indices, int(fraction * epoch_size)))
            offset += len(split)
        real_count = epoch_size - sum(map(len, extra))
        # A pass that only `drop_last` shortens is sampled exactly as a DataLoader samples it.
        is_full_pass = not extra and plan.get_round_size(len(pool)) == len(pool)
        if real_count >= len(pool) or generator is None or (is_full_pass and config.drop_last):
            real = sample_indices(pool, real_count)
        else:
            real = sample_indices(pool, len(pool))
            # An oversampled image's count is divided by its number of repeats.
            usage = sample_counts.cpu()[real] / pool.bincount()[real]
            real = real[usage.argsort(stable=True)[:real_count].sort().values]
        return sample_indices(torch.cat([real, *extra]), epoch_size) if extra else real

    def _iterate_chunks(self, state: "TrainState") -> Iterator[Tensor]:
        """Yield indices for several batches at a time. A timed epoch may take many passes."""
        batch_size = self._config.batch_size
        step_count = min(max(self._store.chunk_size // batch_size, 1), _MAX_CHUNK_STEPS)
        if self._store.device.type != "cpu":  # hard mining and the final phase start with a chunk
            step_count = min(step_count, max(state.steps_per_epoch // 10, 1))
        if self._store.reader is not None:
            step_count = 1  # as in a plain loop, a Dataset's draws alternate with dropout's
        while True:
            indices = self.sample_epoch_indices(state.epoch).to(self._store.device)
            yield from indices.split(step_count * batch_size)

    def _get_epoch_size(self, pool_size: int) -> int:
        """The number of samples in an epoch, without a last batch that is dropped."""
        batch_size, epoch_size = self._config.batch_size, self._plan.get_round_size(pool_size)
        remainder = epoch_size % batch_size if epoch_size > batch_size else 0
        # Batch norm cannot compute statistics from a batch of one.
        drop_last = self._config.drop_last or (remainder == 1 and self._has_batch_norm)
        return epoch_size - remainder if drop_last else epoch_size

    def _build_pool(self, epoch: int) -> Tensor:
        """The indices of the real images to sample from, with small classes oversampled."""
        indices = self._plan.get_train_indices(epoch)
        if self._config.balance:
            labels = self._plan.dataset.train.labels[indices]
            class_counts = np.bincount(labels)
            repeats = np.rint(class_counts.max() / class_counts[labels]).clip(1, _MAX_OVERSAMPLING)
            indices = np.repeat(indices, repeats.astype(int))
        return torch.as_tensor(indices)


def draw_seed() -> int:
    """Draw one int64 from the global generator, as iterating over a DataLoader does."""
    return int(torch.empty((), dtype=torch.int64).random_())


def _mix_hard_examples(indices: Tensor, hard_indices: Tensor, probability: float) -> Tensor:
    """Replace each of `indices`, with `probability`, by one of `hard_indices`."""
    replacements = hard_indices[torch.randint_like(indices, len(hard_indices))]
    is_replaced = torch.rand(len(indices), device=indices.device) < probability
    return torch.where(is_replaced, replacements, indices)
