"""Studies: a bandit design that people play in their browsers."""

import re
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, model_validator

from watchlearn.models.bandits import Design, Game
from watchlearn.models.base import Input, Integer, Name, Real

MAX_TRIALS = 5000
MAX_QUESTIONS = 20
URL_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")

PlayerState = Literal["checking", "playing", "finished", "screened_out"]


def _check_http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"\s", url):
        raise ValueError("should be a URL that starts with https:// or http://, with no spaces")
    if URL_PLACEHOLDER.search(parts.netloc):
        raise ValueError("a placeholder cannot be in the host name")
    return url


def _check_parameter_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,49}", name):
        raise ValueError(f"{name!r} should be a query parameter's name, such as PROLIFIC_PID")
    return name


Text = Annotated[str, Field(max_length=10_000)]
ShortText = Annotated[str, Field(min_length=1, max_length=1000)]
HttpUrl = Annotated[str, Field(max_length=2000), AfterValidator(_check_http_url)]
ParameterName = Annotated[str, AfterValidator(_check_parameter_name)]
ParameterValue = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]
RequestKey = Annotated[str, Field(min_length=16, max_length=200)]


class Question(Input):
    """A multiple-choice question of the comprehension check."""

    text: ShortText
    options: Annotated[list[ShortText], Field(min_length=2, max_length=10)]
    answer: ShortText
    """The correct one of `options`. It never leaves the service."""

    @model_validator(mode="after")
    def _check_answer(self) -> "Question":
        if self.options.count(self.answer) != 1:
            raise ValueError(f"the answer {self.answer!r} should be exactly one of the options")
        return self


class Group(Input):
    """A between-subject condition."""

    design: Design = Design()
    """The fields in which it differs from the study's design."""
    instructions: Text = ""
    """Shown to this group alone, before the comprehension check."""


class NewStudy(Input):
    name: Name
    design: Design = Design()
    repeats: Annotated[Integer, Field(ge=1, le=20)] = 2
    """How often each player meets each condition."""
    welcome: Text = ""
    """Your own text for the first screen."""
    consent: Text = ""
    """If given, a participant must agree to this text before joining, and may decline."""
    recorded_parameters: Annotated[list[ParameterName], Field(max_length=10)] = []
    """The query parameters of the link to store. The first is the participant's external id."""
    questions: Annotated[list[Question], Field(max_length=MAX_QUESTIONS)] = []
    max_attempts: Annotated[Integer, Field(ge=1, le=100)] = 2
    """A player who has not answered all `questions` correctly by then is screened out."""
    groups: Annotated[dict[Name, Group], Field(max_length=12)] = {}
    """Between-subject conditions. A new player joins one of those with the fewest players."""
    bonus_per_mineral: Annotated[Real, Field(ge=0, le=10**6)] = 0.0
    debrief: Text = ""
    """Shown after the last shot."""
    completion_code: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """Defaults to the player's id."""
    completion_url: HttpUrl | None = None
    """Where a finished player goes. `{player}` and each recorded `{parameter}` are replaced."""
    screen_out_url: HttpUrl | None = None
    """Where a player who fails the comprehension check goes, with the same placeholders."""
    decline_url: HttpUrl | None = None
    """Where a participant who does not consent goes."""

    @model_validator(mode="after")
    def _resolve_groups(self) -> "NewStudy":
        for name, group in self.groups.items():
            overrides = {
                field: getattr(group.design, field) for field in group.design.model_fields_set
            }
            group.design = Design.model_validate(dict(self.design) | overrides)
            if group.design.arm_count != self.design.arm_count:
                raise ValueError(
                    f"group {name!r} has {group.design.arm_count} arms; all groups are fitted "
                    f"together, so each needs the design's {self.design.arm_count}"
                )
        return self

    @model_validator(mode="after")
    def _check_trial_count(self) -> "NewStudy":
        if self.trials > MAX_TRIALS:
            raise ValueError(f"a player would have {self.trials:,} trials; {MAX_TRIALS:,} at most")
        return self

    @model_validator(mode="after")
    def _check_placeholders(self) -> "NewStudy":
        known = ["player", *self.recorded_parameters]
        for field, allowed in [
            ("completion_url", known),
            ("screen_out_url", known),
            ("decline_url", []),
        ]:
            for name in URL_PLACEHOLDER.findall(getattr(self, field) or ""):
                if name not in allowed:
                    choices = ", ".join(allowed) or "none, because nothing is recorded"
                    raise ValueError(f"{field} has {{{name}}}; its placeholders are {choices}")
        return self

    @property
    def trials(self) -> int:
        """The number of trials for one player, played and watched, in the longest group."""
        return self.repeats * max(
            design.pulls * sum(len(block) for block, _ in design.list_conditions())
            for design in [group.design for group in self.groups.values()] or [self.design]
        )


class StudyInfo(BaseModel):
    id: str
    settings: NewStudy
    created: datetime
    open: bool
    players: int
    finished: int
    declined: int = 0
    """The number of participants who did not consent. Nothing else is stored about them."""
    screened_out: int = 0
    excluded: int = 0
    group_sizes: dict[str, int] = {}
    """The players of each group, without those who were excluded or screened out."""


class PlayerInfo(BaseModel):
    """A player, as the researcher sees it."""

    id: str
    parameters: dict[str, str]
    """The values of the study's `recorded_parameters`."""
    group: str | None
    state: PlayerState
    excluded: bool
    joined: datetime | None
    """None for a player who joined before this was recorded."""
    consented: datetime | None
    attempts: int
    """At the comprehension check."""
    step: int
    steps: int
    score: int
    bonus: float


class PlayerUpdate(Input):
    excluded: bool
    """An excluded player is left out of the CSV, of fits and of the group sizes."""


class StudyLink(BaseModel):
    path: str
    """Relative to the service's URL. The link only allows playing."""


class QuestionView(BaseModel):
    text: str
    options: list[str]


class Invitation(BaseModel):
    """What the holder of a link may know of its study."""

    study: str
    welcome: str
    open: bool
    trials: int
    consent: str
    recorded_parameters: list[str]
    questions: list[QuestionView]


class JoinRequest(Input):
    key: RequestKey | None = None
    """A random value. A repeat gives the same player, as does a repeated external id."""
    parameters: Annotated[dict[str, ParameterValue], Field(max_length=50)] = {}
    """The link's query. Only the study's `recorded_parameters` are stored."""
    consent: bool = False


class Decline(Input):
    key: RequestKey
    """A random value. A repeat is counted once."""


class CheckAttempt(Input):
    attempt: Annotated[Integer, Field(ge=0, le=100)]
    """The `attempts` of the last scene. A repeated attempt is idempotent."""
    answers: Annotated[list[Annotated[Integer, Field(ge=0)]], Field(max_length=MAX_QUESTIONS)]
    """For each question, an index into its options."""


class Ending(BaseModel):
    """The content of a participant's last screen."""

    code: str | None = None
    url: str | None = None
    debrief: str = ""


class ArmPull(BaseModel):
    arm: int
    reward: int | None
    """None where the design hides a teacher's rewards."""


class Move(Input):
    step: Annotated[Integer, Field(ge=0, le=MAX_TRIALS)]
    """The `step` of the last scene. A repeated move is idempotent."""
    arm: Annotated[Integer, Field(ge=0, le=1000)] | None = None
    """In a watch game, none: the teacher shoots."""
    reaction_ms: Annotated[Integer, Field(ge=-(2**40), le=2**40)] | None = None
    """From the display of the previous outcome to this shot. Negative if the shot came first."""


class PlayerView(BaseModel):
    """The state that a player may see. It has no payoffs, teacher names or future trials."""

    player: str
    step: int
    steps: int
    zone: int
    zones: int
    games: list[Game]
    game: int
    arms: int
    pulls: int
    shots: list[ArmPull]
    """The shots of the current game."""
    last: ArmPull | None
    score: int
    looks: int
    """Seeds the asteroids' shapes and colours, which are independent of their payoffs."""
    state: PlayerState = "playing"
    rewards_seen: bool = True
    """Whether a teacher's outcomes are shown."""
    instructions: str = ""
    """The text for the player's group, until the first trial."""
    attempts: int = 0
    attempts_left: int = 0
    """At the comprehension check."""
    ending: Ending | None = None
    """Once the player has finished, or is screened out."""
