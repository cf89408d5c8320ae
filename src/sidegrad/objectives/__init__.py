"""Built-in objectives. Any callable `(output, target) -> scalar` serves as well."""

from sidegrad.objectives._contrastive import FeatureMapContrast, SupCon

__all__ = ["FeatureMapContrast", "SupCon"]
