"""API tokens, browser sessions and study links. Only their hashes are stored."""

import hashlib
import secrets
from datetime import UTC, datetime

from pydantic import BaseModel

from watchlearn.errors import Conflict, NotFound, Unauthorized
from watchlearn.models.service import IssuedToken, Scope, TokenInfo
from watchlearn_server.store.connection import ALLOW_OOM, Connection, key

CODE_TTL_SECONDS = 300
SESSION_TTL_SECONDS = 30 * 24 * 3600

_CREATE = """
if redis.call('HSETNX', key('token-names'), ARGV[1], ARGV[2]) == 0 then
  return redis.call('HGET', key('token-names'), ARGV[1]) == ARGV[2]
end
redis.call('HSET', key('tokens'), ARGV[2], ARGV[3])
return 1
"""

_REVOKE = """
local digest = redis.call('HGET', key('token-names'), ARGV[1])
if not digest then return 0 end
redis.call('HDEL', key('token-names'), ARGV[1])
redis.call('SADD', key('revoked'), digest)
return redis.call('HDEL', key('tokens'), digest)
"""

_SET_WITH_TTL = "redis.call('SET', ARGV[1], ARGV[2], 'EX', ARGV[3])"


def hash_token(token: str) -> str:
    """Tokens are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _generate_token() -> str:
    return f"wl_{secrets.token_urlsafe(32)}"


class Principal(BaseModel):
    """An authenticated caller."""

    digest: str  # Hash of the token or, for a browser session, of its parent token.
    info: TokenInfo


class TokenStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._create = connection.register_script(ALLOW_OOM, _CREATE)
        self._revoke = connection.register_script(_REVOKE)
        self._set_with_ttl = connection.register_script(ALLOW_OOM, _SET_WITH_TTL)

    def create(self, name: str, scope: Scope, study: str | None = None) -> IssuedToken:
        token = _generate_token()
        info = TokenInfo(name=name, scope=scope, study=study, created=datetime.now(UTC))
        if not self._create(name, hash_token(token), info.model_dump_json()):
            raise Conflict(
                f"there is a token named {name!r} already; revoke it, or use another name"
            )
        return IssuedToken(**dict(info), token=token)

    def list_named(self) -> list[TokenInfo]:
        stored = map(TokenInfo.model_validate_json, self._connection.call("hvals", key("tokens")))
        return sorted((info for info in stored if not info.study), key=lambda info: info.created)

    def revoke(self, name: str) -> None:
        if not self._revoke(name):
            raise NotFound(f"there is no token named {name!r}")

    def revoke_study(self, study: str) -> None:
        for name in self._connection.call("hkeys", key("token-names")):
            if name.startswith(f"{study}/".encode()):
                self._revoke(name)

    def authenticate(self, authorization: str, service_token: str | None) -> Principal:
        """Check an Authorization header. `service_token` is valid without being in Redis."""
        scheme, _, token = authorization.partition(" ")
        token_digest, principal = hash_token(token.strip()), None
        if scheme.lower() == "bearer" and token.strip():
            principal = self._find_principal(token_digest, service_token)
            if principal is None and (
                parent := self._connection.call("get", key("session", token_digest))
            ):
                principal = self._find_principal(parent.decode(), service_token)
        if principal is None:
            raise Unauthorized(
                "the bearer token is missing, wrong or revoked; set WATCHLEARN_TOKEN to one from "
                "`watchlearn tokens create`, or to the file `token` in the service's data directory"
            )
        return principal

    def _find_principal(self, token_digest: str, service_token: str | None) -> Principal | None:
        if service_token and secrets.compare_digest(token_digest, hash_token(service_token)):
            info = TokenInfo(name="service", scope="full", created=datetime.fromtimestamp(0, UTC))
            return Principal(digest=token_digest, info=info)
        stored = self._connection.call("hget", key("tokens"), token_digest)
        return (
            Principal(digest=token_digest, info=TokenInfo.model_validate_json(stored))
            if stored
            else None
        )

    def create_sign_in_code(self, token_digest: str) -> str:
        code = secrets.token_urlsafe(18)
        self._set_with_ttl(key("code", hash_token(code)), token_digest, CODE_TTL_SECONDS)
        return code

    def sign_in(self, code: str) -> str:
        """Exchange a one-time code for a session token, which is revoked with its parent."""
        parent = self._connection.call("getdel", key("code", hash_token(code)))
        if parent is None:
            raise Unauthorized(
                "this link is used or too old; `watchlearn dashboard` gives a new one"
            )
        token = _generate_token()
        self._set_with_ttl(key("session", hash_token(token)), parent, SESSION_TTL_SECONDS)
        return token

    def sign_out(self, token: str) -> None:
        self._connection.call("delete", key("session", hash_token(token)))
