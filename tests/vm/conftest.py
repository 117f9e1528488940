from collections.abc import Generator, Iterator

import pytest
from cluster import Cluster
from guest import Guest, boot


def _lifetime(fixture_name: str, config: pytest.Config) -> str:
    """Long tests take their machine apart, so each file of them gets a new one. The others share one."""
    return "session" if config.option.markexpr == "not long" else "module"


@pytest.fixture(scope=_lifetime)
def guest() -> Iterator[Guest]:
    with boot() as guest:
        yield guest


@pytest.fixture(scope=_lifetime)
def installed(guest: Guest) -> Cluster:
    return Cluster(guest)


@pytest.fixture
def cluster(installed: Cluster) -> Iterator[Cluster]:
    yield installed
    # So that one failure does not fail the later tests.
    for allocation in installed.allocations():
        installed.root.run(f"allot revoke --force {allocation['id']}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Function) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and (guest := item.funcargs.get("guest")):
        report.sections.append(("The machine's logs", guest.logs()))
    return report
