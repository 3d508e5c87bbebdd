"""A video of one episode."""

from __future__ import annotations

import base64
import os
from pathlib import Path

from pydantic import BaseModel, Field

from watchlearn.output_directory import translate_write_errors


class Video(BaseModel):
    """The start of one greedy episode of a saved agent."""

    seed: int
    steps: int
    """How many steps it shows."""
    score: float
    """Over those steps."""
    webp: str = Field(repr=False, pattern=r"^[A-Za-z0-9+/]*={0,2}$")
    """An animated WebP image, in base64."""

    @property
    def data_url(self) -> str:
        return f"data:image/webp;base64,{self.webp}"

    @property
    def caption(self) -> str:
        return f"Seed {self.seed}: a score of {self.score:,.6g} in {self.steps:,} steps."

    def save(self, file: str | os.PathLike[str]) -> Path:
        """Write it as an animated WebP file."""
        with translate_write_errors(file):
            Path(file).write_bytes(base64.b64decode(self.webp))
        return Path(file)

    def _repr_html_(self) -> str:
        return f'<img src="{self.data_url}" alt="{self.caption}"><p>{self.caption}</p>'
