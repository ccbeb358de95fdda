"""A step as a dependency graph: replay it, impose a schedule on it, and search for the best one."""

from tracelens.whatif.edit import Edit, Inapplicable
from tracelens.whatif.prediction import Prediction
from tracelens.whatif.predictor import Predictor

__all__ = ["Edit", "Inapplicable", "Prediction", "Predictor"]
