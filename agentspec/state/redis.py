"""The shared store, for several proxies. Each entry is a key of its own, so that losing one loses no other."""

import asyncio
import time
from typing import Any

from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ResponseError

from agentspec.state.redis_clients import REDIS_ERRORS, connect_async
from agentspec.state.store import RetentionPolicy, Store, StoreUnavailableError

_TIMEOUT = 1
_REST_AFTER_FAILURE = 2

# The braces keep all keys on one node of a cluster. They are those of layout 1, whose keys the scripts also read.
_PREFIX = "agentspec:{v1}:"
_ENTRY_PREFIX = _PREFIX + "entry:"
_KEYS = [_PREFIX + part for part in ("index", "index-bytes", "values", "used", "bytes")]

# `index` orders the entries by their last use, as "SIZE KEY", and `total` sums the sizes. They serve only the budget:
# an entry expires by itself, and is indexed again when it is read. The clock is the server's, as the proxies' differ.
_PRELUDE = f"""
local index, total, old_values, old_used, old_bytes = unpack(KEYS, 1, 5)
local first_entry, prefix_length = 6, {len(_ENTRY_PREFIX)}
local lifetime = tonumber(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000

local function name_of(key) return string.sub(key, prefix_length + 1) end
local function member_of(key, length) return (#key - prefix_length + length) .. ' ' .. key end
local function size_of(member) return tonumber(string.match(member, '^%d+')) end

local function mend_total()
    if redis.call('EXISTS', index, total) == 2 then return end
    local sum = 0
    for _, member in ipairs(redis.call('ZRANGE', index, 0, -1)) do sum = sum + size_of(member) end
    redis.call('SET', total, string.format('%d', sum), 'PX', lifetime)
end
local function note_use(key, length)
    local member = member_of(key, length)
    if redis.call('ZADD', index, now, member) == 1 then redis.call('INCRBY', total, size_of(member)) end
    redis.call('PEXPIRE', index, lifetime)
    redis.call('PEXPIRE', total, lifetime)
end
local function unindex(member)
    if redis.call('ZREM', index, member) == 1 then redis.call('DECRBY', total, size_of(member)) end
end

local function read_layout_1(key)
    local last_use = redis.call('ZSCORE', old_used, name_of(key))
    return (not last_use or tonumber(last_use) > now - lifetime) and redis.call('HGET', old_values, name_of(key))
end
local function remove_from_layout_1(key)
    local name = name_of(key)
    local length = redis.call('HSTRLEN', old_values, name)
    if length == 0 then return end
    redis.call('HDEL', old_values, name)
    redis.call('ZREM', old_used, name)
    if redis.call('EXISTS', old_bytes) == 1 then redis.call('DECRBY', old_bytes, #name + length) end
end
"""
# A server that is full, or only a replica, refuses the bookkeeping. The values are given all the same.
_READ = """
local found, outdated = {}, {}
for at = first_entry, #KEYS do
    local value = redis.call('GET', KEYS[at])
    outdated[at] = not value
    found[#found + 1] = value or read_layout_1(KEYS[at])
end
pcall(function()
    for at = first_entry, #KEYS do
        local key, value = KEYS[at], found[at - first_entry + 1]
        if value then
            if outdated[at] then
                redis.call('SET', key, value)
                remove_from_layout_1(key)
            end
            redis.call('PEXPIRE', key, lifetime)
            mend_total()
            note_use(key, #value)
        end
    end
end)
return found
"""
# Redis checks its memory only at a script's first write, which must therefore be one that a full server refuses.
_WRITE = """
local limit = tonumber(ARGV[2])
mend_total()
for at = first_entry, #KEYS do
    local key, value = KEYS[at], ARGV[at - first_entry + 3]
    local replaced = member_of(key, redis.call('STRLEN', key))
    if size_of(member_of(key, #value)) <= limit then
        redis.call('SET', key, value, 'PX', lifetime)
        unindex(replaced)
        note_use(key, #value)
    else
        redis.call('UNLINK', key)
        unindex(replaced)
    end
    remove_from_layout_1(key)
end
for _, member in ipairs(redis.call('ZRANGEBYSCORE', index, 0, now - lifetime, 'LIMIT', 0, 500)) do unindex(member) end
while tonumber(redis.call('GET', total)) > limit do
    local oldest = redis.call('ZRANGE', index, 0, 0)[1]
    if not oldest then break end
    local key = string.match(oldest, ' (.*)')
    -- If Redis evicted the entry and it was written anew, this member no longer stands for it.
    if member_of(key, redis.call('STRLEN', key)) == oldest then redis.call('UNLINK', key) end
    unindex(oldest)
end
return 1
"""
_UNLESS_CHANGED = """
local expected = table.remove(ARGV)
if (redis.call('GET', KEYS[first_entry]) or read_layout_1(KEYS[first_entry]) or '') ~= expected then return 0 end
"""


class RedisStore(Store):
    def __init__(self, url: str, retention: RetentionPolicy) -> None:
        self._lifetime = max(1, int(retention.seconds * 1000))
        self.max_bytes = retention.max_bytes
        self._url = url
        self._redis: Any = None
        self._scripts: dict[str, Any] = {}
        self._connecting = asyncio.Lock()
        self._resting_until = 0.0
        self._failure = ""

    async def aclose(self) -> None:
        if self._redis is not None:
            await self._redis.aclose()

    async def _read(self, names: list[str]) -> list[bytes | None]:
        return [value or None for value in await self._run(_READ, names)]

    async def _write(self, entries: dict[str, bytes]) -> None:
        await self._run(_WRITE, list(entries), self.max_bytes, *entries.values())

    async def _swap(self, name: str, expected: bytes | None, value: bytes) -> bool:
        return bool(await self._run(_UNLESS_CHANGED + _WRITE, [name], self.max_bytes, value, expected or b""))

    async def _script(self, body: str) -> Any:
        """Return a script that is ready to run. The first call connects."""
        async with self._connecting:
            if self._redis is None:
                if time.monotonic() < self._resting_until:  # the call before this one could not connect
                    raise StoreUnavailableError(self._failure)
                # One retry replaces a pooled connection that a restart has closed.
                retry = Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,))
                timeouts = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
                self._redis = await connect_async(self._url, retry=retry, max_connections=2**16, **timeouts)
        if body not in self._scripts:
            self._scripts[body] = self._redis.register_script(_PRELUDE + body)
        return self._scripts[body]

    async def _run(self, body: str, names: list[str], *arguments: object) -> Any:
        # After a failure, requests do not each wait out the timeout.
        if time.monotonic() < self._resting_until:
            raise StoreUnavailableError(self._failure)
        try:
            script = await self._script(body)
            return await script([*_KEYS, *(_ENTRY_PREFIX + name for name in names)], [self._lifetime, *arguments])
        except (*REDIS_ERRORS, OSError) as error:
            self._failure = f"Redis failed: {error}"
            # A refusal comes at once, and a server that refuses writes may still be read.
            if not isinstance(error, ResponseError):
                self._resting_until = time.monotonic() + _REST_AFTER_FAILURE
            raise StoreUnavailableError(self._failure) from error
