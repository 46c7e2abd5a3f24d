from tests.network.conftest import offline, only_own_class  # noqa: F401
