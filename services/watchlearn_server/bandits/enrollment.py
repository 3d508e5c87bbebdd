"""A player's part in a study, apart from the game: identity, consent, group, check and ending."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from typing import Literal
from urllib.parse import quote

from watchlearn.errors import Conflict, InvalidInput
from watchlearn.models.studies import (
    URL_PLACEHOLDER,
    CheckAttempt,
    Ending,
    JoinRequest,
    Move,
    NewStudy,
    PlayerInfo,
    PlayerState,
    PlayerView,
)
from watchlearn_server.bandits.players import Player

# A platform's placeholder that was not substituted would give all participants the same id.
_PLACEHOLDER_CHARACTERS = re.compile(r"[{}%\[\]]")


def compute_join_digest(study: NewStudy, request: JoinRequest) -> str:
    """Return the hash that is equal for all join requests of one participant."""
    identity = f"key {request.key or secrets.token_hex()}"
    if study.recorded_parameters:
        name = study.recorded_parameters[0]
        external_id = request.parameters.get(name)
        if not external_id or _PLACEHOLDER_CHARACTERS.search(external_id):
            raise InvalidInput.at(f"parameters.{name}", "should be the participant's id")
        identity = f"id {external_id}"
    return hashlib.sha256(identity.encode()).hexdigest()


class EnrolledPlayer(Player):
    """The defaults describe a player who was stored without these fields."""

    join_digest: str = ""
    joined: datetime | None = None
    consented: datetime | None = None
    parameters: dict[str, str] = {}
    group: str | None = None
    check: Literal["pending", "passed", "failed"] = "passed"
    answers: list[list[int]] = []  # One list for each attempt at the comprehension check.
    reaction_ms: dict[int, int] = {}  # By step.
    excluded: bool = False

    @staticmethod
    def create(study: NewStudy, request: JoinRequest, group: str | None) -> EnrolledPlayer:
        design = study.groups[group].design if group else study.design
        game = Player.create_for_study(study.model_copy(update={"design": design}))
        now = datetime.now(UTC)
        # The timestamp makes ids sort by age.
        game.id = f"p-{int(now.timestamp()):08x}{secrets.token_hex(6)}"
        return EnrolledPlayer(
            **dict(game),
            join_digest=compute_join_digest(study, request),
            joined=now,
            consented=now if study.consent else None,
            parameters={
                name: request.parameters.get(name, "") for name in study.recorded_parameters
            },
            group=group,
            check="pending" if study.questions else "passed",
        )

    @property
    def state(self) -> PlayerState:
        if self.check != "passed":
            return "checking" if self.check == "pending" else "screened_out"
        return "finished" if self.has_finished else "playing"

    @property
    def can_expire(self) -> bool:
        """Whether it has no trial, and records no decision that joining again would undo."""
        return not (self.trials or self.excluded or self.check == "failed")

    def apply_move(self, move: Move) -> bool:
        if self.check != "passed":
            raise Conflict("the player has not passed the comprehension check")
        is_new = super().apply_move(move)
        if is_new and move.reaction_ms is not None:
            self.reaction_ms[move.step] = move.reaction_ms
        return is_new

    def apply_attempt(self, study: NewStudy, attempt: CheckAttempt) -> None:
        """Grade an attempt at the comprehension check, unless it is already recorded."""
        if attempt.attempt < len(self.answers):
            return
        if attempt.attempt > len(self.answers) or self.check != "pending":
            raise Conflict(f"attempt {attempt.attempt} is not the player's next; reload the page")
        expected = [question.options.index(question.answer) for question in study.questions]
        if len(attempt.answers) != len(expected):
            raise InvalidInput.at("answers", f"should have {len(expected)} entries")
        self.answers.append(attempt.answers)
        if attempt.answers == expected:
            self.check = "passed"
        elif len(self.answers) == study.max_attempts:
            self.check = "failed"

    def get_view(self, study: NewStudy) -> PlayerView:
        view = self.get_player_view()
        view.state, view.rewards_seen = self.state, self.rewards_seen
        view.attempts = len(self.answers)
        view.attempts_left = study.max_attempts - view.attempts if self.check == "pending" else 0
        if self.group and not self.trials:
            view.instructions = study.groups[self.group].instructions
        if view.state == "finished":
            view.ending = Ending(
                code=study.completion_code or self.id,
                url=self._format_url(study.completion_url),
                debrief=study.debrief,
            )
        elif view.state == "screened_out":
            view.ending = Ending(url=self._format_url(study.screen_out_url))
        return view

    def _format_url(self, template: str | None) -> str | None:
        values = {"player": self.id, **self.parameters}
        return template and URL_PLACEHOLDER.sub(
            lambda match: quote(values[match[1]], safe=""), template
        )

    def get_info(self, study: NewStudy) -> PlayerInfo:
        view = self.get_player_view()
        return PlayerInfo(
            id=self.id,
            parameters=self.parameters,
            group=self.group,
            state=self.state,
            excluded=self.excluded,
            joined=self.joined,
            consented=self.consented,
            attempts=len(self.answers),
            step=view.step,
            steps=view.steps,
            score=view.score,
            bonus=round(view.score * study.bonus_per_mineral, 2),
        )
