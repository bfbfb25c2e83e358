import pytest


def pytest_configure(config):
    if not config.getoption("nbval", False):
        return
    if not config.option.nbval_kernel_name:
        config.option.nbval_current_env = True
    if config.getoption("dist", None) == "load":
        config.option.dist = "loadfile"  # a notebook's cells share one kernel


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """Starts kernels without progress bars, which only a slow run would show."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TQDM_DISABLE", "1")
        return (yield)
