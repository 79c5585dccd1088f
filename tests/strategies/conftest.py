from tests.gan.conftest import no_global_seed_left_behind, without_lightnings_advice  # noqa: F401
