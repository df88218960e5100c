import pytest

from cluster.errors import SetupError, Unauthenticated
from router.inputs.api_keys import ApiKeys
from tests.support.fake_backend import FakeBackend
from tests.support.tokenizers import make_service


def test_only_the_exact_bearer_key_passes():
    keys = ApiKeys("s3cret")
    assert keys.name_of("Bearer s3cret") == keys.name_of("bearer s3cret") == "default"
    for header in (
        None,
        "",
        "s3cret",
        "Bearer",
        "Bearer s3cre",
        "Bearer s3crets",
        "Basic s3cret",
        "Bearer é",
    ):
        with pytest.raises(Unauthenticated):
            keys.name_of(header)


@pytest.mark.parametrize("key", ["", "two words", "clé"])
def test_a_key_that_no_client_could_send_is_a_setup_error(key):
    with pytest.raises(SetupError, match="API key"):
        make_service(FakeBackend(), api_key=key)
