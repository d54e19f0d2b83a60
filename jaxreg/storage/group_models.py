"""Saving the random terms of a posterior, and rebuilding its model without running saved code."""

__lazy_modules__ = ["jaxreg.data.term_columns"]

import ast

import numpy as np

from jaxreg.bayes.model import read_priors
from jaxreg.bayes.multilevel.priors import MultilevelPriors
from jaxreg.bayes.priors import Priors
from jaxreg.data.observations import Observations
from jaxreg.data.term_columns import parse_terms
from jaxreg.estimates.bayesian import INTERCEPT
from jaxreg.fitting.result import Fit, get_estimate
from jaxreg.storage.identity import compute_checksum, matches_checksum
from jaxreg.storage.values import Record

_FUNCTIONS = frozenset(
    """
    C I Q abs bs cc center cos cr cs exp exp10 exp2 log log10 log1p log2 maximum minimum poly scale
    sin sqrt standardize tanh where
    """.split()  # noqa: SIM905
)
_CONTRASTS = frozenset(["diff", "helmert", "poly", "sum", "treatment"])
_OPERATIONS = ast.BinOp | ast.UnaryOp | ast.Compare | ast.List | ast.Tuple | ast.keyword


def pack_group_model(priors: Priors, points: np.ndarray) -> Record | None:
    """Describe any random slopes of the model of `priors`, whose draws are `points`."""
    if not isinstance(priors, MultilevelPriors):
        return None
    model = priors.model
    return {
        "formula": model.terms.formula,
        "terms": list(model.terms.names),
        "retained_terms": model.retained_terms,
        "checksum": compute_checksum(model.group_columns),
        "coordinates": points[..., -len(model.terms.scale_names) :].mT,
    }


def read_group_term_names(contents: Record) -> tuple[str, ...]:
    """Return the terms that vary between groups in a posterior's file."""
    if (group_model := contents.get("group_model")) is not None:
        return tuple(group_model["terms"])
    return () if contents["group_effects"] is None else (INTERCEPT,)


def restore_priors(contents: Record, fit: Fit, draws: np.ndarray) -> tuple[Priors, np.ndarray]:
    """Return the default priors of a file's model, and its `draws` as the priors' arguments."""
    if (group_model := contents.get("group_model")) is None:
        group_effects = None if contents["group_effects"] is None else "random"
        return read_priors(fit, None, group_effects), draws
    formula = group_model["formula"]
    _check_formula(formula, get_estimate(fit).data)
    priors = read_priors(fit, None, formula, group_model["retained_terms"])
    model = priors.model
    if list(model.group_term_names) != group_model["terms"] or not matches_checksum(
        compute_checksum(model.group_columns), group_model["checksum"]
    ):
        raise ValueError(
            f"`fit` is not the one that was saved: the columns of `group_effects={formula!r}` "
            "differ."
        )
    coordinates = group_model["coordinates"]
    return priors, np.concatenate([draws[:, : -coordinates.shape[1]], coordinates], axis=1)


def _check_formula(formula: str, data: Observations) -> None:
    """Raise unless each factor is arithmetic on columns, with only the listed functions."""
    for expression in parse_terms(formula, data).expressions.values():
        tree = ast.parse(expression.source, mode="eval").body
        if not _is_arithmetic(tree, set(expression.identifiers.values())):
            raise ValueError(
                f"The file's `group_effects` has the term {expression.name!r}, and `load` runs no "
                "code from a file. Load it without `fit`; or make that term a column of the table, "
                "and sample again."
            )


def _is_arithmetic(node: ast.AST, columns: set[str]) -> bool:
    match node:
        case ast.Constant() | ast.operator() | ast.unaryop() | ast.cmpop() | ast.Load():
            return True
        case ast.Name(id=name):
            return name in columns or name in _FUNCTIONS
        case ast.Attribute(value=ast.Name(id="np"), attr=name):
            return name in _FUNCTIONS or name == "pi"
        case ast.Attribute(value=ast.Name(id="contr"), attr=name):
            return name in _CONTRASTS
    return isinstance(node, _OPERATIONS | ast.Call) and all(
        _is_arithmetic(child, columns) for child in ast.iter_child_nodes(node)
    )
