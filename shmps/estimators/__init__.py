"""The built-in models as scikit-learn estimators. Only this package imports scikit-learn and SciPy."""

from shmps.estimators.classifier import Classifier
from shmps.estimators.regressor import Regressor

__all__ = ["Classifier", "Regressor"]
