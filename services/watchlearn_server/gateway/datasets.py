"""/v1/datasets: uploaded files, and what was demonstrated over step control."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter

from watchlearn import spec_files
from watchlearn.errors import Conflict
from watchlearn.models.base import Input, Name, parse
from watchlearn.models.datasets import Columns, DatasetDetails, DatasetInfo, DatasetSummary, Layout
from watchlearn.models.resources import Page
from watchlearn_server import datasets
from watchlearn_server.datasets import writing
from watchlearn_server.gateway.context import (
    BINARY,
    FILE_BODY,
    Context,
    Cursor,
    Limit,
    Service,
)

router = APIRouter(prefix="/datasets", tags=["datasets"])
# Part of a generated name, so that a file which an earlier reader stored is read again.
READER_VERSION = 2
_reader_pool = ThreadPoolExecutor(2)  # A file being read takes several times its size.


class Upload(Input):
    """A `Layout`, as a query. Repeat a parameter to give several values."""

    name: Name | None = None
    """Unless given, it comes from the content, so a repeat stores nothing new."""
    observation: list[str] = []
    action: list[str] = []
    episode: list[str] = []
    reward: list[str] = []
    time: list[str] = []
    done: list[str] = []
    group: list[str] = []
    gap: float | None = None
    bins: list[int] = []
    spaces: str | None = None
    """As JSON."""

    def parse_layout(self) -> Layout:
        fields: dict[str, Any] = {
            "columns": self.model_dump(include=set(Columns.model_fields)),
            "gap": self.gap,
            "bins": self.bins[0] if len(self.bins) == 1 else self.bins or None,
            "spaces": self.spaces and spec_files.decode(self.spaces.encode(), is_json=True),
        }
        return parse(TypeAdapter(Layout), fields)


@router.post("", status_code=201, openapi_extra=FILE_BODY)
async def upload_dataset(
    request: Request, service: Service, upload: Annotated[Upload, Query()]
) -> DatasetDetails:
    """Store a CSV, xlsx, Parquet, JSON, NPZ or HDF5 file, or a zipped Minari or LeRobot dataset."""
    layout = upload.parse_layout()
    content = await request.body()
    return await asyncio.wrap_future(
        _reader_pool.submit(_store_upload, service, upload.name, layout, content)
    )


def _store_upload(
    service: Context, name: str | None, layout: Layout, content: bytes
) -> DatasetDetails:
    digest = hashlib.sha256(content)
    digest.update(f"{READER_VERSION}{layout.model_dump_json()}".encode())
    store, dataset_id = service.store.datasets, name or f"file-{digest.hexdigest()[:16]}"
    dataset = None if store.exists(dataset_id) else datasets.read(content, layout)
    if dataset is None or not store.upload(dataset_id, dataset):
        if name:
            raise Conflict(
                f"there is a dataset named {name!r} already; delete it, or use another name"
            )
        dataset = store.load(dataset_id)
    return DatasetDetails(**dict(store.get_info(dataset_id)), import_report=dataset.import_report)


@router.get("")
def list_datasets(service: Service, cursor: Cursor = None, limit: Limit = 50) -> Page[DatasetInfo]:
    """Newest first."""
    return service.store.datasets.list_page(cursor, limit)


@router.get("/{dataset}")
def get_dataset(dataset: str, service: Service) -> DatasetSummary:
    store = service.store.datasets
    return writing.summarize_dataset(store.get_info(dataset), store.load(dataset))


@router.get("/{dataset}/csv", response_class=StreamingResponse)
def download_csv(dataset: str, service: Service) -> StreamingResponse:
    """With the columns `episode, obs_0 ... obs_n, action`, and `reward` if there are any."""
    content = writing.generate_csv(service.store.datasets.load(dataset))
    return StreamingResponse(content, media_type="text/csv")


@router.get("/{dataset}/npz", response_class=Response)
def download_npz(dataset: str, service: Service) -> Response:
    """With its spaces."""
    return Response(writing.encode_npz(service.store.datasets.load(dataset)), media_type=BINARY)


@router.delete("/{dataset}", status_code=204)
def delete_dataset(dataset: str, service: Service) -> None:
    service.store.datasets.delete(dataset)
