"""The tasks of the GPU benchmark, their sizes and their order."""

from collections.abc import Collection, Sequence

from benchmarks.gpu.tasks import bootstraps, fits, posteriors, validations
from benchmarks.gpu.tasks.base import JAX_CPU, JAX_GPU, TORCH_GPU, Backend, Implementation, Task

type Stage = Sequence[Task]
type Measurement = tuple[Task, Implementation]

# The CPU runs the same sizes, so each job should take at most a few seconds on 16 cores.
STAGES: tuple[Stage, ...] = (
    # The rate targets, and placement.
    (
        bootstraps.PairsBootstrapWithLstsq("pairs", 2_000_000, 1000, 10, target_rate=30e6),
        fits.CurveStack("curve-stack", 500_000, 100, target_rate=5e6),
        bootstraps.CalibratedStack("calibrated", 4000, 40, target_rate=1e5),
        bootstraps.DefaultBootstrap("small-bootstrap", 9999, 40, is_small=True),
        fits.CurveProfile("small-curve", 1, 100, is_small=True),
    ),
    # Every other verb.
    (
        fits.LinearStack("linear-stack", 200_000, 50, 5),
        bootstraps.LogisticBootstrap("glm-bootstrap", 2000, 10_000, 20),
        bootstraps.CurveBands("bands", 100_000, 100),
        validations.LeaveOneOut("loo", 1, 10_000, 20),
        validations.CrossValidation("cross-validate", 1000, 5000, 20),
        validations.RidgeSelection("select", 200, 5000, 20),
        validations.CoverageCheck("check-coverage", 2000, 40),
        validations.DefaultIntervalStudy("study", 1000, 40),
        posteriors.LogisticPosterior("logistic-posterior", 1, 20_000, 20),
        fits.ExactGP("gp", 1, 2000, 5),
    ),
    # Other models and shapes.
    (
        bootstraps.CurveBootstrap("curve-bootstrap", 500_000, 100),
        posteriors.LineStackPosterior("posterior-stack", 1000, 50),
        fits.GPStack("gp-stack", 1000, 50, 1),
        fits.SeriesGP("series-gp", 1, 1_000_000, 1),
        fits.SparseGP("sparse-gp", 1, 50_000, 2),
        posteriors.LinePosterior("small-posterior", 1, 100, is_small=True),
        fits.ExactGP("small-gp", 1, 100, 1, is_small=True),
    ),
    (
        bootstraps.PairsBootstrap("pairs-tall", 10_000, 100_000, 10),
        bootstraps.PairsBootstrap("pairs-wide", 10_000, 2000, 100),
        bootstraps.PairsBootstrap("pairs-float32", 2_000_000, 1000, 10, precision="float32"),
    ),
)
TASK_NAMES = [task.name for stage in STAGES for task in stage]


def select_stages(names: Collection[str], smoke: bool) -> list[Stage]:
    """Return `STAGES` with only the tasks in `names`, at tiny sizes if `smoke`."""
    return [
        [task.shrink_for_smoke_test() if smoke else task for task in stage if task.name in names]
        for stage in STAGES
    ]


def schedule_measurements(stages: Sequence[Stage]) -> list[tuple[Backend, list[Measurement]]]:
    """Return the measurements in order, grouped by the worker process that runs them.

    A process takes seconds to start, so one runs all of a stage's measurements on its backend.
    """
    schedule = []
    for stage in stages:
        groups: dict[Backend, list[Measurement]] = {JAX_GPU: [], TORCH_GPU: [], JAX_CPU: []}
        for task in stage:
            for implementation in task.implementations:
                groups[implementation.backend].append((task, implementation))
        schedule += [(backend, group) for backend, group in groups.items() if group]
    return schedule
