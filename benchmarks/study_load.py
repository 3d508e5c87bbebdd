"""Simulated players in one study: lost shots, and the latency of a shot's reply.

Usage: PYTHONPATH=scripts python benchmarks/study_load.py
"""

import asyncio
import csv
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from service_process import run_service
from watchlearn import Client
from watchlearn_server.store.connection import Connection

ARM_COUNT = 12
SLOW_FSYNC_MS = 10


class LoadResult(NamedTuple):
    latencies: list[float]  # In seconds.
    incomplete_player_count: int  # Players whose stored shots differ from those they sent.


class PlayerConnection:
    """Minimal keep-alive HTTP: a full client would take more CPU than the gateway does."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str):
        self._reader, self._writer, self._token = reader, writer, token

    async def post(self, path: str, body: dict[str, int]) -> Any:
        content = json.dumps(body)
        self._writer.write(
            f"POST /v1/play/{path} HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: Bearer {self._token}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        reply = await self._reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
        assert head.startswith(b"http/1.1 20"), reply
        return json.loads(reply)

    async def close(self) -> None:
        self._writer.close()
        await self._writer.wait_closed()


async def simulate_players(
    link: str, player_count: int, shot_count: int, mean_interval: float
) -> tuple[dict[str, list[int]], list[float]]:
    """Return each player's arms, and all latencies. All players join before the first shot."""
    url, rng = urlsplit(link), random.Random(0)
    arms_by_player, latencies = defaultdict[str, list[int]](list), list[float]()

    async def connect() -> PlayerConnection:
        return PlayerConnection(
            *await asyncio.open_connection(url.hostname, url.port), url.fragment
        )

    async def join() -> str:
        connection = await connect()
        scene = await connection.post("players", {})
        await connection.close()
        return str(scene["player"])

    async def play(player: str) -> None:
        await asyncio.sleep(rng.uniform(0, mean_interval))
        connection = await connect()
        for step in range(shot_count):
            await asyncio.sleep(rng.uniform(0.5, 1.5) * mean_interval)
            arm, start_time = rng.randrange(ARM_COUNT), time.perf_counter()
            await connection.post(f"players/{player}/moves", {"step": step, "arm": arm})
            latencies.append(time.perf_counter() - start_time)
            arms_by_player[player].append(arm)
        await connection.close()

    players = await asyncio.gather(*(join() for _ in range(player_count)))
    await asyncio.gather(*map(play, players))
    return arms_by_player, latencies


def run_load(
    client: Client, player_count: int, shot_count: int, mean_interval: float
) -> LoadResult:
    study = client.studies.create("Load", design={"blocks": ["play-play-play"]}, repeats=10).id
    link = client.studies.link(study)
    sent, latencies = asyncio.run(simulate_players(link, player_count, shot_count, mean_interval))
    stored = defaultdict[str, list[int]](list)
    with tempfile.TemporaryDirectory() as directory:
        lines = client.studies.download(study, Path(directory, "trials.csv")).read_text()
    for row in csv.DictReader(lines.splitlines()):
        stored[row["participant"]].append(int(row["arm"]))
    client.studies.delete(study)
    return LoadResult(latencies, sum(stored[player] != arms for player, arms in sent.items()))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        with run_service(Path(directory), "--workers=0") as service, service.client() as client:
            idle = statistics.median(run_load(client, 1, 30, 0.2).latencies)
            redis = Connection(Path(directory, "redis-url").read_text())
            redis.call("config_set", "latency-monitor-threshold", SLOW_FSYNC_MS)
            loaded = run_load(client, 200, 24, 1.2)  # The game's estimate of 50 trials a minute.
            slow_fsyncs = redis.call("latency_history", "aof-fsync-always")
    percentiles = statistics.quantiles(loaded.latencies, n=100)
    print(f"idle median: {1000 * idle:.1f} ms")
    print(f"200 players: median {1000 * percentiles[49]:.1f} ms")
    print(f"200 players: p99 {1000 * percentiles[98]:.1f} ms, {percentiles[98] / idle:.1f}x idle")
    # Each reply waits for an fsync, so a disk that stalls sets the percentile.
    print(
        f"each second's longest fsync, if over {SLOW_FSYNC_MS} ms:", [ms for _, ms in slow_fsyncs]
    )
    print(f"players with a lost or changed shot: {loaded.incomplete_player_count}")


if __name__ == "__main__":
    main()
