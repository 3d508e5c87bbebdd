"""The stored state of one player in a study: the sampled bandits, and the completed trials."""

import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from watchlearn.errors import Conflict, InvalidInput
from watchlearn.models.bandits import Game
from watchlearn.models.studies import ArmPull, Move, NewStudy, PlayerView
from watchlearn_server.bandits.simulation import draw_payoffs, simulate_teacher
from watchlearn_server.jit import Generator


class BanditBlock(BaseModel):
    """One bandit, and the block of games on it. The aliases are the stored JSON keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    games: list[Game]
    teacher: str
    payoffs: list[float]
    appearance_seed: int = Field(alias="looks")
    demonstrations: dict[int, list[tuple[int, int]]] = Field(alias="shown")
    """The teacher's (arm, reward) pairs, keyed by the index of the watch game."""


class Player(BaseModel):
    id: str
    pulls: int
    rewards_seen: bool
    zones: list[BanditBlock]
    trials: list[tuple[int, int, int]] = []  # (arm, reward, Unix time in milliseconds)

    @staticmethod
    def create_for_study(study: NewStudy) -> Player:
        design, numpy_rng, zones = study.design, np.random.default_rng(), []
        conditions = design.list_conditions() * study.repeats
        for i in numpy_rng.permutation(len(conditions)):
            (games, teacher), payoffs = conditions[i], draw_payoffs(design.arms, 1, numpy_rng)
            demonstrations = {}
            for game_index in (index for index, game in enumerate(games) if game == "watch"):
                rng = Generator.from_labels(secrets.token_hex())
                history, _ = simulate_teacher(payoffs, design.teachers[teacher], design.pulls, rng)
                demonstrations[game_index] = list(
                    zip(*(array[0].tolist() for array in history), strict=True)
                )
            zones.append(
                BanditBlock(
                    games=games,
                    teacher=teacher,
                    payoffs=payoffs[0].tolist(),
                    appearance_seed=secrets.randbits(31),
                    demonstrations=demonstrations,
                )
            )
        player_id = f"p-{secrets.token_hex(10)}"
        return Player(
            id=player_id, pulls=design.pulls, rewards_seen=design.rewards_seen, zones=zones
        )

    def _list_games(self) -> list[tuple[int, int]]:
        """Return (zone index, game index) for every game, in order of play."""
        return [(z, g) for z, zone in enumerate(self.zones) for g in range(len(zone.games))]

    @property
    def has_finished(self) -> bool:
        return len(self.trials) == len(self._list_games()) * self.pulls

    def _iter_pulls(self, first_step: int = 0) -> Iterator[tuple[int, int, bool, ArmPull]]:
        """Yield (zone index, game index, is_own, shot) for each trial from `first_step` on."""
        games = self._list_games()
        for step, (arm, reward, _) in enumerate(self.trials[first_step:], first_step):
            zone, game = games[step // self.pulls]
            is_own = self.zones[zone].games[game] == "play"
            yield (
                zone,
                game,
                is_own,
                ArmPull(arm=arm, reward=reward if is_own or self.rewards_seen else None),
            )

    def get_player_view(self) -> PlayerView:
        games, step = self._list_games(), len(self.trials)
        shots = list(self._iter_pulls(max(step - self.pulls, 0)))
        is_own = [self.zones[z].games[g] == "play" for z, g in games]
        zone, game = games[min(step // self.pulls, len(games) - 1)]
        return PlayerView(
            player=self.id,
            step=step,
            steps=len(games) * self.pulls,
            zone=zone,
            zones=len(self.zones),
            games=self.zones[zone].games,
            game=game,
            arms=len(self.zones[zone].payoffs),
            pulls=self.pulls,
            shots=[shot for z, g, _, shot in shots if (z, g) == (zone, game)],
            last=shots[-1][-1] if shots else None,
            score=sum(trial[1] for i, trial in enumerate(self.trials) if is_own[i // self.pulls]),
            looks=self.zones[zone].appearance_seed,
        )

    def apply_move(self, move: Move) -> bool:
        """Record the trial. Return False, with no change, if `move.step` is already recorded."""
        if move.step < len(self.trials):
            return False
        if move.step > len(self.trials) or self.has_finished:
            raise Conflict(f"step {move.step} is not the game's next step; reload the page")
        zone_index, game = self._list_games()[move.step // self.pulls]
        pull = move.step % self.pulls
        zone = self.zones[zone_index]
        if zone.games[game] == "watch":
            arm, reward = zone.demonstrations[game][pull]
        elif move.arm is not None and move.arm < len(zone.payoffs):
            arm, reward = move.arm, int(secrets.SystemRandom().random() < zone.payoffs[move.arm])
        else:
            raise InvalidInput.at("arm", f"should be from 0 to {len(zone.payoffs) - 1}")
        self.trials.append((arm, reward, int(datetime.now(UTC).timestamp() * 1000)))
        return True

    def to_rows(self) -> list[dict[str, Any]]:
        """Return rows in `watchlearn fit`'s format, or none before the player's first choice."""
        rows, finished = [], self.has_finished
        for step, (zone_index, game, is_own, shot) in enumerate(self._iter_pulls()):
            zone = self.zones[zone_index]
            time = datetime.fromtimestamp(self.trials[step][2] / 1000, UTC)
            block = "-".join(zone.games)
            rows.append(
                {
                    "participant": self.id,
                    "bandit": zone_index + 1,
                    "trial": step + 1,
                    "who": "self" if is_own else "other",
                    "arm": shot.arm,
                    "reward": shot.reward,
                    "condition": f"{block} {zone.teacher}" if zone.demonstrations else block,
                    "game": game + 1,
                    "arm_chance": round(zone.payoffs[shot.arm], 4),
                    "time": time.isoformat(timespec="milliseconds"),
                    "finished": int(finished),
                    "arm_count": len(zone.payoffs),
                }
            )
        return rows if any(row["who"] == "self" for row in rows) else []
