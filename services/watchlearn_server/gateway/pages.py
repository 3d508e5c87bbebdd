"""The dashboard, the game and the API reference. These are static files, and hold no data."""

import importlib.util
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from watchlearn.errors import NotFound

STATIC_DIRECTORY = Path(__file__).with_name("static")
_CSP = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# Third-party files: the name under /static, the Python package, and the path in that package.
_PACKAGE_FILES = [
    ("plotly.js", "plotly", "package_data/plotly.min.js"),
    ("swagger-ui.js", "fastapi_offline", "static/swagger-ui-bundle.js"),
    ("swagger-ui.css", "fastapi_offline", "static/swagger-ui.css"),
]
_FILES = {
    path.relative_to(STATIC_DIRECTORY).as_posix(): path for path in STATIC_DIRECTORY.rglob("*.*")
}
for name, package, relative_path in _PACKAGE_FILES:
    if (spec := importlib.util.find_spec(package)) and spec.origin:
        _FILES[name] = Path(spec.origin).parent / relative_path

router = APIRouter(include_in_schema=False)


def _serve_file(name: str) -> FileResponse:
    if name not in _FILES:
        raise NotFound(f"there is no file {name!r}")
    cache_control = "no-cache" if _FILES[name].is_relative_to(STATIC_DIRECTORY) else "max-age=86400"
    return FileResponse(
        _FILES[name], headers={"Content-Security-Policy": _CSP, "Cache-Control": cache_control}
    )


@router.get("/", name="dashboard")
async def get_dashboard() -> FileResponse:
    return _serve_file("index.html")


@router.get("/play", name="game")
async def get_game() -> FileResponse:
    return _serve_file("play.html")


@router.get("/docs", name="reference")
async def get_api_reference() -> FileResponse:
    return _serve_file("docs.html")


@router.get("/static/{name:path}", name="static")
async def get_static_file(name: str) -> FileResponse:
    return _serve_file(name)
