"""An OpenID Connect issuer on loopback."""

import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwt.algorithms import get_default_algorithms

from tailrace_cli.dev.ports import free_port

AUDIENCE = "tailrace-api"


def new_key(algorithm):
    if algorithm.startswith("ES"):
        return ec.generate_private_key(ec.SECP256R1())
    return rsa.generate_private_key(65537, 2048)


class Issuer:
    def __init__(self):
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}/realm"
        self.discovery = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.keys = {"first": ("ES256", new_key("ES256"))}
        self.fetches = 0
        self.answer = None
        """Replaces the published keys, if set."""

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/realm/.well-known/openid-configuration", self._discovery)
        app.router.add_get("/realm/keys", self._keys)
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _discovery(self, _):
        return web.json_response(self.discovery)

    async def _keys(self, _):
        self.fetches += 1
        if self.answer is not None:
            return self.answer()
        published = [
            get_default_algorithms()[algorithm].to_jwk(key.public_key(), True) | {"kid": kid}
            for kid, (algorithm, key) in self.keys.items()
        ]
        return web.json_response({"keys": [{"kty": "unheard-of"}, *published]})

    def token(self, kid="first", signer=None, **claims):
        """A claim that is given as None is left out."""
        algorithm, key = signer or self.keys[kid]
        usual = {"iss": self.url, "aud": AUDIENCE, "sub": "ann", "exp": int(time.time()) + 600}
        given = {name: value for name, value in (usual | claims).items() if value is not None}
        return jwt.encode(given, key, algorithm, {"kid": kid})
