"""Choosing between models by their errors on the same held-out rows."""

__lazy_modules__ = ["pandas"]

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import check_choice
from jaxreg.engine.random import Seed, resolve_seed
from jaxreg.estimates.estimate import Model
from jaxreg.estimates.record import NeedsFitError
from jaxreg.fitting.result import Fit, check_fit, get_estimate
from jaxreg.notes import Note, NoteCode, format_notes
from jaxreg.numerics.stacks import compute_norm, divide
from jaxreg.reports import SummaryMixin, build_summary, build_table
from jaxreg.validation.assign import assign_splits
from jaxreg.validation.binary_scores import AUC, list_binary_scores
from jaxreg.validation.candidate_losses import (
    CandidateLosses,
    SharedSplits,
    compute_candidate_losses,
)
from jaxreg.validation.candidates import Candidates, read_candidates, refit_with
from jaxreg.validation.context import list_held_fixed_notes, prefer_saved
from jaxreg.validation.result import Validation


@dataclass(frozen=True, eq=False)
class SelectionRecord:
    """The contents of a `Selection`. A loaded one has a `context` only if its fit was supplied."""

    fit: Fit
    name: str
    grid_names: tuple[str, ...]
    score: str
    losses: CandidateLosses
    context: SharedSplits | None
    saved: Mapping[str, Any] = field(default_factory=dict)
    """The summary that a file holds."""
    contents: Mapping[str, Any] | None = None
    """The file's record, from which to save the result again."""

    @cached_property
    def scores_and_influence(
        self,
    ) -> tuple[np.ndarray, Float[np.ndarray, "datasets models units"]]:
        """Each score, and each unit's contribution to its sampling error."""
        losses = self.losses.losses
        weights = self.losses.weights[:, None]
        if (is_unpredicted := np.isnan(losses).all(axis=1, keepdims=True)).any():
            losses = np.where(is_unpredicted, 0, losses)
            weights = np.where(is_unpredicted, 0, weights)
        total = weights.sum(axis=-1)
        n = np.count_nonzero(weights, axis=-1)
        mean = divide(losses.sum(axis=-1), total)
        power = 2 if self.score == "rmse" else 1
        scores = mean ** (1 / power)
        score_gradient = np.nan_to_num(divide(scores, power * mean * total))
        influence = losses - mean[..., None] * weights
        influence *= (score_gradient * np.sqrt(n / np.where(n > 1, n - 1, np.nan)))[..., None]
        return scores, influence

    @cached_property
    def stderr(self) -> np.ndarray:
        return compute_norm(self.scores_and_influence[1])

    @property
    def loss_sign(self) -> int:
        """The factor that makes a lower score the better one."""
        return -1 if self.score == AUC else 1

    @cached_property
    def best_indices(self) -> np.ndarray:
        return np.nan_to_num(self.loss_sign * self.scores_and_influence[0], nan=np.inf).argmin(
            axis=-1
        )

    @cached_property
    def one_se_indices(self) -> np.ndarray:
        scores = self.loss_sign * self.scores_and_influence[0]
        limit = (scores + np.nan_to_num(self.stderr))[np.arange(len(scores)), self.best_indices]
        sizes = np.where(scores <= limit[:, None], self.losses.param_counts.round(9), np.inf)
        return np.lexsort((scores, sizes))[:, 0]


@dataclass(frozen=True, eq=False, repr=False)
class Selection(SummaryMixin):
    """Models compared on the same splits. For a stack, each choice is a list of models.

    Standard errors treat the held-out rows, or groups, as independent. The best model's own
    score is optimistic, because it was chosen for being low.
    """

    models: dict[Any, Model]
    """The models that were compared, by their labels in `summary`."""
    score: str
    """The name of the score that ranks them."""
    seed: Seed | None
    """The seed that repeats random splits."""
    record: SelectionRecord
    """:meta private:"""

    @property
    def fit(self) -> Fit:
        """The fit whose data were used."""
        return self.record.fit

    @property
    def best(self) -> Any:
        """The model with the lowest error, or the highest AUC."""
        return self._get_models(self.record.best_indices)

    @property
    def one_se(self) -> Any:
        """The model with the fewest effective parameters within one standard error of the best."""
        return self._get_models(self.record.one_se_indices)

    def validation(self, label: Hashable) -> Validation:
        """Return the full result of the model with this label; its `fit` is that model's."""
        if isinstance(model := self.models[label], str):
            raise ValueError(
                f"A file cannot hold the code in {model}. Fit that model and use `cross_validate`; "
                "or if it is a point of a grid, load the selection with `fit=`."
            )
        if self.record.context is None:
            raise NeedsFitError
        return self.record.context.validate_fit(refit_with(self.fit, model))

    @prefer_saved
    def summary(self) -> "pd.DataFrame":
        """Return each model's error, and its paired difference from the best model's."""
        labels = list(self.models)
        stacked = self.fit.record.responses.stacking
        scores, influence = self.record.scores_and_influence
        best = np.arange(len(scores)), self.record.best_indices
        columns = {self.score: scores, "stderr": self.record.stderr}
        columns["difference"] = scores - scores[best][:, None]
        columns["difference_stderr"] = compute_norm(influence - influence[best][:, None])
        columns["parameters"] = self.record.losses.param_counts
        table = build_table(columns, labels, self.record.grid_names or "model", stacked)
        choices = (
            {}
            if stacked
            else {"best": self.record.best_indices[0], "one_se": self.record.one_se_indices[0]}
        )
        notes = list_held_fixed_notes(self.record.losses.held_fixed)
        if (failed := np.isnan(scores).any(axis=0)).any():
            names = format_truncated_list([labels[k] for k in np.flatnonzero(failed)])
            notes.append(Note(NoteCode.UNRANKED_MODELS, {"names": names}))
        if (
            unpredicted_count := np.count_nonzero(np.isnan(self.record.losses.losses).all(axis=1))
        ) > 0:
            notes.append(Note(NoteCode.UNPREDICTED_UNITS, {"count": unpredicted_count}))
        grid = f"{type(self.fit.model).__name__} by {', '.join(self.record.grid_names)}"
        title = f"{self.record.name}: {grid if self.record.grid_names else 'models'}"
        return build_summary(
            table, title, {k: labels[v] for k, v in choices.items()}, format_notes(notes)
        )

    def _get_models(self, indices: np.ndarray) -> Any:
        models = list(self.models.values())
        has_ranking = ~np.isnan(self.record.scores_and_influence[0]).all(axis=-1)
        chosen = [
            models[k] if is_ranked else None
            for k, is_ranked in zip(indices, has_ranking, strict=True)
        ]
        return chosen if self.fit.record.responses.stacked else chosen[0]


def select(
    fit: Fit,
    models: Candidates = None,
    *,
    splits: Any = None,
    score: str | None = None,
    seed: Seed | None = None,
    progress: bool | None = None,
    **grid: Any,
) -> Selection:
    """Cross-validate several models on the fit's data, all on the same splits.

    Parameters
    ----------
    models
        A list of models, or a dict from labels to models.
    splits, seed
        As for `cross_validate`. By default, leave-one-out.
    score
        ``"rmse"`` or ``"mae"``, of the pooled held-out predictions; or the fit's family's own,
        ``"deviance"`` or ``"check_loss"``. The default is the one that suits that family.
        Among `GP` models, ``"crps"`` also scores the predicted spread. A binomial fit also
        has ``"log_loss"``, ``"brier_score"`` and ``"auc"``.
    **grid
        In place of `models`: lists of settings for the fit's own model, such as ``degree=``,
        ``width=`` or ``ridge=``. Every combination is tried.

    Examples
    --------
    >>> import jaxreg
    >>> curved = jaxreg.datasets.anscombe().query("dataset == 'II'")
    >>> fit = jaxreg.fit(jaxreg.Polynomial(1), "x", "y", data=curved)
    >>> jaxreg.select(fit, degree=range(5)).one_se.degree
    2
    """
    candidates = read_candidates(check_fit(fit), models, grid)
    family = get_estimate(fit).family
    scores = ["rmse", "mae", family.score_name, *list_binary_scores(family), "crps"]
    score = check_choice("score", score or family.score_name, dict.fromkeys(scores))
    seed, key = resolve_seed(seed)
    shared = SharedSplits(None, "Leave-one-out", progress)
    if splits is not None:
        shared = SharedSplits(*assign_splits(splits, get_estimate(fit).data, key), progress)
    losses = compute_candidate_losses(fit, candidates, shared, score, list(grid) == ["ridge"])
    record = SelectionRecord(fit, shared.name, tuple(grid), score, losses, shared)
    selection = Selection(candidates, score, None if splits is None else seed, record)
    if selection.best is None:
        raise ValueError("Every model failed in some split. Use splits with more training rows.")
    return selection
