"""Tiny modules for 1x28x28 images and 10 classes, written as PyTorch courses write them."""

import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812


class LeNet(nn.Module):
    def __init__(self, flatten=lambda x: x.view(x.size(0), -1)):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 3, 5), nn.Conv2d(3, 4, 5)
        self.fc1, self.fc2 = nn.Linear(64, 16), nn.Linear(16, 10)
        self.flatten = flatten

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc2(F.relu(self.fc1(self.flatten(x))))


class Mlp(nn.Module):
    """Applies `activation(module, hidden)` after the first layer, and `ending` after the last."""

    def __init__(self, activation=lambda _, x: F.relu(x), ending=lambda x: x):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(784, 16), nn.Linear(16, 10)
        self.activation, self.ending = activation, ending

    def forward(self, x):
        return self.ending(self.fc2(self.activation(self, self.fc1(x.view(-1, 784)))))


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        out += x
        return F.relu(out)


class Inception(nn.Module):
    """Has an auxiliary output in training mode only, as GoogLeNet does."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(1, 2, k, 4, k // 2) for k in (1, 3, 5))
        self.fc, self.aux = nn.Linear(6 * 49, 10), nn.Linear(6, 10)

    def forward(self, x):
        x = torch.cat([branch(x) for branch in self.branches], 1).relu()
        logits = self.fc(torch.flatten(x, 1))
        return (logits, self.aux(x.mean((2, 3)))) if self.training else logits


class RowRnn(nn.Module):
    def __init__(self, layer_type, reshape=lambda x: x, **options):
        super().__init__()
        self.rnn, self.reshape = layer_type(28, 8, batch_first=True, **options), reshape
        self.fc = nn.Linear(8 * (1 + self.rnn.bidirectional), 10)

    def forward(self, x):
        out, _ = self.rnn(self.reshape(x))
        return self.fc(out[:, -1, :])


class ZeroStateLstm(nn.Module):
    def __init__(self, batch_size=None):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(28, 8, 2, batch_first=True), nn.Linear(8, 10)
        self.batch_size = batch_size

    def forward(self, x):
        h0 = torch.zeros(2, self.batch_size or x.size(0), 8).to(x.device)
        _, (hidden, _) = self.lstm(x, (h0, h0.clone()))
        return self.fc(hidden[-1])


class TimeMajorGru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.fc = nn.GRU(28, 8), nn.Linear(8, 10)

    def forward(self, x):
        return self.fc(self.gru(x)[0][-1])


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, 8, 7, 7)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.positions = nn.Parameter(torch.randn(1, 17, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(8, 10)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1) + self.positions
        return self.head(self.encoder(x)[:, 0])


class MatrixRegression(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(784, 10) / 28)
        self.bias = nn.Parameter(torch.zeros(10))

    def forward(self, xb):
        return xb @ self.weights + self.bias


def build_vgg():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(196, 16), nn.ReLU(), nn.Dropout(),
        nn.Linear(16, 10),
    )  # fmt: skip


def build_pooled_net(pool_size, *layers):
    """Pools a 14x14 feature map to `pool_size`."""
    pooling = nn.AdaptiveAvgPool2d(pool_size), nn.Flatten(), nn.Linear(4 * pool_size**2, 10)
    return nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), *layers, *pooling)


def build_lazy_net():
    return nn.Sequential(
        nn.LazyConv2d(4, 5, 3), nn.LazyBatchNorm2d(), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10)
    )
