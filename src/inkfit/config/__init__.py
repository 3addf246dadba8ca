"""Training settings: their schema, the named presets, and their resolution for a data set."""

from inkfit.config.presets import RECIPE_DESCRIPTIONS, DataSummary
from inkfit.config.resolve import RecipeOverrides, recipes
from inkfit.config.schema import Recipe

__all__ = ["RECIPE_DESCRIPTIONS", "DataSummary", "Recipe", "RecipeOverrides", "recipes"]
