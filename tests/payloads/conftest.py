import pytest

from tests.payloads.glideins import User
from tests.payloads.node import Node


@pytest.fixture
def node(grid, scratch, broker_name):
    node = Node(grid, scratch, broker_name)
    yield node
    if node.process and node.process.poll() is None:
        node.signal("TERM")
        node.process.wait(timeout=60)
    node.withdraw_order()


@pytest.fixture
def user(grid, scratch, broker_name):
    user = User(grid, scratch, broker_name)
    yield user
    user.remove_jobs()
