"""Any jaxreg model as a scikit-learn estimator. This module needs the extra ``sklearn``."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score

# pyrefly's bundled stubs for scikit-learn predate `validate_data`.
from sklearn.utils.validation import check_is_fitted, validate_data  # pyrefly: ignore

from jaxreg.data.columns import Column, check_aligned, get_row_index
from jaxreg.estimates.estimate import Model
from jaxreg.fitting.result import get_estimate
from jaxreg.fitting.verbs import fit
from jaxreg.models.linear import Linear, Polynomial


class Regressor(RegressorMixin, BaseEstimator):
    """A regressor for pipelines and searches; by default, of `Linear`.

    The model's settings are parameters such as ``model__ridge``. After fitting, ``fit_`` is the
    jaxreg `Fit`, ready for `bootstrap` or `loo`. As in scikit-learn, ``coef_`` and ``intercept_``
    exist only if the model has one coefficient for each feature; ``fit_.params`` has any model's.

    Examples
    --------
    >>> import jaxreg
    >>> regressor = jaxreg.sklearn.Regressor(jaxreg.Polynomial(1)).set_params(model__degree=2)
    >>> print(regressor.fit([[0], [1], [2], [3]], [0, 1, 4, 9]).predict([[5]]).round(9))
    [25.]
    """

    def __init__(self, model: Model | None = None) -> None:
        self.model = model

    def fit(
        self,
        X: Column,
        y: Column,
        *,
        sigma: Column = None,
        weights: Column = None,
        groups: Column = None,
        trials: Column = None,
        exposure: Column = None,
    ) -> Self:
        """Fit the model. `weights` are inverse variances, not scikit-learn's repeat counts."""
        row_arguments = {"sigma": sigma, "weights": weights, "groups": groups}
        row_arguments |= {"trials": trials, "exposure": exposure}
        _check_row_alignment({"X": X, "y": y} | row_arguments)
        if (getattr(self.model, "formula", None) or "").rpartition("~")[0].strip():
            raise ValueError("`y` is passed to `fit`, so leave out the formula's left side.")
        X, y = validate_data(
            self, X, y, y_numeric=True, ensure_min_samples=2, **self._get_validation_options()
        )
        self.fit_ = fit(self._model, self._attach_feature_names(X), y, **row_arguments)
        return self

    @property
    def coef_(self) -> np.ndarray:
        """The weight of each feature, shape ``(n_features_in_,)``, if the model is linear in X."""
        return self._get_linear_params()[1:]

    @property
    def intercept_(self) -> float:
        """The constant term, or 0, if the model is linear in X."""
        return self._get_linear_params()[0]

    def predict(
        self, X: Column, return_std: bool = False, *, trials: Column = None, exposure: Column = None
    ) -> Any:
        """Return the fitted curve and, if asked, its standard error.

        Counts are predicted for `trials` or an `exposure` of 1, unless those are given.
        """
        check_is_fitted(self)
        sizes = {"trials": trials, "exposure": exposure}
        _check_row_alignment({"X": X} | sizes)
        X = self._attach_feature_names(
            validate_data(self, X, reset=False, **self._get_validation_options())
        )
        prediction = self.fit_.predict(X, **sizes)
        return (
            (prediction.mean.copy(), prediction.sd.copy()) if return_std else prediction.mean.copy()
        )

    def score(
        self,
        X: Column,
        y: Column,
        sample_weight: Column = None,
        *,
        trials: Column = None,
        exposure: Column = None,
    ) -> float:
        """Return the R² of the predictions, which for counts are for these sizes."""
        predicted = self.predict(X, trials=trials, exposure=exposure)
        return r2_score(y, predicted, sample_weight=sample_weight)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the model and, if `deep`, its settings."""
        params = super().get_params(deep=False)
        if deep and is_dataclass(self.model):
            params |= {f"model__{f.name}": getattr(self.model, f.name) for f in fields(self.model)}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set the model, or settings of it."""
        nested = {k: v for k, v in params.items() if k.startswith("model__")}
        super().set_params(**{k: v for k, v in params.items() if k not in nested})
        if nested:
            self.model = replace(
                self._model, **{k.removeprefix("model__"): v for k, v in nested.items()}
            )
        return self

    def _get_linear_params(self) -> np.ndarray:
        """Return the intercept and then each feature's weight, or raise `AttributeError`."""
        check_is_fitted(self)
        result = self.fit_
        model = result.model
        if isinstance(model, Linear | Polynomial):
            has_intercept = model.has_intercept(get_estimate(result).data)
            terms = result.names[int(has_intercept) :]
            features = get_estimate(result).data.x.names
            if get_estimate(result).data.x.formula is not None:
                features = tuple(getattr(self, "feature_names_in_", ()))
            if sorted(terms) == sorted(features):
                intercept = result.params[0] if has_intercept else 0.0
                return np.array([intercept, *(result[name] for name in features)])
        raise AttributeError(
            "`coef_` and `intercept_` need a model with one coefficient for each feature of `X`; "
            f"{model!r} has other parameters. Use `fit_.params` and `fit_.names`."
        )

    @property
    def _model(self) -> Model:
        return Linear() if self.model is None else self.model

    def _get_validation_options(self) -> dict[str, Any]:
        # A formula accepts categorical columns, and validates them itself.
        has_formula = getattr(self.model, "formula", None)
        return {"skip_check_array": True} if has_formula else {"dtype": np.float64}

    def _attach_feature_names(self, X: Column) -> Column:
        if isinstance(X, np.ndarray) and hasattr(self, "feature_names_in_"):
            return dict(zip(self.feature_names_in_, X.T, strict=True))
        return X


def _check_row_alignment(arguments: dict[str, Column]) -> None:
    check_aligned({f"`{name}`": get_row_index(value) for name, value in arguments.items()})
