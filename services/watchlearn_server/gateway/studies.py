"""/v1/studies, for researchers."""

import itertools
import secrets
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Header
from fastapi.responses import StreamingResponse

from watchlearn.errors import Conflict
from watchlearn.models.bandits import BanditFitSpec, Codes
from watchlearn.models.resources import JobInfo, Page
from watchlearn.models.studies import NewStudy, PlayerInfo, PlayerUpdate, StudyInfo, StudyLink
from watchlearn.paths import generate_id
from watchlearn_server.bandits import study_export
from watchlearn_server.bandits.players import Player
from watchlearn_server.gateway import jobs, submissions
from watchlearn_server.gateway.context import Context, Cursor, Limit, Service

router = APIRouter(prefix="/studies", tags=["studies"])
IdempotencyKey = Annotated[str | None, Header(max_length=200)]


@router.post("", status_code=201)
def create_study(
    settings: NewStudy, service: Service, idempotency_key: IdempotencyKey = None
) -> StudyInfo:
    """For a day, a repeat with the same `Idempotency-Key` and settings gives the same study."""
    Player.create_for_study(settings)  # Compiles the kernels before the first player joins.
    return service.store.studies.create(generate_id(), settings, idempotency_key)


@router.get("")
def list_studies(service: Service, cursor: Cursor = None, limit: Limit = 50) -> Page[StudyInfo]:
    """Newest first."""
    return service.store.studies.list_page(cursor, limit)


@router.get("/{study}")
def get_study(study: str, service: Service) -> StudyInfo:
    return service.store.studies.get_info(study)


@router.post("/{study}/links", status_code=201)
def create_link(study: str, service: Service) -> StudyLink:
    """Only its hash is kept, so it cannot be shown again. Earlier links go on working."""
    name = f"{get_study(study, service).id}/{secrets.token_hex(4)}"
    token = service.store.tokens.create(name, "play", study).token
    service.store.studies.add_link(study, token)
    return StudyLink(path=f"/play#{token}")


@router.delete("/{study}/links", status_code=204)
def revoke_links(study: str, service: Service) -> None:
    """Revoke every link. Players can resume through a new one."""
    service.store.tokens.revoke_study(get_study(study, service).id)


@router.get("/{study}/csv", response_class=StreamingResponse)
def download_trials(study: str, service: Service) -> StreamingResponse:
    """Every trial so far, as `watchlearn fit` reads them. Excluded players are left out."""
    chunks = _export_trials(service, study, with_parameters=True)
    return StreamingResponse(chunks, media_type="text/csv")


def _export_trials(service: Context, study: str, with_parameters: bool) -> Iterator[bytes]:
    store = service.store.studies
    players = store.iterate_players(study, store.list_player_ids(get_study(study, service).id))
    chunks = study_export.generate_trial_csv(
        players, store.has_reaction_times(study), with_parameters
    )
    return _require_content(chunks, "nobody has played this study yet, or all are excluded")


def _require_content(chunks: Iterator[bytes], message: str) -> Iterator[bytes]:
    """Raise `Conflict` now if `chunks` is empty, while the response can still be an error."""
    if (first := next(chunks, None)) is None:
        raise Conflict(message)
    return itertools.chain([first], chunks)


@router.post("/{study}/fit", status_code=202)
def fit_study(study: str, service: Service, idempotency_key: IdempotencyKey = None) -> JobInfo:
    """Queue a `bandit-fit` job on the trials so far. The job keeps them, without external ids."""
    settings = get_study(study, service).settings
    trials = b"".join(_export_trials(service, study, with_parameters=False))
    spec = BanditFitSpec(
        name=settings.name,
        trials=service.store.bandits.upload(trials),
        codes=Codes(arms=[str(arm) for arm in range(settings.design.arm_count)]),
    )
    if settings.groups:
        spec.columns = {"condition": ["group", "condition"]}
    try:
        info = jobs.enqueue_job(service, spec, idempotency_key and idempotency_key + spec.trials)
        submissions.save_submission(service, info.id, spec)
        return info
    finally:
        service.store.bandits.delete_upload(spec.trials)


@router.get("/{study}/players")
def list_players(
    study: str, service: Service, cursor: Cursor = None, limit: Limit = 50
) -> Page[PlayerInfo]:
    """Newest first."""
    store, settings = service.store.studies, get_study(study, service).settings
    ids = store.list_player_ids(study)[:cursor]
    start = max(len(ids) - limit, 0)
    players = store.iterate_players(study, ids[start:][::-1])
    return Page(items=[player.get_info(settings) for player in players], next=start or None)


@router.get("/{study}/players.csv", response_class=StreamingResponse)
def download_players(study: str, service: Service) -> StreamingResponse:
    """A row for each player, with external ids, consent, progress and bonus."""
    store, settings = service.store.studies, get_study(study, service).settings
    players = store.iterate_players(study, store.list_player_ids(study))
    chunks = study_export.generate_player_csv(players, settings)
    return StreamingResponse(
        _require_content(chunks, "nobody has joined this study yet"), media_type="text/csv"
    )


@router.patch("/{study}/players/{player}")
def update_player(study: str, player: str, update: PlayerUpdate, service: Service) -> PlayerInfo:
    """Exclude a player, or include one again. An excluded player can still finish."""
    store = service.store.studies
    updated = store.update_player(
        study, player, lambda state: setattr(state, "excluded", update.excluded)
    )
    return updated.get_info(store.get_settings(study))


@router.delete("/{study}/players/{player}", status_code=204)
def erase_player(study: str, player: str, service: Service) -> None:
    """Delete a player's trials, consent record and external ids. Earlier fits keep their copy."""
    service.store.studies.erase_player(study, player)


@router.post("/{study}/close")
def close_study(study: str, service: Service) -> StudyInfo:
    """No new player can start. Those who have started can finish."""
    return service.store.studies.close(study)


@router.delete("/{study}", status_code=204)
def delete_study(study: str, service: Service) -> None:
    """Delete a study with its trials and its links."""
    revoke_links(study, service)
    service.store.studies.delete(study)
