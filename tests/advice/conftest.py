from tests.engine.conftest import logs, rig  # noqa: F401
