"""The baselines. Each runs in its own process and prints JSON.

python benchmarks/baselines.py TRAINING_BASELINE SEED [ARGUMENT...]
python benchmarks/baselines.py OCR_BASELINE IMAGE...

Training functions return the test accuracy and the time at which training started.
"""

import gzip
import json
import sys
import tempfile
import time
import timeit
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

MNIST = Path(__file__).parents[1] / "src/inkfit/data/mnist"


def load_idx_splits(directory=MNIST):
    def read_idx(name, header):
        content = gzip.decompress((Path(directory) / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header).copy()

    return [
        (
            read_idx(f"{split}-images-idx3", 16).reshape(-1, 28, 28),
            read_idx(f"{split}-labels-idx1", 8),
        )
        for split in ("train", "t10k")
    ]


def compute_accuracy(network, batches):
    import torch

    network.eval()
    with torch.no_grad():
        is_correct = torch.cat([network(x).argmax(1) == y for x, y in batches])
    network.train()
    return float(is_correct.float().mean())


def train_one_cycle(seed, device="cpu"):
    """Train the design of Tuomas Oikarinen's train_mnist_fast, in channels-last format."""
    import torch
    from torch import nn

    def create_batches(images, labels, size):
        x = (torch.from_numpy(images)[:, None] / 255 - 0.1307) / 0.3081
        x = x.contiguous(memory_format=torch.channels_last).to(device)
        y = torch.from_numpy(labels).long().to(device)
        return list(zip(x.split(size), y.split(size), strict=True))

    train, test = load_idx_splits()
    train, test = create_batches(*train, 256), create_batches(*test, 500)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # exclude lazy imports from the timing
    torch.manual_seed(seed)
    start_time = time.perf_counter()
    network = nn.Sequential(
        nn.Conv2d(1, 24, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(24, 32, 3), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(), nn.Linear(800, 256), nn.ReLU(), nn.Linear(256, 10),
    ).to(device, memory_format=torch.channels_last)  # fmt: skip
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.7, 0.9))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, total_steps=len(train), cycle_momentum=False
    )
    for x, y in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
        scheduler.step()
    return compute_accuracy(network, test), start_time


def load_torchvision_splits(directory, normalize):
    """Load the IDX files in `directory` as torchvision's MNIST, with per-item transforms."""
    import torch

    if torch.version.cuda is None and sys.platform == "linux":
        # torchvision's extension needs a CUDA build; its Python code only needs these operators.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    from torchvision import datasets, transforms

    steps = [transforms.ToTensor()]
    if normalize:
        steps.append(transforms.Normalize((0.5,), (0.5,)))
    with tempfile.TemporaryDirectory() as root:
        raw = Path(root, "MNIST/raw")
        raw.mkdir(parents=True)
        for compressed in Path(directory).glob("*-ubyte.gz"):
            (raw / compressed.stem).write_bytes(gzip.decompress(compressed.read_bytes()))
        return [datasets.MNIST(root, train, transforms.Compose(steps)) for train in (True, False)]


def train_tutorial(seed, recipe="mlp", directory=MNIST):
    """Train as a typical course script does, with a DataLoader over per-item transforms."""
    import torch
    from torch import nn
    from torch.utils.data import DataLoader

    train, test = load_torchvision_splits(directory, normalize=recipe == "mlp")
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    torch.manual_seed(seed)
    start_time = time.perf_counter()
    width, batch_size, epochs = {
        "mlp": (128, 500, 10),
        "mlp-adam": (256, 256, 10),
        "dnn": (256, 100, 5),
    }[recipe]
    layers = [nn.Flatten(), nn.Linear(784, width), nn.ReLU()]
    if recipe == "dnn":
        layers += [nn.Dropout(0.25), nn.Linear(256, width := 128), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Linear(width, 10))
    optimizer_class, lr = (torch.optim.SGD, 0.01) if recipe == "mlp" else (torch.optim.Adam, 0.001)
    optimizer, step = optimizer_class(network.parameters(), lr), 0
    for _ in range(epochs):
        for x, y in DataLoader(train, batch_size, shuffle=recipe != "dnn"):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()
            step += 1
            if step % (50 if recipe == "dnn" else -(-len(train) // batch_size)) == 0:
                accuracy = compute_accuracy(network, DataLoader(test, batch_size))
    return accuracy, start_time


def train_jax_mlp(seed, batch_size="500"):
    """Train `mlp` with one compiled scan per epoch. The timing includes compilation."""
    import jax
    from jax import numpy as jnp

    (x, y), (test_x, test_y) = (
        (jnp.asarray(images.reshape(-1, 784) / np.float32(127.5) - 1), jnp.asarray(labels))
        for images, labels in load_idx_splits()
    )
    start_time = time.perf_counter()
    random = np.random.default_rng(seed)
    shapes = [((784, 128), 784), ((128,), 784), ((128, 10), 128), ((10,), 128)]
    weights = [jnp.asarray(random.uniform(-1, 1, shape) / fan_in**0.5) for shape, fan_in in shapes]

    def compute_logits(weights, x):
        return jax.nn.relu(x @ weights[0] + weights[1]) @ weights[2] + weights[3]

    def compute_loss(weights, x, y):
        log_probabilities = jax.nn.log_softmax(compute_logits(weights, x))
        return -jnp.take_along_axis(log_probabilities, y[:, None], 1).mean()

    @jax.jit
    def train_epoch(weights, order, x, y, test_x, test_y):
        def train_step(weights, indices):
            value, gradients = jax.value_and_grad(compute_loss)(weights, x[indices], y[indices])
            pairs = zip(weights, gradients, strict=True)
            return [weight - 0.01 * gradient for weight, gradient in pairs], value

        weights, losses = jax.lax.scan(train_step, weights, order)
        return weights, losses.mean(), (compute_logits(weights, test_x).argmax(1) == test_y).mean()

    for _ in range(10):
        order = random.permutation(len(y)).reshape(-1, int(batch_size))
        weights, _, accuracy = train_epoch(weights, order, x, y, test_x, test_y)
    return float(accuracy), start_time


def create_resnet18(class_count):
    """Create the pretrained `timm/resnet18.a1_in1k` with a new head."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    class BasicBlock(nn.Module):
        def __init__(self, in_channels, width):
            super().__init__()
            stride = width // in_channels
            self.conv1, self.bn1 = (
                nn.Conv2d(in_channels, width, 3, stride, 1, bias=False),
                nn.BatchNorm2d(width),
            )
            self.conv2, self.bn2 = (
                nn.Conv2d(width, width, 3, 1, 1, bias=False),
                nn.BatchNorm2d(width),
            )
            shortcut = [nn.Conv2d(in_channels, width, 1, 2, bias=False), nn.BatchNorm2d(width)]
            self.downsample = nn.Sequential(*shortcut * (stride - 1))

        def forward(self, x):
            return (
                self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)
            ).relu()

    network = nn.Sequential()
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"act": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    for number, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{number}"] = nn.Sequential(
            BasicBlock(max(width // 2, 64), width), BasicBlock(width, width)
        )
    for name, layer in layers.items():
        network.add_module(name, layer)
    state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    network.load_state_dict({name: t for name, t in state.items() if not name.startswith("fc.")})
    return nn.Sequential(
        network, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, class_count)
    )


def load_zip_splits(archive, side):
    """Yield the training and test splits of a zip of class directories, with pixels in 0..1."""
    import torch
    from PIL import Image

    with zipfile.ZipFile(archive) as files:
        paths = [name.split("/") for name in files.namelist() if name.count("/") >= 2]
        classes = sorted({path[-2] for path in paths})
        for name in ("train", "test"):
            split_paths = [path for path in paths if path[-3] == name]
            images = (Image.open(files.open("/".join(path))).convert("RGB") for path in split_paths)
            x = torch.tensor(np.stack([image.resize((side, side)) for image in images]))
            yield (
                x.permute(0, 3, 1, 2) / 255,
                torch.tensor([classes.index(p[-2]) for p in split_paths]),
            )


def fine_tune_resnet(seed, archive):
    """Fine-tune ResNet-18 at 64x64, for 300 steps of 32 augmented images."""
    import torch
    from torch.nn import functional

    (x, y), (test_x, test_y) = ((2 * x - 1, y) for x, y in load_zip_splits(archive, 64))
    torch.manual_seed(seed)
    start_time = time.perf_counter()
    network = create_resnet18(len(y.unique()))
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=300)
    for _ in range(300):
        indices = torch.randint(len(y), (32,))
        grid = functional.affine_grid(
            torch.eye(2, 3) + 0.1 * torch.randn(32, 2, 3), (32, 3, 64, 64), False
        )
        displacement = functional.interpolate(0.04 * torch.randn(32, 2, 4, 4), 64, mode="bicubic")
        warped = functional.grid_sample(
            x[indices], grid + displacement.permute(0, 2, 3, 1), "bilinear", "border", False
        )
        optimizer.zero_grad()
        functional.cross_entropy(network(warped), y[indices], label_smoothing=0.1).backward()
        optimizer.step()
        scheduler.step()
    test_batches = zip(test_x.split(100), test_y.split(100), strict=True)
    return compute_accuracy(network, test_batches), start_time


def fine_tune_resnet_on_photos(seed, archive):
    """Fine-tune ResNet-18 at 224x224, as transfer-learning courses do."""
    import torch
    from torch.nn import functional

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    splits = load_zip_splits(archive, 224)
    (x, y), (test_x, test_y) = (((x - mean) / std, y) for x, y in splits)
    torch.manual_seed(seed)
    start_time = time.perf_counter()
    network = create_resnet18(len(y.unique()))
    optimizer = torch.optim.AdamW([{"params": network[index].parameters()} for index in (0, -1)])
    steps = 10 * -(-len(y) // 16)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.0005, 0.01], total_steps=steps)
    for _ in range(10):
        for indices in torch.randperm(len(y)).split(16):
            flipped = torch.where(
                torch.rand(len(indices), 1, 1, 1) < 0.5, x[indices].flip(3), x[indices]
            )
            optimizer.zero_grad()
            functional.cross_entropy(network(flipped), y[indices]).backward()
            optimizer.step()
            scheduler.step()
    test_batches = zip(test_x.split(16), test_y.split(16), strict=True)
    return compute_accuracy(network, test_batches), start_time


def run_rapidocr(paths, **options):
    """Return each image's text from RapidOCR, with its bundled PP-OCRv6 models."""
    from rapidocr import RapidOCR

    engine = RapidOCR()
    return ["\n".join(engine(path, **options).txts or ()) for path in paths]


def create_img2table_reader():
    """Return a function that extracts an image's tables with img2table and RapidOCR."""
    from img2table.document import Image
    from img2table.ocr import RapidOCR
    from rapidocr import LangRec

    ocr = RapidOCR({"Rec.lang_type": LangRec.CH})

    def read_tables(path, detect_rotation=False):
        tables = Image(path, detect_rotation=detect_rotation).extract_tables(ocr)
        return [[[cell.value or "" for cell in row] for row in t.content.values()] for t in tables]

    return read_tables


def run_img2table(paths):
    """Return each image's tables, without and with `detect_rotation`."""
    read_tables = create_img2table_reader()
    return [[read_tables(path), read_tables(path, detect_rotation=True)] for path in paths]


def time_img2table(paths):
    """Return the minimum of three timings for each image."""
    read_tables = create_img2table_reader()
    return [min(timeit.repeat(partial(read_tables, path), number=1, repeat=3)) for path in paths]


OCR_BASELINES = {
    "rapidocr": run_rapidocr,
    # The detector misses most tight crops, so single numbers go directly to the recognizer.
    "rapidocr-line": partial(run_rapidocr, use_det=False, use_cls=False),
    "img2table": run_img2table,
    "img2table-seconds": time_img2table,
}

if __name__ == "__main__" and sys.argv[1] in OCR_BASELINES:
    print(json.dumps(OCR_BASELINES[sys.argv[1]](sys.argv[2:])))
elif __name__ == "__main__":
    baselines = {
        "one-cycle": train_one_cycle,
        "tutorial": train_tutorial,
        "jax": train_jax_mlp,
        "fine-tune": fine_tune_resnet,
        "photo-fine-tune": fine_tune_resnet_on_photos,
    }
    accuracy, start_time = baselines[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
    print(json.dumps({"accuracy": accuracy, "train_seconds": time.perf_counter() - start_time}))
