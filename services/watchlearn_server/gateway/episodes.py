"""/v1/datasets/{dataset}/episodes: listing and deleting the episodes of a demonstrated dataset."""

from collections import Counter

from fastapi import APIRouter

from watchlearn.errors import Conflict, NotFound
from watchlearn.models.datasets import DatasetInfo
from watchlearn.models.resources import EpisodeInfo
from watchlearn_server.buffers.demonstrations import Demonstrations
from watchlearn_server.gateway.context import Service
from watchlearn_server.store.datasets import DatasetStore, DatasetUpdate, ReadCursor

router = APIRouter(prefix="/datasets", tags=["datasets"])


def _count_steps_by_episode(store: DatasetStore, info: DatasetInfo) -> Counter[int]:
    if info.uploaded:
        raise Conflict(f"dataset {info.id!r} was uploaded; only demonstrated episodes have ids")
    return Counter(store.read(info.id, info.spaces, ReadCursor()).steps.episodes.tolist())


@router.get("/{dataset}/episodes")
def list_episodes(dataset: str, service: Service) -> list[EpisodeInfo]:
    """Oldest first."""
    store = service.store.datasets
    lengths = _count_steps_by_episode(store, store.get_info(dataset))
    return [EpisodeInfo(id=episode, steps=steps) for episode, steps in lengths.items()]


@router.delete("/{dataset}/episodes/{episode}", status_code=204)
def delete_episode(dataset: str, episode: int, service: Service) -> None:
    """Remove an episode that has ended, from the dataset and from the agents that watch it."""
    store = service.store.datasets
    info = store.get_info(dataset)
    step_count = _count_steps_by_episode(store, info)[episode]
    if not step_count:
        raise NotFound(f"dataset {dataset!r} has no episode {episode}")
    generation, spaces = store.ensure(dataset, info.spaces, "dataset")
    # A stream's message is applied once, so concurrent requests subtract `step_count` once.
    update = DatasetUpdate(
        stream=f"delete {episode}",
        sequence=1,
        state=b"",
        spaces=spaces,
        steps=Demonstrations.create_empty(spaces),
        discarded={episode: step_count},
    )
    store.append(dataset, generation, update)
