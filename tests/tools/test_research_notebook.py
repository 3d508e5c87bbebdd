"""The example notebook, executed in a Jupyter kernel."""

from pathlib import Path

import nbclient
import nbformat
import pytest

from helpers import ROOT


@pytest.mark.long
def test_the_notebook_trains_logs_searches_and_shows_a_video():
    notebook = nbformat.read(ROOT / "examples/research_workflow.ipynb", as_version=4)
    nbclient.execute(notebook, timeout=600)
    trained, frame, episode_return, video, search, _ = (
        output.data
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output.output_type == "execute_result"
    )
    for result in trained, search:
        assert "<table>" in result["text/html"]
        assert "image/svg+xml" in result["text/html"]
        assert len(result["text/plain"]) < 1000
    assert "td_loss" in frame["text/plain"]
    assert float(episode_return["text/plain"]) > 50  # A random policy gets about 22.
    assert "image/webp" in video["text/html"]
    assert list(Path("logs").glob("*/agents/dqn/0/events.out.tfevents.*"))
    assert Path("policy.onnx").exists()
