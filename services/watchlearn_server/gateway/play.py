"""/v1/play, for participants with a study's link."""

import functools
import gc
import random
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request

from watchlearn.errors import Conflict, Forbidden, InvalidInput, Unauthorized
from watchlearn.models.studies import (
    CheckAttempt,
    Decline,
    Ending,
    Invitation,
    JoinRequest,
    Move,
    PlayerView,
    QuestionView,
)
from watchlearn_server.bandits.enrollment import EnrolledPlayer, compute_join_digest
from watchlearn_server.gateway.access import BEARER_SCHEME
from watchlearn_server.gateway.context import Context, Service

router = APIRouter(prefix="/play", tags=["playing"])


def _get_linked_study(
    request: Request, service: Service, _: Annotated[Any, Depends(BEARER_SCHEME)]
) -> str:
    authorization = request.headers.get("authorization", "")
    try:
        study = service.store.tokens.authenticate(authorization, service.config.token).info.study
    except Unauthorized:
        token = authorization.partition(" ")[2].strip()
        raise Unauthorized(_describe_invalid_link(service, token)) from None
    if study is None:
        raise Forbidden("playing requires the token in a study's link")
    return study


def _describe_invalid_link(service: Context, token: str) -> str:
    """The game shows this text to the participant."""
    study = service.store.studies.find_linked_study(token)
    if study is None:
        return (
            "This link is incomplete, or no longer valid. Check that you copied all of it, "
            "or ask the researcher for a new one."
        )
    if service.store.studies.exists(study):
        return (
            "The researcher has withdrawn this link. Any progress is saved. "
            "Ask the researcher for a new link, and open it in this browser."
        )
    return "This study has ended. Contact the researcher if you expected to take part."


LinkedStudy = Annotated[str, Depends(_get_linked_study)]


@functools.cache
def _freeze_heap_once() -> None:
    """Exclude the imported modules and loaded kernels from garbage collection.

    A full collection of their 280,000 objects would stall every player's shot for over 0.1 s.
    """
    gc.collect()
    gc.freeze()


@router.get("")
def get_invitation(study: LinkedStudy, service: Service) -> Invitation:
    info = service.store.studies.get_info(study)
    settings = info.settings
    return Invitation(
        study=study,
        welcome=settings.welcome,
        open=info.open,
        trials=settings.trials,
        consent=settings.consent,
        recorded_parameters=settings.recorded_parameters,
        questions=[QuestionView(text=q.text, options=q.options) for q in settings.questions],
    )


@router.post("/declines", name="decline")
def decline_consent(decline: Decline, study: LinkedStudy, service: Service) -> Ending:
    """Count a participant who does not consent."""
    service.store.studies.record_decline(study, decline.key)
    return Ending(url=service.store.studies.get_settings(study).decline_url)


@router.post("/players", name="join", status_code=201)
def create_player(
    study: LinkedStudy, service: Service, request: JoinRequest | None = None
) -> PlayerView:
    """Join the study. A participant who has joined before gets the same player."""
    store, request = service.store.studies, request or JoinRequest()
    info = store.get_info(study)
    settings = info.settings
    if player := store.find_player(study, compute_join_digest(settings, request)):
        return player.get_view(settings)
    if not info.open:
        raise Conflict("this study is closed to new players")
    if settings.consent and not request.consent:
        raise InvalidInput.at("consent", "must be true to join this study")
    groups: list[str | None] = [*settings.groups] or [None]
    random.shuffle(groups)  # The order breaks ties between groups of equal size.
    candidates = [EnrolledPlayer.create(settings, request, group) for group in groups]
    _freeze_heap_once()
    return store.add_player(study, candidates).get_view(settings)


@router.get("/players/{player}", name="resume")
def get_player(player: str, study: LinkedStudy, service: Service) -> PlayerView:
    store = service.store.studies
    return store.get_player(study, player).get_view(store.get_settings(study))


@router.post("/players/{player}/answers", name="answer")
def submit_answers(
    player: str, attempt: CheckAttempt, study: LinkedStudy, service: Service
) -> PlayerView:
    """Attempt the comprehension check."""
    store = service.store.studies
    settings = store.get_settings(study)
    updated = store.update_player(study, player, lambda p: p.apply_attempt(settings, attempt))
    return updated.get_view(settings)


@router.post("/players/{player}/moves", name="move")
def submit_move(player: str, move: Move, study: LinkedStudy, service: Service) -> PlayerView:
    store = service.store.studies
    updated = store.update_player(study, player, lambda state: state.apply_move(move))
    return updated.get_view(store.get_settings(study))
