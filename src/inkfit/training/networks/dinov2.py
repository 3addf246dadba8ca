"""DINOv2, a self-supervised vision transformer (Oquab et al., 2023), with a new head."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from inkfit.config.schema import NetworkConfig
from inkfit.training.networks.backbone import Backbone, attach_head, check_input_shape
from inkfit.training.networks.layers import Layers, Shape

WIDTH, DEPTH, HEAD_COUNT, PATCH_SIZE = 384, 12, 6, 14
_MIDDLE_DEPTH = 7  # the block whose patch tokens best encode position and orientation


def build_dinov2(config: NetworkConfig, shape: Shape, class_count: int) -> Layers:
    check_input_shape(Dinov2.family, shape)
    return attach_head(Dinov2(shape[1] // PATCH_SIZE, config.keep_direction), class_count)


class UninitializedLinear(nn.Linear):
    """Random weights would take time and never be used, and the meta device imports dynamo."""

    def reset_parameters(self) -> None:
        pass


class Block(nn.Module):
    """A transformer block: self-attention, then an MLP on each token."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.qkv = UninitializedLinear(WIDTH, 3 * WIDTH)
        self.mix = UninitializedLinear(WIDTH, WIDTH)
        self.fc1 = UninitializedLinear(WIDTH, 4 * WIDTH)
        self.fc2 = UninitializedLinear(4 * WIDTH, WIDTH)

    def forward(self, tokens: Tensor, token_count: int) -> Tensor:  # (N, token_count, WIDTH)
        heads = self.qkv(self.norm1(tokens)).view(
            -1, token_count, 3 * HEAD_COUNT, WIDTH // HEAD_COUNT
        )
        attended = functional.scaled_dot_product_attention(
            *heads.transpose(1, 2).split(HEAD_COUNT, 1)
        )
        tokens = tokens + self.mix(attended.transpose(1, 2).reshape(-1, token_count, WIDTH))
        result: Tensor = tokens + self.fc2(functional.gelu(self.fc1(self.norm2(tokens))))
        return result


class Dinov2(Backbone):
    family = "dinov2"
    ridge_penalty = 1.0

    def __init__(self, side: int, direction: bool) -> None:  # the side is in patches
        super().__init__(side, direction)
        self.widths = [2 * WIDTH, 2 * WIDTH, WIDTH] + ([WIDTH] if direction else [])
        self.patches = nn.Conv2d(3, WIDTH, PATCH_SIZE, PATCH_SIZE)
        # The class token is first.
        self.positions = nn.Parameter(torch.zeros(1 + side**2, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm = nn.LayerNorm(WIDTH, 1e-6)

    def forward(self, images: Tensor) -> Tensor:
        hidden_states = self._compute_hidden_states(images, DEPTH)
        last, middle = (
            self.norm(hidden_states[-1]).float(),
            _normalize_patch_tokens(hidden_states[_MIDDLE_DEPTH]),
        )
        groups = [last[:, 0], last[:, 1:].mean(1)]
        groups += [
            (self.ramps @ middle).flatten(1).float(),
            _normalize_patch_tokens(hidden_states[1]).mean(1),
        ]
        if self.direction:
            mirrored = _normalize_patch_tokens(
                self._compute_hidden_states(images.flip(3), _MIDDLE_DEPTH)[-1]
            )
            groups.append((middle - mirrored).mean(1))
        return torch.cat(groups, dim=1)

    def _compute_hidden_states(self, images: Tensor, depth: int) -> list[Tensor]:
        """The tokens before the first block and after each: (N, 1 + side * side, WIDTH)."""
        patches = self.patches((images - self.mean) / self.std).flatten(2).transpose(1, 2)
        hidden_states = [functional.pad(patches, (0, 0, 1, 0)) + self.positions]
        for block in list(self.blocks)[:depth]:
            hidden_states.append(block(hidden_states[-1], 1 + self.side**2))
        return hidden_states

    def _convert_state(self, hub_state: dict[str, Tensor]) -> dict[str, Tensor]:
        state = {"positions": self._resize_positions(hub_state)}
        for kind in ("weight", "bias"):
            state[f"patches.{kind}"] = hub_state[f"embeddings.patch_embeddings.projection.{kind}"]
            state[f"norm.{kind}"] = hub_state[f"layernorm.{kind}"]
            for index in range(DEPTH):
                for name, tensor in _convert_block(
                    hub_state, f"encoder.layer.{index}", kind
                ).items():
                    state[f"blocks.{index}.{name}.{kind}"] = tensor
        return state

    def _resize_positions(self, hub_state: dict[str, Tensor]) -> Tensor:
        """The pretrained position embeddings, interpolated to this grid."""
        positions = hub_state["embeddings.position_embeddings"][0]
        grid = positions[1:].T.reshape(1, WIDTH, math.isqrt(len(positions) - 1), -1)
        grid = functional.interpolate(grid, self.side, mode="bicubic")
        class_position = positions[:1] + hub_state["embeddings.cls_token"][0]
        return torch.cat([class_position, grid.reshape(WIDTH, -1).T])


def _convert_block(hub_state: dict[str, Tensor], layer: str, kind: str) -> dict[str, Tensor]:
    """One block's weights or biases, with each branch's scale folded into its last layer."""

    def get_tensor(name: str) -> Tensor:
        return hub_state[f"{layer}.{name}.{kind}"]

    def fold_scale(name: str, scale: str) -> Tensor:
        return torch.einsum("i...,i->i...", get_tensor(name), hub_state[f"{layer}.{scale}.lambda1"])

    return {
        "norm1": get_tensor("norm1"),
        "qkv": torch.cat(
            [get_tensor(f"attention.attention.{part}") for part in ("query", "key", "value")]
        ),
        "mix": fold_scale("attention.output.dense", "layer_scale1"),
        "norm2": get_tensor("norm2"),
        "fc1": get_tensor("mlp.fc1"),
        "fc2": fold_scale("mlp.fc2", "layer_scale2"),
    }


def _normalize_patch_tokens(tokens: Tensor) -> Tensor:
    """The tokens after the class token, each of unit length."""
    return functional.normalize(tokens[:, 1:].float(), dim=2)
