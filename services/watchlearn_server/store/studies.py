"""Studies, and their players. A move is persisted before the player sees its outcome.

A study's hash also has its counters, and the field `join DIGEST` for each player. The sorted set
`idle-players` has the join time of each player that can expire.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

from watchlearn.errors import Conflict, LimitExceeded, NotFound
from watchlearn.models.resources import Page
from watchlearn.models.studies import NewStudy, StudyInfo
from watchlearn_server.bandits.enrollment import EnrolledPlayer
from watchlearn_server.store.connection import (
    ALLOW_OOM,
    Connection,
    flatten_fields,
    key,
    parse_timestamp,
)
from watchlearn_server.store.tokens import hash_token

MAX_PLAYERS = 10_000
IDLE_TIMEOUT_SECONDS = 3600  # From joining to the first trial.
REQUEST_TTL_SECONDS = 24 * 3600  # How long a repeated request is recognised.
MAX_EXPIRED_PER_JOIN = 20
READ_BATCH_SIZE = 20  # Players.

_CREATE = f"""
if ARGV[3] ~= '' then
  local request = key('study-request', ARGV[3])
  local existing = redis.call('GET', request)
  if existing and redis.call('EXISTS', key('study', existing)) == 1 then return existing end
  redis.call('SET', request, ARGV[1], 'EX', {REQUEST_TTL_SECONDS})
end
if redis.call('HSETNX', key('study', ARGV[1]), 'created', now) == 1 then
  redis.call('HSET', key('study', ARGV[1]), 'settings', ARGV[2], 'open', 1, 'players', 0,
    'finished', 0)
  redis.call('ZADD', key('studies'), next_sequence(), ARGV[1])
end
return ARGV[1]
"""

# From ARGV[4], each candidate is three values: its group's counter, its id and its state.
_ADD_PLAYER = """
local study = key('study', ARGV[1])
local existing = redis.call('HGET', study, ARGV[2])
if existing then return existing end
if redis.call('HGET', study, 'open') ~= '1' then return 0 end
if tonumber(redis.call('HGET', study, 'players')) >= tonumber(ARGV[3]) then return -1 end
local chosen, smallest
for i = 4, #ARGV, 3 do
  local size = tonumber(redis.call('HGET', study, ARGV[i]) or 0)
  if not chosen or size < smallest then chosen, smallest = i, size end
end
local player = ARGV[chosen + 1]
redis.call('HSET', key('players', ARGV[1]), player, ARGV[chosen + 2])
redis.call('HSET', study, ARGV[2], player)
redis.call('HINCRBY', study, 'players', 1)
if ARGV[chosen] ~= '' then redis.call('HINCRBY', study, ARGV[chosen], 1) end
redis.call('ZADD', key('idle-players', ARGV[1]), now, player)
return player
"""

# Compare and set. ARGV[5] is `can_expire`; then come the names and increments of counters.
_COMPARE_PLAYER = """
local study, players, player = key('study', ARGV[1]), key('players', ARGV[1]), ARGV[2]
if redis.call('HGET', players, player) ~= ARGV[3] then return 0 end
for i = 6, #ARGV, 2 do redis.call('HINCRBY', study, ARGV[i], ARGV[i + 1]) end
if ARGV[5] == '0' then redis.call('ZREM', key('idle-players', ARGV[1]), player) end
"""
_UPDATE_PLAYER = "redis.call('HSET', players, player, ARGV[4]) return 1"
_ERASE_PLAYER = "redis.call('HDEL', players, player) redis.call('HDEL', study, ARGV[4]) return 1"

_DECLINE = f"""
if redis.call('EXISTS', key('study', ARGV[1])) == 1
    and redis.call('SET', key('decline', ARGV[1], ARGV[2]), 1, 'NX', 'EX', {IDLE_TIMEOUT_SECONDS})
then
  redis.call('HINCRBY', key('study', ARGV[1]), 'declined', 1)
end
"""

_CLOSE = """
if redis.call('EXISTS', key('study', ARGV[1])) == 1 then
  redis.call('HSET', key('study', ARGV[1]), 'open', 0)
end
"""

_DELETE = """
redis.call('UNLINK', key('study', ARGV[1]), key('players', ARGV[1]), key('idle-players', ARGV[1]))
redis.call('ZREM', key('studies'), ARGV[1])
"""

_COUNTERS = ["players", "finished", "declined", "screened_out", "excluded"]
_FIELDS = ["settings", "created", "open", *_COUNTERS]


class StudyStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._create, self._add_player, self._decline, self._delete = map(
            connection.register_script, (_CREATE, _ADD_PLAYER, _DECLINE, _DELETE)
        )
        self._update_player = connection.register_script(ALLOW_OOM, _COMPARE_PLAYER, _UPDATE_PLAYER)
        self._erase_player = connection.register_script(ALLOW_OOM, _COMPARE_PLAYER, _ERASE_PLAYER)
        self._close = connection.register_script(ALLOW_OOM, _CLOSE)
        self._add_link = connection.register_script(
            ALLOW_OOM, "redis.call('HSET', key('study-links'), ARGV[1], ARGV[2])"
        )
        # A study's settings never change.
        self.get_settings = functools.lru_cache(64)(lambda study: self.get_info(study).settings)

    def create(
        self, study: str, settings: NewStudy, idempotency_key: str | None = None
    ) -> StudyInfo:
        self._connection.check_capacity()
        settings_json = settings.model_dump_json()
        digest = hash_token(f"{idempotency_key} {settings_json}") if idempotency_key else ""
        return self.get_info(self._create(study, settings_json, digest).decode())

    def get_info(self, study: str) -> StudyInfo:
        (fields,) = self._connection.get_hash_fields([key("study", study)], _FIELDS)
        if not fields:
            raise NotFound(f"there is no study {study!r}")
        return self._parse_info(study, fields)

    def list_page(self, cursor: int | None, limit: int) -> Page[StudyInfo]:
        names, next_cursor = self._connection.read_index_page(key("studies"), cursor, limit)
        rows = self._connection.get_hash_fields([key("study", name) for name in names], _FIELDS)
        return Page(
            items=[self._parse_info(n, r) for n, r in zip(names, rows, strict=True) if r],
            next=next_cursor,
        )

    def _parse_info(self, study: str, fields: dict[str, bytes]) -> StudyInfo:
        settings = NewStudy.model_validate_json(fields["settings"])
        return StudyInfo(
            id=study,
            settings=settings,
            created=parse_timestamp(fields["created"]),
            open=fields["open"] == b"1",
            group_sizes={
                group: self._get_counter(study, _get_group_counter(group))
                for group in settings.groups
            },
            **{name: int(fields.get(name, 0)) for name in _COUNTERS},
        )

    def _get_counter(self, study: str, name: str) -> int:
        return int(self._connection.call("hget", key("study", study), name) or 0)

    def has_reaction_times(self, study: str) -> bool:
        return self._get_counter(study, "timed") > 0

    def exists(self, study: str) -> bool:
        return bool(self._connection.call("exists", key("study", study)))

    def close(self, study: str) -> StudyInfo:
        self._close(study)
        return self.get_info(study)

    def delete(self, study: str) -> None:
        self._delete(study)

    def add_link(self, study: str, token: str) -> None:
        """Keep the token's hash after its revocation, to tell its holder what happened."""
        self._add_link(hash_token(token), study)

    def find_linked_study(self, token: str) -> str | None:
        study = self._connection.call("hget", key("study-links"), hash_token(token))
        return str(study.decode()) if study else None

    def record_decline(self, study: str, request_key: str) -> None:
        self._decline(study, hash_token(request_key))

    def find_player(self, study: str, join_digest: str) -> EnrolledPlayer | None:
        player = self._connection.call("hget", key("study", study), _get_join_field(join_digest))
        return self.get_player(study, player.decode()) if player else None

    def add_player(self, study: str, candidates: Sequence[EnrolledPlayer]) -> EnrolledPlayer:
        """Atomically store the first of `candidates` whose group has the fewest players.

        If a player has their `join_digest` already, return that player instead.
        """
        self._connection.check_capacity()
        self._expire_players(study)
        values = [
            value
            for player in candidates
            for value in (_get_group_counter(player.group), player.id, player.model_dump_json())
        ]
        join_field = _get_join_field(candidates[0].join_digest)
        match self._add_player(study, join_field, MAX_PLAYERS, *values):
            case 0:
                raise Conflict("this study is closed to new players")
            case -1:
                raise LimitExceeded(f"a study may have {MAX_PLAYERS:,} players at most")
            case player:
                return self.get_player(study, player.decode())

    def _expire_players(self, study: str) -> None:
        """Erase players past the idle timeout or, in a full study, the oldest idle player."""
        if self._get_counter(study, "players") >= MAX_PLAYERS:
            joined_before, count = "+inf", 1
        else:
            joined_before = str(1000 * (time.time() - IDLE_TIMEOUT_SECONDS))
            count = MAX_EXPIRED_PER_JOIN
        idle_players = key("idle-players", study)
        for player in self._connection.call(
            "zrangebyscore", idle_players, "-inf", joined_before, 0, count
        ):
            stored = self._connection.call("hget", key("players", study), player)
            if stored and EnrolledPlayer.model_validate_json(stored).can_expire:
                self._erase_if_unchanged(study, stored)

    def _read_player(self, study: str, player: str) -> bytes:
        stored: bytes | None = self._connection.call("hget", key("players", study), player)
        if stored is None:
            raise NotFound("this study has no such player")
        return stored

    def get_player(self, study: str, player: str) -> EnrolledPlayer:
        return EnrolledPlayer.model_validate_json(self._read_player(study, player))

    def update_player(
        self, study: str, player_id: str, update: Callable[[EnrolledPlayer], object]
    ) -> EnrolledPlayer:
        """Apply the idempotent `update`, and repeat it if another writer changed the player."""
        while True:
            stored = self._read_player(study, player_id)
            player = EnrolledPlayer.model_validate_json(stored)
            old_counters = _list_counters(player)
            update(player)
            increments = _compute_increments(old_counters, _list_counters(player))
            new_values = player.model_dump_json(), int(player.can_expire)
            if self._update_player(study, player_id, stored, *new_values, *increments):
                return player

    def erase_player(self, study: str, player: str) -> None:
        while not self._erase_if_unchanged(study, self._read_player(study, player)):
            pass

    def _erase_if_unchanged(self, study: str, stored: bytes) -> bool:
        player = EnrolledPlayer.model_validate_json(stored)
        increments = _compute_increments(_list_counters(player), set())
        join_field = _get_join_field(player.join_digest)
        return bool(self._erase_player(study, player.id, stored, join_field, 0, *increments))

    def list_player_ids(self, study: str) -> list[str]:
        """Oldest first."""
        return sorted(map(bytes.decode, self._connection.call("hkeys", key("players", study))))

    def iterate_players(self, study: str, players: Sequence[str]) -> Iterator[EnrolledPlayer]:
        """Read `players` in batches, skipping any that were erased meanwhile."""
        for batch in itertools.batched(players, READ_BATCH_SIZE, strict=False):
            states = self._connection.call("hmget", key("players", study), batch)
            yield from map(EnrolledPlayer.model_validate_json, filter(None, states))


def _get_join_field(join_digest: str) -> str:
    return f"join {join_digest}"


def _get_group_counter(group: str | None) -> str:
    return f"group {group}" if group else ""


def _list_counters(player: EnrolledPlayer) -> set[str]:
    """Return the names of the study's counters that include `player`."""
    state = player.state
    is_counted = {
        "players": True,
        "finished": state == "finished",
        "screened_out": state == "screened_out",
        "excluded": player.excluded,
        "timed": bool(player.reaction_ms),
        _get_group_counter(player.group): state != "screened_out" and not player.excluded,
    }
    return {name for name in is_counted if name and is_counted[name]}


def _compute_increments(old_counters: set[str], new_counters: set[str]) -> list[str | int]:
    changed = old_counters ^ new_counters
    return flatten_fields({name: 1 if name in new_counters else -1 for name in changed})
