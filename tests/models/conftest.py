from tests.artifacts.conftest import cache, site  # noqa: F401 - fixtures
