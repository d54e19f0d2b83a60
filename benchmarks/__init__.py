"""Benchmarks of jaxreg against the fastest comparable libraries (its peers)."""

import os

# Code that jaxreg cached in an earlier run would hide the compilation time of a first call.
if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
