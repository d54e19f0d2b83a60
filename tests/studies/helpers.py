"""Running a study's script as a user would, and observing its store."""

import linecache

from pandas.testing import assert_frame_equal

import jaxreg


def execute_script(source, path=None):
    """Return the globals of a script. Without a `path`, its functions have no source."""
    if path is not None:
        path.write_text(source)
        linecache.clearcache()
    namespace = {"__name__": "__main__"}
    exec(compile(source, str(path or "<input>"), "exec"), namespace)
    return namespace


def run_script(namespace, **changes):
    return jaxreg.study(**namespace["settings"] | changes)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_same_rows(first, second):
    assert_frame_equal(first.rows(), second.rows(), rtol=1e-11)
