import pytest

from tests.payloads.node import Node


@pytest.fixture
def node(grid, scratch, broker_name):
    node = Node(grid, scratch, broker_name)
    yield node
    if node.process and node.process.poll() is None:
        node.signal("TERM")
        node.process.wait(timeout=60)
    node.withdraw_order()
    if node.process:
        print(*((scratch / name).read_text()[-4000:] for name in ("stdout", "stderr")))
