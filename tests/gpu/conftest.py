import pytest
import torch

from tests.support.gpu import DTYPES, load_as_on_a_card, triton_kernels


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning"))  # NumPy's, on lanes that are masked


@pytest.fixture(params=DTYPES, ids=str)
def kernels(request):
    torch.manual_seed(0)
    return triton_kernels(request.param)


@pytest.fixture
def triton(monkeypatch):
    """The class of the kernels, which a load now takes on any device."""
    return load_as_on_a_card(monkeypatch)
