"""A user's own module on torchvision's MNIST, against the course script that trains it."""

import statistics
import time

from benchmarks.baselines import MNIST, compute_accuracy, load_torchvision_splits

EPOCHS, BATCH_SIZE, LR, SEED = 3, 64, 0.001, 0


def create_module(name):
    import torch
    from torch import nn

    torch.manual_seed(SEED)
    if name == "MLP":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    if name == "LeNet":
        return nn.Sequential(
            nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
            nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10),
        )  # fmt: skip
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
        nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10),
    )  # fmt: skip


def train_course_epoch(module, train, test):
    """Run one epoch of the course script, and return its mean loss and test accuracy."""
    import torch
    from torch.utils.data import DataLoader

    torch.manual_seed(SEED)
    optimizer, total_loss = torch.optim.Adam(module.parameters(), LR), 0.0
    for images, labels in DataLoader(train, BATCH_SIZE, shuffle=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(images), labels)
        loss.backward()
        optimizer.step()
        total_loss += loss.item() * len(labels)
    return total_loss / len(train), compute_accuracy(module, DataLoader(test, BATCH_SIZE))


def measure_custom_modules(bench):
    """Time the whole call of `inkfit.train`, with loading and export, in a warm process.

    The script's epochs all do the same work, so one is timed and counted `EPOCHS` times.
    """
    from torch.utils.data import Subset

    import inkfit

    def train_with_inkfit(module, splits):
        settings = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "lr": LR, "seed": SEED}
        return inkfit.train(
            tuple(splits), net=module, device="cpu", out=bench.create_directory(), **settings
        )

    splits, speedups = load_torchvision_splits(MNIST, normalize=True), []
    warmup_splits = [Subset(split, range(2 * BATCH_SIZE)) for split in splits]
    for name in ("MLP", "LeNet", "two-layer CNN"):
        train_course_epoch(create_module(name), *warmup_splits)
        train_with_inkfit(create_module(name), warmup_splits)
        start_time = time.perf_counter()
        loss, accuracy = train_course_epoch(create_module(name), *splits)
        script_seconds = EPOCHS * (time.perf_counter() - start_time)
        start_time = time.perf_counter()
        record = train_with_inkfit(create_module(name), splits).history[0]
        seconds = time.perf_counter() - start_time
        speedups.append(script_seconds / seconds)
        label = f"{name}: speedup over {EPOCHS} x one script epoch"
        bench.print_ratio(label, script_seconds, seconds, minimum=1.2)
        note = f"accuracy {record.eval_accuracy:.2%}, script {accuracy:.2%}"
        label = f"{name}: difference in the first epoch's loss"
        bench.print_metric(label, abs(record.loss - loss), note=note, maximum=0.002)
    speedup = statistics.geometric_mean(speedups)
    bench.print_metric("geometric mean of the speedups", speedup, "x", minimum=2.5)
