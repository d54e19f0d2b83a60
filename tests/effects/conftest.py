import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture(scope="package")
def table():
    """Return 240 rows with two numbers, a category, a Boolean and three kinds of response."""
    rng = np.random.default_rng(5)
    data = pd.DataFrame({"x": rng.normal(size=240), "z": rng.lognormal(size=240)})
    data["site"] = rng.choice(["a", "b", "c"], 240)
    data["flag"] = rng.random(240) < 0.4
    predictor = 0.7 * data.x - 0.4 * np.log(data.z) + 0.6 * (data.site == "b") - 0.5 * data.flag
    data["y"] = predictor + rng.normal(size=240)
    data["event"] = (rng.random(240) < expit(predictor)).astype(int)
    data["count"] = rng.poisson(np.exp(predictor))
    return data


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")
