"""Simulated photos of a page: its pose, the desk, the light and the sensor."""

import cv2
import numpy as np


def photograph_page(
    page,
    points,
    random,
    *,
    tilt=0.0,  # degrees
    perspective=0.0,  # how much narrower the top edge is, as a fraction of the width
    curve=0.0,  # amplitude of the paper's curvature, as a fraction of its width
    shadow=0.0,  # fraction of the light that the shadow blocks
    desk=False,  # True for a plain desk, or "wood"
    blur=0.0,  # pixels
    noise=2.0,  # grey levels
    jpeg=None,  # quality
):
    """Simulate a photo of an RGB `page`. Return it and the transformed `points` (..., 2)."""
    height, width = page.shape[:2]
    corners = np.float32([(0, 0), (width, 0), (width, height), (0, height)])
    projected = corners + perspective * width / 2 * np.float32([(1, 0), (-1, 0), (0, 0), (0, 0)])
    projected = projected @ cv2.getRotationMatrix2D((0, 0), tilt, 1)[:, :2].T
    margin = (0.2 if desk == "wood" else 0.08) * width if desk else 0
    projected += margin - projected.min(axis=0)
    size = (projected.max(axis=0) + margin).astype(int)
    homography = cv2.getPerspectiveTransform(corners, projected.astype(np.float32))
    phase = random.uniform(0, np.pi)

    def compute_curvature(x, y):
        return curve * width * np.sin(phase + 1.3 * np.pi * x / width) * (0.5 + 0.5 * y / height)

    coordinates = np.dstack(np.meshgrid(*map(np.arange, size))).astype(np.float32)
    sources = cv2.perspectiveTransform(coordinates, np.linalg.inv(homography))
    sources[..., 1] += compute_curvature(sources[..., 0], sources[..., 1])
    background = (95, 65, 45) if desk else (255, 255, 255)
    photo = cv2.remap(np.float32(page), sources, None, cv2.INTER_LINEAR, borderValue=background)
    if desk == "wood":
        is_desk = ((sources < 0) | (sources > (width - 1, height - 1))).any(axis=-1)
        photo[is_desk] *= _generate_wood_grain(random, *size)[is_desk, None]
    x, y = np.moveaxis(np.asarray(points, float), -1, 0)
    curved = np.stack([x, y - compute_curvature(x, y - compute_curvature(x, y))], axis=-1)
    points = cv2.perspectiveTransform(curved.reshape(1, -1, 2), homography).reshape(curved.shape)

    edge = coordinates @ (1, random.uniform(-0.6, 0.6)) - random.uniform(0.3, 0.7) * size[0]
    illumination = cv2.resize(random.uniform(0.95 - shadow / 2, 0.95, (3, 3)), size.tolist())
    photo *= (illumination * (1 - shadow * (0.5 + edge / 24).clip(0, 1)))[..., None]
    if blur:
        photo = cv2.GaussianBlur(photo, (0, 0), blur)
    photo += noise * random.standard_normal((*illumination.shape, 1), np.float32)
    photo = photo.clip(0, 255).astype(np.uint8)
    if jpeg:
        photo = cv2.imdecode(cv2.imencode(".jpg", photo, [cv2.IMWRITE_JPEG_QUALITY, jpeg])[1], 1)
    return photo, points


def _generate_wood_grain(random, width, height):
    """Return (H, W) brightness factors: wavy dark growth rings, and short pores along them."""

    def generate_noise(x_period, y_period):
        noise = random.standard_normal((height // y_period + 2, width // x_period + 2))
        return cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)

    phase = np.arange(height)[:, None] / 22 + 0.8 * generate_noise(260, 70)
    rings = np.abs(np.sin(np.pi * phase)) ** 10
    pores = (generate_noise(14, 2) - 1.2).clip(0, 1)
    return (1.9 + 0.1 * generate_noise(120, 4)) * (1 - 0.35 * rings) * (1 - 0.45 * pores)
