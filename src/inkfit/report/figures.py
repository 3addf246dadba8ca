"""The public figures. Each function returns a matplotlib figure.

`language` is "en" or "ko", and defaults to the language that `inkfit.set_language` selects.
"""

from inkfit.report.charts import (
    activations,
    autograd_graph,
    confusion,
    curves,
    gradients,
    learning_rates,
)
from inkfit.report.embedding import embedding
from inkfit.report.explanations import explanation
from inkfit.report.galleries import first_layer, pixel_values, predictions, probabilities, samples

__all__ = [
    "activations", "autograd_graph", "confusion", "curves", "embedding", "explanation",
    "first_layer", "gradients", "learning_rates", "pixel_values", "predictions", "probabilities",
    "samples",
]  # fmt: skip
