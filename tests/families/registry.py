"""Every exported family under each of its links, with data drawn from NumPy alone."""

import inspect

import numpy as np

from jaxreg import families
from jaxreg.families.linked import LinkedFamily


def list_families(include_identity=False):
    """Instantiate each family in `families.__all__`, so that exporting one adds it to the tests."""
    instances = []
    for name in families.__all__:
        family_type = getattr(families, name)
        if inspect.isabstract(family_type):
            continue
        if not issubclass(family_type, LinkedFamily):
            instances.append(family_type())
            continue
        links = (
            [*family_type.link_names, "identity"] if include_identity else family_type.link_names
        )
        instances += [family_type(link).resolve_link(False) for link in dict.fromkeys(links)]
    return instances


def make_data(family, row_count=40, seed=3):
    """Return x, responses that `family` accepts, and the arguments of `fit` that go with them."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (row_count, 2))
    predictor = x @ [0.5, -0.3]
    sizes = rng.integers(2, 9, row_count)
    if family.size_name == "trials":
        return x, rng.binomial(sizes, 0.3 * np.exp(predictor)), {"trials": sizes}
    noisy_mean = 3 * np.exp(predictor) * rng.gamma(4, 1 / 4, row_count)
    if family.size_name == "exposure":
        return x, rng.poisson(noisy_mean * sizes), {"exposure": sizes}
    return x, noisy_mean, {"weights": sizes}
