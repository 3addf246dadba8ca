"""The warning about a model that is barely better than always predicting the majority class."""

from inkfit.config import Recipe
from inkfit.i18n import Message
from inkfit.inference.metrics import Evaluation


def build_baseline_warning(
    evaluation: Evaluation, recipe: Recipe, takes_images: bool
) -> Message | None:
    """The warning with the remedies that apply to `recipe`, or None if the accuracy is higher."""
    baseline = float(evaluation.support.max() / evaluation.count)
    gain = (evaluation.accuracy - baseline) / max(1 - baseline, 1e-9)
    is_significant = evaluation.interval[0] > baseline
    if baseline == 1 or gain >= (0.1 if is_significant else 0.5):
        return None
    remedies = ["labels", "examples"]
    if not takes_images:
        remedies.append("columns")
    elif recipe.inputs.preparation == "classic" and recipe.architecture.network != "own":
        remedies.append("auto")
    elif recipe.inputs.frames_ink:
        remedies.append("photo")
    elif recipe.augmentation.flip:
        remedies.append("flip")
    messages = [Message(f"api.remedy.{name}") for name in remedies]
    return Message("api.near_baseline", baseline=baseline, remedies=messages)
