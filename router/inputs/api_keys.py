"""The API keys that a router accepts, and their names."""

import hashlib
from collections.abc import Mapping

from cluster.config.settings import MAIN_KEY_NAME, is_valid_api_key
from cluster.errors import Forbidden, SetupError, Unauthenticated


class ApiKeys:
    """`main` is --api-key, which may do anything. `named` are those of --api-keys, by name."""

    def __init__(self, main: str | None, named: Mapping[str, str] | None = None) -> None:
        keys = {**(named or {}), **({} if main is None else {MAIN_KEY_NAME: main})}
        if not all(map(is_valid_api_key, keys.values())):
            raise SetupError("the API key must be one or more printable ASCII characters, with no spaces")
        # Keys are looked up by digest, so the time that a lookup takes says nothing about any key.
        self._names = {_digest(key): name for name, key in keys.items()}

    def name_of(self, authorization: str | None, x_api_key: str | None = None) -> str:
        """The name of the key that one of the two headers bears. It is empty if no key is required."""
        if not self._names:
            return ""
        scheme, _, given = (authorization or "").partition(" ")
        for key in (given if scheme.lower() == "bearer" else "", x_api_key or ""):
            if name := self._names.get(_digest(key.strip())):
                return name
        raise Unauthenticated("the API key is wrong or missing: send it as `Authorization: Bearer KEY`")


def check_may_administer(key_name: str) -> None:
    if key_name not in ("", MAIN_KEY_NAME):
        raise Forbidden(f"the key {key_name!r} may not change the cluster: use the server's --api-key")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
