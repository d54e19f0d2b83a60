"""The manual's examples and tables, the tour, and the bundled data."""

import re

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.__main__ import main
from jaxreg.resampling.schemes import get_scheme_names, unregister_scheme
from tests.helpers import SCHEMES, make_groups, make_regression_data
from tests.manual_pages import (
    ROOT,
    read_anchors,
    read_page,
    read_table,
    read_verb_table,
    strip_code_blocks,
)

pytestmark = pytest.mark.extended

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
MODELS = {
    "Linear": jaxreg.Linear(),
    "Polynomial": jaxreg.Polynomial(2),
    "RadialBasis": jaxreg.RadialBasis(2.0),
    "Curve": jaxreg.Curve(lambda x, a, b: a + b * x + (b * x) ** 3 / 50, [1, 1]),
    "GP": jaxreg.GP(),
    "noise=": jaxreg.Linear(noise=jaxreg.noise.LogLinear("~ x")),
}


def run_examples(text):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), names)
    return names


def read_equivalents(library):
    section = read_page("reference/migrating.md").split(f"\n## {library}\n")[1]
    rows = read_table(section, r"\S+")[1]
    assert rows
    return [[re.findall(r"`(.*?)`", cell) for cell in row] for row in rows]


def simulate_data(key, scenario):
    x, y = make_regression_data(d=1)
    return x, y + 0.1 * jax.random.normal(key, y.shape)


def run_verb(verb, model):
    x, y = make_regression_data(d=1)
    if verb == "fit_many":
        return jaxreg.fit_many(model, x.T, [y, -y]).interval()
    fit = jaxreg.fit(model, x, y, groups=make_groups(verb))
    if verb == "study":
        truth = dict(zip(fit.names, fit.params, strict=True))
        return (
            jaxreg.study(simulate_data, {"model": model}, truth=truth, n_datasets=2, seed=0)
            .rows()
            .estimate
        )
    if verb == "check_coverage":
        return jaxreg.check_coverage(fit, 2, methods="analytic", seed=0).rows()["estimate"]
    if verb in SCHEMES:
        return jaxreg.bootstrap(fit, 99, scheme=verb, seed=0).interval(method="percentile")
    return {
        "fit": fit.interval,
        "predict": lambda: fit.predict(x).prediction_band(),
        "cross_validate": lambda: jaxreg.cross_validate(fit, jaxreg.splits.KFold(3)).predictions,
        "select": lambda: jaxreg.select(fit, [model, jaxreg.Polynomial(0)]).summary().to_numpy(),
        "check_residuals": lambda: jaxreg.check_residuals(fit)["statistic"],
        "posterior": lambda: jaxreg.posterior(fit, seed=0).interval(),
        "wald_test": lambda: fit.wald_test(fit.names[-1:]).p_value,
        "bootstrap_test": lambda: jaxreg.bootstrap_test(fit, fit.names[-1:], 99, seed=0).p_value,
        "likelihood_ratio_test": lambda: (
            jaxreg.likelihood_ratio_test(jaxreg.fit(jaxreg.Polynomial(0), x, y), fit).p_value
        ),
        "derive": lambda: fit.derive(lambda params: 2 * params[fit.names[-1]]).interval(),
        "marginal_effects": lambda: fit.marginal_effects().interval(),
        "invert": lambda: fit.invert(fit.predict([0.0]).mean, within=(-0.1, 0.1)).params,
        "loo": lambda: jaxreg.loo(fit).predictions,
    }[verb]()


def mark_cell(verb, model, answer):
    return pytest.param(verb, model, answer, marks=[pytest.mark.optimized] if model == "GP" else [])


@pytest.mark.parametrize(
    ("verb", "model", "answer"), [mark_cell(*cell) for cell in read_verb_table()]
)
def test_verb_by_model_table_is_true(verb, model, answer):
    if answer.startswith("yes"):
        assert np.isfinite(run_verb(verb, MODELS[model])).all()
    else:
        with pytest.raises(ValueError, match=r"[Uu]se "):
            run_verb(verb, MODELS[model])


def test_verb_by_model_table_is_complete():
    verbs, models, _ = map(set, zip(*read_verb_table(), strict=True))
    assert models == set(MODELS) and verbs >= set(SCHEMES)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def mark_page(page):
    marks = [pytest.mark.optimized] if page.name in ("curves.md", "spectra.md", "gp.md") else []
    return pytest.param(page, marks=marks, id=get_page_id(page))


@pytest.fixture
def restore_schemes():
    original_names = set(get_scheme_names())
    yield
    for name in set(get_scheme_names()) - original_names:
        unregister_scheme(name)


@pytest.mark.usefixtures("restore_schemes")
@pytest.mark.parametrize("page", [mark_page(page) for page in PAGES])
def test_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_examples(page.read_text(encoding="utf-8"))
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_and_anchors_resolve(page):
    prose = strip_code_blocks(page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_anchors(target), f"{path}#{anchor}"


@pytest.fixture(scope="module")
def evaluate():
    names = run_examples(read_page("reference/migrating.md"))
    return lambda expression: np.asarray(eval(expression, names), float)


# The peers' searches stop at about 1e-5, and `curve_fit` takes finite differences.
@pytest.mark.parametrize(
    ("library", "rtol"), [("`curve_fit`", 1e-4), ("statsmodels", 1e-5), ("scikit-learn", 1e-9)]
)
def test_other_libraries_give_what_the_manual_says(evaluate, library, rtol):
    for (peer_expression,), (expression,) in read_equivalents(library):
        assert_allclose(
            evaluate(expression),
            evaluate(peer_expression),
            rtol=rtol,
            err_msg=expression,
            strict=True,
        )


def test_scipy_s_bootstrap_gives_what_the_manual_says(evaluate):
    for (peer_expression,), (expression,) in read_equivalents("`scipy.stats.bootstrap`"):
        if "interval" in expression:
            error = evaluate(expression.replace("interval", "interval_error"))
        else:
            error = evaluate(expression) / np.sqrt(2 * 9999)
        assert (
            abs(evaluate(expression) - evaluate(peer_expression)) < 4 * np.sqrt(2) * error
        ).all(), expression


def test_the_counterparts_of_r_s_boot_run(evaluate):
    for _, expressions in read_equivalents("R's boot"):
        assert all(np.isfinite(evaluate(item)).all() for item in expressions), expressions


@pytest.mark.optimized
def test_tour_reports_each_step(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corner.png").write_text("mine")
    main()
    assert (tmp_path / "corner.png").read_text() == "mine"
    assert plt.imread(tmp_path / "corner-2.png").std() > 0
    output = capsys.readouterr().out
    for part in (
        "Linear fit",
        "10,000 pairs resamples",
        "Study of",
        "Leave-one-out",
        "one_se",
        "unequal variance",
        "GP fit",
        "Device",
        "refits a second",
    ):
        assert part in output


def test_anscombe_sets_share_the_published_line():
    for _, table in jaxreg.datasets.anscombe().groupby("dataset"):
        fit = jaxreg.fit(jaxreg.Linear(), "x", "y", data=table, covariance="classical")
        assert_allclose([*fit.params, fit.stderr[1], fit.r2], [3, 0.5, 0.118, 0.667], atol=0.003)


@pytest.mark.parametrize("name", ["anscombe", "co2", "engel", "puromycin", "stackloss"])
def test_data_sets_carry_their_credit(name):
    assert re.search(r"\(\d{4}\)", getattr(jaxreg.datasets, name)().attrs["credit"])
