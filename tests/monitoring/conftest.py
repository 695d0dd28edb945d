import pytest

from tests.monitoring.browser import CHROMIUM, Browser
from tests.monitoring.proxied import proxied_site


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH, such as Debian's package of that name")
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    chromium.complaints.clear()
    chromium.urls.clear()
    yield chromium
    chromium.open("about:blank")
    assert not chromium.complaints


@pytest.fixture(scope="session")
def running_site(smollm_dir):
    with proxied_site(smollm_dir) as site:
        yield site


@pytest.fixture
def site(running_site):
    running_site.reset()
    return running_site
