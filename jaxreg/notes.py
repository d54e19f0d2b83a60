"""The notes below a summary, as codes and values. Text is made only when a summary is built."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, unique

_QUANTILE_TAIL = (
    "Only about {tail_count:.2g} rows lie beyond this quantile, so its errors are rough."
)
_ERROR_BARS = "The intervals rest on the error bars given as `{argument}`, not on the scatter."
_OVERDISPERSION = "The counts scatter {ratio:.3g} times as much as the family allows, "
_RANK = "The rank is {ranks} of {param_count}, with the intercept, at rcond={rcond:g}."
_FAILED_REFITS = (
    "Refits that failed: {failures}. They {treatment} each interval, and are left out of bias and "
    "stderr."
)


@unique
class NoteCode(Enum):
    """Each value is a template for `str.format`. Code that reacts to a note compares its code."""

    STORED = ""

    # Fits.
    FAILED_FITS = "Fits that failed: {failures}."
    DROPPED_ROWS = "Rows dropped for missing values: {count:,}."
    UNIDENTIFIED_BY_GROUPS = (
        "Where one group alone determines an estimate, comparing groups cannot measure its error, "
        "which is then NaN."
    )
    ERROR_BARS = _ERROR_BARS
    CONTRADICTED_ERROR_BARS = (
        _ERROR_BARS + " The two disagree: the scatter is {ratio:.3g} times the error bars.{remedy}"
    )
    OVERDISPERSED_INTERVALS = (
        _OVERDISPERSION
        + 'so these intervals are too narrow. The default, `covariance="auto"`, allows for it.'
    )

    # Models and families.
    RIDGE = (
        "With ridge={ridge:g}, errors and intervals are those of the penalised coefficients, which "
        "are shrunk toward 0."
    )
    FULL_RANK = _RANK
    REDUCED_RANK = (
        _RANK + " The heights are those of least norm, and their errors ignore that choice."
    )
    AT_BOUND = (
        "On a bound: {names}. Standard errors ignore bounds, so prefer profile or percentile "
        "intervals."
    )
    VANISHED_TERM = "A bound removes the term that holds {names}, so any value fits equally well."
    DISCONTINUITY = (
        "The best fit is an infinitely steep step between neighbouring values of x, so {names} "
        "have no standard errors. `bootstrap` gives their limits."
    )
    HOST_FUNCTION = (
        "JAX cannot trace `f`, so it runs on the host, with numerical derivatives. Written with "
        "`jax.numpy`, it would be faster."
    )
    HOST_ERROR = "At some trial parameters, which count as infeasible, `f` raised {error}"
    MEAN_AT_BOUND = (
        "Some fitted probabilities are 1, on the boundary of the log link. Standard errors are "
        "then approximate, so prefer profile or bootstrap intervals."
    )
    ABSORBED_EFFECTS = "Absorbed: {terms}, with {rank:,} independent effects."
    SINGLETONS = (
        "Singletons: {count:,}. Such a row is alone in its level, and does not affect the slopes "
        "or their errors."
    )
    ZERO_LEVELS = (
        "Separated rows, whose y and fitted mean are 0: {row_count:,}. They do not affect the "
        "slopes. Levels with only such rows, whose effect is -inf: {level_count:,}."
    )
    APPROXIMATE_LEVERAGE = (
        "With over {limit:,} levels outside the largest effect, their leverages are approximate."
    )
    ZERO_SCALE = "Most rows lie exactly on the curve, so the noise sd and the errors are 0."
    SPARSE_QUANTILE_TAIL = _QUANTILE_TAIL
    EMPTY_QUANTILE_TAIL = _QUANTILE_TAIL + " With under 1, they are NaN."

    # Gaussian processes.
    UNDETERMINED_HYPERPARAMETERS = "{reason}: {names}.{remedy}"
    SECONDARY_OPTIMUM = (
        "A second optimum with {values} has a log likelihood within {gap:.2g} of the best. These "
        "intervals can miss it; `posterior` weighs both."
    )
    SECONDARY_OPTIMA = (
        "A second optimum is nearly as good in {count:,} of the fits. These intervals can miss it; "
        "`posterior` weighs both."
    )
    NO_SIGNAL = "{subject} no better than the mean and noise alone: this kernel finds no curve."
    JITTER = (
        "Jitter: the noise variance is raised to {jitter:.2g} of the kernel's, the least that can "
        "be told from 0."
    )
    SPARSE_APPROXIMATION = (
        "Sparse, with {count:,} inducing points, so log_likelihood is a lower bound. They miss a "
        "variance of {variance_ratio:.2g} times the noise's{consequence}."
    )

    # Functions of a fit.
    NO_GRADIENT = "Not differentiable at the estimate, and so with no standard error: {names}."
    ZERO_GRADIENT = (
        "Constant near the estimate, and so with a standard error of 0: {names}. Unless that holds "
        "everywhere, use `bootstrap`."
    )

    EFFECT_BASELINES = "Differences are from {baselines}."
    EFFECT_SIZES = "Effects are for one {unit}, and rows are weighted by their `{size_name}`."
    EXTRAPOLATED_READINGS = "Beyond the range of the data, and so extrapolated: {names}."
    UNREACHED_READINGS = (
        "NaN, because the reading is missing or the curve never reaches it: {names}."
    )
    AMBIGUOUS_READINGS = (
        "NaN, because the curve reaches the reading more than once: {names}. Pass `within`."
    )
    RESCALED_READINGS = (
        "The residuals suggest uneven noise, so the spread of these draws follows the fit's "
        "prediction band. `noise=` would estimate it within the posterior."
    )
    NON_MONOTONE_CURVE = (
        "The curve is not monotone in {column}, so a reading may have another solution outside the "
        "range that was searched."
    )

    # Bootstraps.
    SMALL_STRATUM = (
        "The smallest stratum has {size}. Resampling within a stratum of m shows only (m - 1)/m of "
        "its variance, so these intervals may be too narrow."
    )
    FAILED_REFITS = _FAILED_REFITS
    DIVERGED_REFITS = (
        _FAILED_REFITS + " A parameter that ran away counts only at the end that it ran to."
    )
    UNDEFINED_DERIVED_DRAWS = "Draws lost in `derive`: {failures}."
    BLOCK_LENGTH = "The mean block length is {length:.3g}."
    FLOAT32 = "The refits were summed in float32."
    SIMULATED_FROM_TRUTH = (
        "Simulated from the stated truth: the limits show how estimates would scatter, and are not "
        "confidence intervals."
    )
    TOO_FEW_RESAMPLES = "These intervals need at least {count:,} resamples."
    NUISANCE_METHOD = "The interval for {name} is {method}."
    FEW_INFORMATIVE_UNITS = (
        "For {names}, too few groups or rows carry the estimate to resample, so the interval is "
        "the fit's own."
    )
    INFINITE_DRAWS = "Infinite draws, which leave bias and stderr undefined: {count:,}."
    CLIPPED_LIMIT = "A limit lies beyond the draws, and was held back. Use more resamples."
    LIMIT_AMONG_FAILURES = (
        "A limit of {names} lies among the failed refits, and was found without them."
    )
    CALIBRATION_FLOOR = (
        "Calibration reached its widest level: few rows carry an estimate, and it may undercover."
    )

    # Tests.
    UNTESTED_DATASETS = (
        "Data sets with no test: {count:,}. Their fit failed, or does not determine the statistic."
    )
    ADJUSTED_RATIO = (
        "`p_value` allows for {errors}. `classical_p_value` takes the model's noise as stated."
    )
    UNADJUSTED_RATIO = (
        "A test of the noise, or of absorbed effects, takes the model's noise as stated."
    )
    BOUNDARY_NULL = (
        "The reduced model has {name} at its bound, so the p-value is that of an equal mixture of "
        "two chi-square distributions."
    )
    UNIDENTIFIED_NULL = (
        "Under the hypothesis, some parameter has no effect on the curve. `p_value` counts the "
        "model's search over it as {count:.3g} independent trials, but cannot allow for a `start` "
        "that was chosen by looking at the data."
    )
    FAILED_TEST_REFITS = "Refits that failed, and count as extreme: {count:,}."

    # Posteriors.
    PRIORS = "Priors{scope}: {priors}."
    INFLUENTIAL_PRIOR = "The prior noticeably moves or narrows {names}."
    RESAMPLED_CHAINS = "{subject} sampled again with smaller steps, to pass the diagnostics."
    FAILED_DATASETS = "Data sets that failed: {failures}."
    FAILED_CHAINS = "These chains failed their diagnostics. Do not use them for inference."
    NAN_DRAWS = "{count:,} draws are NaN, and count at both ends of each interval."

    # Validation.
    TOO_FEW_FOR_BAND = "A finite band at this level needs at least {count:,} {units}."
    FAILED_SPLITS_IN_BAND = "Splits that failed: {failures}. Their rows count as infinite errors."
    UNDEFINED_PREDICTIONS = (
        "Undefined, and left out of the held-out scores: {rows}, counting from 0. Splits that "
        "failed: {failures}."
    )
    UNKNOWN_LEVELS = (
        "Held-out rows whose fixed effects their split does not determine, and that are left out "
        "of the scores: {count:,}."
    )
    EXTRAPOLATION = "Outside their training range: {count:,} of {total:,} held-out points."
    HELD_FIXED = "Learned from all rows, and held fixed in each split: {items}."
    UNRANKED_MODELS = "Not ranked, because the fit failed in some split: {names}."
    UNPREDICTED_UNITS = "Left out, because no model could predict them: {count:,} rows or groups."


@dataclass(frozen=True)
class Note:
    """One remark on a result."""

    code: NoteCode
    values: Mapping[str, object] = field(default_factory=dict)
    saved_text: str | None = None
    """The text as a file holds it, in which case there are no `values`."""

    @classmethod
    def from_text(cls, text: str) -> "Note":
        """Wrap the `text` of a note that a file holds."""
        return cls(NoteCode.STORED, saved_text=text)


def format_notes(notes: Iterable[Note]) -> list[str]:
    """Return the text of each distinct note, in order."""
    return list(
        dict.fromkeys(note.saved_text or note.code.value.format_map(note.values) for note in notes)
    )
