import pytest

from dicomnode.synthetic.archive import TUMOURS, generate_lesion_case, generate_petct_case
from tests.web.browser import launch_chromium
from tests.web.servers import READER_TOKEN, TOKEN, WEB_SETTINGS, WebNode


@pytest.fixture(scope="session")
def lesions():
    kinds = ["solid", "solid", "spiculated", "ground-glass", "solid"]
    return [generate_lesion_case(number, kind, small=True) for number, kind in enumerate(kinds, 1)]


@pytest.fixture(scope="session")
def petcts():
    return [generate_petct_case(11 + i, TUMOURS[i], small=True) for i in range(2)]


@pytest.fixture(scope="session")
def node(tmp_path_factory, lesions, petcts):
    with WebNode(tmp_path_factory.mktemp("web"), web=WEB_SETTINGS) as running:
        running.send([dataset for case in lesions + petcts for dataset in case.datasets])
        running.wait_until_idle()
        yield running


@pytest.fixture(scope="module")
def http(node):
    """A client with the administrator's token, for a module's own `node` if it defines one."""
    with node.create_client(TOKEN) as client:
        yield client


@pytest.fixture(scope="session")
def reader(node):
    with node.create_client(READER_TOKEN) as client:
        yield client


@pytest.fixture
def anonymous_client(node):
    with node.create_client() as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as running:
        yield running
