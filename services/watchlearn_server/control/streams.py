"""The exactly-once protocol of every stream: sequence numbers, and a cache of recent replies."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable

from watchlearn.errors import Conflict, Error, InvalidStep
from watchlearn.v1 import control_pb2 as wire

MAX_CACHED_REPLIES = 256


def build_error_reply(error: Error) -> wire.Reply:
    field = error.problems[0]["field"] if error.problems else ""
    return wire.Reply(error=wire.Error(code=error.code, message=str(error), field=field))


class Stream(ABC):
    def __init__(self, stream_id: str, sequence: int) -> None:
        self.id, self.sequence, self.durable = stream_id, sequence, sequence
        self.replies: deque[wire.Reply] = deque(maxlen=MAX_CACHED_REPLIES)
        self.attached = self.closed = False
        self.can_publish = True  # Whether subscribers may learn from it; False for a `read` token.
        self.last_message_at = time.time()

    async def receive(self, request: wire.Request, kind: str | None) -> wire.Reply:
        reply = await self.dispatch(request, kind)
        if pending := self.flush():
            await pending
        reply.durable = self.durable
        return reply

    async def dispatch(self, request: wire.Request, kind: str | None) -> wire.Reply:
        """Call `process` where this stream's state may be changed."""
        return self.process(request, kind)

    def process(self, request: wire.Request, kind: str | None) -> wire.Reply:
        """Apply or replay a message. Of all errors, only `InvalidStep` uses up its number."""
        self.last_message_at, sequence = time.time(), request.sequence
        age = self.sequence - sequence
        if 0 <= age < len(self.replies):
            reply = self.replies[-1 - age]
        elif age >= 0:
            raise Conflict(f"message {sequence} was applied, and its reply is no longer cached")
        elif age < -1:
            raise Conflict(f"message {self.sequence + 1} is missing before {sequence}")
        elif self.closed:
            raise Conflict("the stream is closed")
        else:
            try:
                reply = self.apply(request, kind)
            except InvalidStep as error:
                reply = build_error_reply(error)
            self.sequence = reply.sequence = sequence
            self.replies.append(reply)
        return reply

    @abstractmethod
    def apply(self, request: wire.Request, kind: str | None) -> wire.Reply:
        """Apply a message synchronously, so that no checkpoint sees a partial update."""

    @abstractmethod
    def flush(self) -> Awaitable[None] | None:
        """Return the pending work, if any, to await before the reply is sent."""

    def after_reply(self) -> None:  # noqa: B027
        """Run deferred work that the client does not wait for."""

    @abstractmethod
    async def detach(self) -> None:
        """Handle a client's disconnection. It may resume the stream later."""


class WriteThroughStream(Stream):
    """Persists each message with its reply before that reply is sent."""

    def __init__(self, stream_id: str, sequence: int, last_reply: str) -> None:
        super().__init__(stream_id, sequence)
        if last_reply:
            self.replies.append(wire.Reply.FromString(bytes.fromhex(last_reply)))
        self._lock = asyncio.Lock()

    async def receive(self, request: wire.Request, kind: str | None) -> wire.Reply:
        async with self._lock:
            await self.flush()  # In case the last write failed.
            return await super().receive(request, kind)

    async def flush(self) -> None:
        if self.durable < self.sequence:
            await self.write(self.replies[-1].SerializeToString().hex())
            self.durable = self.sequence

    @abstractmethod
    async def write(self, reply: str) -> None:
        """Persist the last message's changes. Must be idempotent."""

    async def detach(self) -> None:
        pass
