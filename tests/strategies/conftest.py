from tests.gan.conftest import without_lightnings_advice  # noqa: F401
