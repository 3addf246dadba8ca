"""Metrics: evaluation on a split, temperature scaling, and running statistics of training."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.config import Recipe
from inkfit.data.dataset import Split
from inkfit.imaging.ops import Array
from inkfit.inference.metrics import Evaluation
from inkfit.training.augment import wrap_with_tta
from inkfit.training.inputs import ImageStore, Inputs
from inkfit.training.losses import LossFunction, compute_sample_losses, reports_batch_losses
from inkfit.training.networks import Network
from inkfit.training.plan import TrainingPlan

_MAX_BUFFERED_LOGITS = 1 << 18  # processing many batches at once costs a third as much
_MAX_CALIBRATION_LOGITS = 200_000
_MAX_CACHED_INPUT_VALUES = 1 << 24


class Evaluator:
    """Runs the network in evaluation mode, with or without test-time augmentation (TTA)."""

    def __init__(
        self,
        plan: TrainingPlan,
        store: ImageStore,
        network: Network,
        criterion: LossFunction,
        temperature: float,
    ) -> None:
        self._criterion = criterion
        self._plan, self._store, self._model = plan, store, network.model
        self._tta_model: nn.Module = wrap_with_tta(network.model, plan.recipe)
        self._cached_inputs: list[Inputs] = []
        self.temperature = temperature

    def evaluate(self, split: Split, use_tta: bool) -> tuple[float, Evaluation]:
        """The mean loss on `split`, and the prediction for each of its samples."""
        recipe, total_loss = self._plan.recipe, 0.0
        retained_logits: list[Tensor] = []

        def iterate_outputs() -> Iterator[tuple[Array, Array]]:
            nonlocal total_loss
            start = 0
            for logits in map(Tensor.cpu, self.iterate_logits(split, use_tta)):
                labels = torch.as_tensor(split.labels[start : start + len(logits)])
                start += len(logits)
                if reports_batch_losses(recipe):
                    retained_logits.append(logits)
                else:
                    total_loss += float(compute_sample_losses(logits, labels, recipe).sum())
                probabilities = compute_probabilities(logits, self.temperature, recipe)
                yield probabilities.numpy(), logits.numpy()

        classes = self._plan.dataset.classes
        evaluation = Evaluation.from_batches(classes, split.labels, iterate_outputs())
        if retained_logits:
            total_loss = self._sum_batch_losses(torch.cat(retained_logits), split.labels)
        return total_loss / len(split), evaluation

    def compute_logits(self, split: Split) -> Tensor:
        """The exported model's logits for a preprocessed `split`, on the CPU: (N, classes)."""
        return torch.cat(list(self.iterate_logits(split, use_tta=True))).cpu()

    def iterate_logits(self, split: Split, use_tta: bool) -> Iterator[Tensor]:
        """Yield the logits of a preprocessed `split`, several batches at a time."""
        model = self._tta_model if use_tta else self._model
        batches, class_count = iter(self._get_batches(split)), len(self._plan.dataset.classes)
        group_size = max(_MAX_BUFFERED_LOGITS // self._store.eval_batch_size // class_count, 1)
        while group := list(islice(batches, group_size)):
            model.eval()
            with torch.no_grad():
                logits = torch.cat([model(*batch) for batch in group])
            model.train()
            yield logits

    def fit_temperature(self, split: Split) -> None:
        """Set the temperature at which confidence best matches accuracy on a held-out `split`."""
        stride = -(-len(split) * len(self._plan.dataset.classes) // _MAX_CALIBRATION_LOGITS)
        split = split.take(np.arange(0, len(split), stride))
        logits = self.compute_logits(split)
        is_correct = logits.argmax(1) == torch.as_tensor(split.labels)
        # Platt's targets: a few samples without an error do not justify a confidence of 1.
        targets = torch.where(is_correct, (len(logits) + 1) / (len(logits) + 2), 0.0)

        def compute_calibration_loss(temperature: float) -> float:
            confidence = compute_probabilities(logits, temperature, self._plan.recipe).amax(1)
            return float(functional.binary_cross_entropy(confidence.clamp(1e-6, 1 - 1e-6), targets))

        candidates: list[float] = np.geomspace(0.2, 4, 31).tolist()
        is_finite = logits.isfinite().all()
        self.temperature = min(candidates, key=compute_calibration_loss) if is_finite else 1.0

    @torch.no_grad()
    def _sum_batch_losses(self, logits: Tensor, labels: Array) -> float:
        """The sum of the criterion's value times the size, over batches of `batch_size`."""
        device, batch_size = self._store.device, self._plan.recipe.sampling.batch_size
        logit_batches = logits.to(device).split(batch_size)
        label_batches = torch.as_tensor(labels, device=device).long().split(batch_size)
        batches = zip(logit_batches, label_batches, strict=True)
        return float(sum(len(batch[0]) * self._criterion(*batch).double() for batch in batches))

    def _get_batches(self, split: Split) -> Iterable[Inputs]:
        """Input batches. The evaluation split's are cached if it is small and evaluated often."""
        recipe, batch_size = self._plan.recipe, self._store.eval_batch_size
        batches = (
            self._store.get_eval_inputs(split, slice(start, start + batch_size))
            for start in range(0, len(split), batch_size)
        )
        is_frequent = recipe.scoring.eval_every is not None or recipe.length.epochs > 4
        is_small = split.array.size <= _MAX_CACHED_INPUT_VALUES
        if split is self._plan.eval_split and is_frequent and is_small:
            self._cached_inputs = self._cached_inputs or list(batches)
            return self._cached_inputs
        return batches


def compute_probabilities(logits: Tensor, temperature: float, recipe: Recipe) -> Tensor:
    """Softmax at `temperature`. An outlier class's probability is spread over all classes."""
    if not recipe.augmentation.outliers:
        return (logits / temperature).softmax(1)
    padded = torch.cat([logits / temperature, torch.zeros_like(logits[:, :1])], dim=1).softmax(1)
    return padded[:, :-1] + padded[:, -1:] / int(logits.shape[1])


class MarginTracker:
    """Sums, on the device, the epoch's loss and accuracy and each sample's margin over the run.

    A margin is the label's logit minus the highest other logit. The sums select hard examples,
    and `inference.label_issues` scores labels by them.
    """

    def __init__(self, plan: TrainingPlan, labels: Tensor) -> None:
        self._recipe, self._real_count = plan.recipe, len(plan.dataset.train)
        self._labels = labels.clamp(max=len(plan.dataset.classes) - 1)  # outliers have no logit
        self._epoch_sums = torch.zeros(3, device=labels.device)  # samples, loss, correct samples
        self._sums = torch.zeros(len(labels), 2, device=labels.device)  # count, margin
        self._top_other_classes = torch.zeros_like(labels)
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._reports_batch_losses = reports_batch_losses(plan.recipe)
        self._pending_losses: list[Tensor] = []  # each batch's loss, repeated for its samples

    def state_dict(self) -> dict[str, Tensor]:
        """The state tensors themselves, not copies, by their keys in a checkpoint."""
        return {"sums": self._sums, "rival": self._top_other_classes}

    def start_epoch(self) -> None:
        self._epoch_sums.zero_()

    def add_batch(self, indices: Tensor, logits: Tensor, loss: Tensor) -> None:
        self._pending.append((indices, logits))
        if self._reports_batch_losses:
            self._pending_losses.append(loss.detach().float().expand(len(indices)))
        if len(self._pending) * logits.numel() >= _MAX_BUFFERED_LOGITS:
            self._flush_pending()

    def add_predictions(self, sample_indices: Array, logit_batches: Iterable[Tensor]) -> None:
        """Add the margins of training samples that were evaluated outside a training step."""
        indices = torch.as_tensor(sample_indices, device=self._labels.device)
        for logits in logit_batches:
            self._accumulate_margins(indices[: len(logits)], logits)
            indices = indices[len(logits) :]

    def get_running_means(self) -> tuple[float, float]:
        """The loss and accuracy of the epoch so far, on real samples only."""
        self._flush_pending()
        sample_count, loss, correct_count = self._epoch_sums.tolist()
        return loss / max(sample_count, 1), correct_count / max(sample_count, 1)

    def get_counts(self) -> Tensor:
        """How often each sample's margin has been added."""
        self._flush_pending()
        return self._sums[:, 0]

    def get_margin_sums(self) -> tuple[Array, Array, Array]:
        """Each real sample's count, sum of margins, and last highest-scoring other class."""
        self._flush_pending()
        counts, margin_sums = self._sums[: self._real_count].cpu().numpy().T
        return counts, margin_sums, self._top_other_classes[: self._real_count].cpu().numpy()

    def find_hard_examples(self, fraction: float) -> Tensor:
        """The indices of the `fraction` of the sampled real images with the lowest mean margin."""
        self._flush_pending()
        # Synthetic images are excluded: the hardest of them resemble another class.
        counts, margin_sums = self._sums[: self._real_count].unbind(1)
        order = torch.where(counts > 0, margin_sums / counts, torch.inf).argsort(stable=True)
        return order[: max(int(fraction * counts.count_nonzero()), 1)]

    def _accumulate_margins(self, indices: Tensor, logits: Tensor) -> Tensor:
        labels = self._labels[indices, None]
        top_other = logits.scatter(1, labels, -torch.inf).max(1)
        margins = logits.gather(1, labels)[:, 0] - top_other.values
        self._sums.index_add_(0, indices, torch.stack([torch.ones_like(margins), margins], 1))
        self._top_other_classes.index_copy_(0, indices, top_other.indices)
        return margins

    def _flush_pending(self) -> None:
        if not self._pending:
            return
        indices, logits = map(torch.cat, zip(*self._pending, strict=True))
        self._pending.clear()
        is_correct = self._accumulate_margins(indices, logits) > 0
        if self._reports_batch_losses:
            losses = torch.cat(self._pending_losses)
            self._pending_losses.clear()
        else:
            losses = compute_sample_losses(logits, self._labels[indices], self._recipe)
        values = torch.stack([torch.ones_like(losses), losses, is_correct])
        self._epoch_sums += torch.where(indices < self._real_count, values, 0).sum(1)
