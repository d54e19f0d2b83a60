"""Validation of a logistic model, and simulation studies."""

import jax
import numpy as np
from jax import Array

import jaxreg
from benchmarks.gpu.tasks.base import Answer, Data, Task
from benchmarks.gpu.tasks.data import LOGISTIC, simulate_logistic
from benchmarks.timing import simulate_regression
from jaxreg.splits import KFold
from jaxreg.studies import Bootstrapped


class LogisticValidation(Task):
    """A task whose result is held-out predictions or scores, which are compared as ratios."""

    smoke_row_count = 100

    def simulate_data(self) -> Data:
        return simulate_logistic(self.row_count, self.param_count)

    def summarize_result(self, result: np.ndarray) -> Answer:
        return Answer(result, np.abs(result))


class LeaveOneOut(LogisticValidation):
    description = "Logistic `loo`, n={row_count:,}, p={param_count}"
    unit = "rows"

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return jaxreg.loo(jaxreg.fit(LOGISTIC, x, y)).predictions

    def measure_work(self, result: np.ndarray) -> float:
        return len(result)


class CrossValidation(LogisticValidation):
    description = "Logistic `cross_validate`, {count:,} folds, n={row_count:,}, p={param_count}"
    unit = "folds"

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        splits = KFold(10, repeats=self.count // 10)
        return jaxreg.cross_validate(jaxreg.fit(LOGISTIC, x, y), splits, seed=0).scores().to_numpy()


class RidgeSelection(LogisticValidation):
    description = (
        "Logistic `select` of 5 ridges, {count:,} folds each, n={row_count:,}, p={param_count}"
    )
    unit = "folds"

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        splits = KFold(10, repeats=self.count // 10)
        ridges = [0.01, 0.1, 1, 10, 100]
        selection = jaxreg.select(jaxreg.fit(LOGISTIC, x, y), splits=splits, seed=0, ridge=ridges)
        return selection.summary()[selection.score].to_numpy()


class StudyTask(Task):
    """A task whose result is the interval of each data set, method and parameter."""

    unit = "data sets"
    smoke_count = 4

    def summarize_result(self, result: np.ndarray) -> Answer:
        return Answer.from_limits(result)


class CoverageCheck(StudyTask):
    description = "`check_coverage` of 3 methods on {count:,} data sets, n={row_count:,}"

    def simulate_data(self) -> Data:
        return simulate_regression(self.row_count, self.param_count)

    def run_jaxreg(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        fit = jaxreg.fit(jaxreg.Linear(), x, y)
        methods = ["analytic", "percentile", "studentized"]
        check = jaxreg.check_coverage(fit, self.count, methods=methods, seed=0)
        return check.rows()[["lower", "upper"]].to_numpy()


def _simulate_heteroscedastic_line(key: Array, scenario: dict[str, int]) -> tuple[Array, Array]:
    x, noise = jax.random.normal(key, (2, scenario["row_count"]))
    return x, 1 + 2 * x + abs(x) * noise


class DefaultIntervalStudy(StudyTask):
    description = "A `study` of the default interval on {count:,} data sets, n={row_count:,}"

    def simulate_data(self) -> Data:
        # Simulation is part of the timed job.
        return ()

    def run_jaxreg(self) -> np.ndarray:
        study = jaxreg.study(
            _simulate_heteroscedastic_line,
            {"default": Bootstrapped(jaxreg.Linear(), 999)},
            truth={"x": 2},
            scenarios=[{"row_count": self.row_count}],
            n_datasets=self.count,
            seed=0,
        )
        return study.rows()[["lower", "upper"]].to_numpy()
