import pytest


@pytest.fixture(params=["http", "grpc"])
def url(request, receiver):
    """The receiver's address, over each protocol in turn."""
    return receiver.url if request.param == "http" else receiver.grpc_url
