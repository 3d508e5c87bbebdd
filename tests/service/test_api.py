import json
import re
import socket
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn

import watchlearn
from helpers import ENDLESS, SMALL, wait_until
from watchlearn_server.config import ProcessConfig
from watchlearn_server.gateway import jobs as job_routes
from watchlearn_server.gateway.app import create_app

TINY = {"env": "cartpole", "steps": 100, "agents": ["dqn"]}


@pytest.fixture
def http(service):
    headers = {"Authorization": f"Bearer {service.token}"}
    with httpx.Client(base_url=service.url, headers=headers, timeout=120) as http:
        yield http


def test_a_job_over_plain_http(http):
    text = "env: foraging\nsteps: 300\nseeds: 2\neval: {every: 100}"
    accepted = http.post("/v1/jobs", content=text, headers={"Content-Type": "application/yaml"})
    assert (accepted.status_code, accepted.json()["state"]) == (202, "queued")
    job = f"/v1/jobs/{accepted.json()['id']}"
    events = http.get(f"{job}/events")
    assert events.headers["content-type"].startswith("text/event-stream")
    assert events.headers["x-accel-buffering"] == "no"
    assert events.headers["cache-control"] == "no-cache"
    last = json.loads(events.text.split("data: ")[-1])
    assert (last["state"], last["progress"]) == ("succeeded", 1)
    result = http.get(f"{job}/result").json()
    assert (result["metric"], result["comparisons"]) == ("path_length", [])
    run = result["agents"]["trust"]["runs"][1]
    assert (run["seed"], run["steps"], run["steps_to_target"]) == (1, [100, 200, 300], None)
    assert "data:image/svg+xml" in http.get(f"{job}/report").text
    assert http.delete(job).status_code == 204
    for path in job, f"{job}/events":
        missing = http.get(path)
        assert (missing.status_code, missing.json()["code"]) == (404, "not_found")


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_depends_on_the_route(http, chunked):
    body = b" " * (2**20 + 1)
    content = [body] if chunked else body
    for path in "/v1/jobs", "/v1/studies":
        response = http.post(path, content=content)
        assert (response.status_code, response.json()["code"]) == (413, "limit_exceeded")
        assert "1,048,576 bytes" in response.json()["message"]
        assert response.headers["x-content-type-options"] == "nosniff"
    upload = http.post("/v1/trial-files", content=content).json()["id"]
    assert http.delete(f"/v1/trial-files/{upload}").status_code == 204


def test_an_oversized_request_has_no_effect(http):
    study = f"/v1/studies/{http.post('/v1/studies', json={'name': 'limit'}).json()['id']}"
    assert http.post(f"{study}/close", content=b" " * 2**21).status_code == 413
    assert http.get(study).json()["open"]


def test_event_streams_are_limited_and_a_disconnect_frees_a_slot(store, redis_url, monkeypatch):
    monkeypatch.setattr(job_routes, "MAX_EVENT_STREAMS", 1)
    app = create_app(ProcessConfig(redis_url=redis_url, token="secret"))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    headers = {"Authorization": "Bearer secret"}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=120) as http:
            path = f"/v1/jobs/{http.post('/v1/jobs', json=TINY).json()['id']}/events"

            def get_stream_status():
                with http.stream("GET", path) as response:
                    return response.status_code

            with http.stream("GET", path) as first:
                assert (first.status_code, get_stream_status()) == (200, 413)
            wait_until(lambda: get_stream_status() == 200)
    finally:
        server.should_exit = True
        thread.join()


def test_openapi_references_all_resolve(http):
    document = http.get("/openapi.json")
    referenced = set(re.findall(r'"#/components/schemas/([^"]+)"', document.text))
    assert (
        {"TrainSpec", "SldrlSettings", "TrainResult"}
        <= referenced
        <= set(document.json()["components"]["schemas"])
    )
    events = document.json()["paths"]["/v1/jobs/{job}/events"]["get"]["responses"]
    assert list(events["200"]["content"]) == ["text/event-stream"]
    assert list(events["404"]["content"]) == ["application/json"]
    assert http.get("/docs").status_code == 200


def test_a_bad_spec_is_refused_at_submission(client, http):
    newest = [job.id for job in client.jobs.list()][:1]
    with pytest.raises(watchlearn.InvalidInput) as rejected:
        client.submit(TINY | {"agents": ["bc"]})
    assert rejected.value.problems[0]["field"] == "agents.bc.teachers"
    assert http.post("/v1/jobs", json=TINY | {"stepz": 1}).status_code == 422
    assert http.post("/v1/jobs", content=b" " * 2**21).status_code == 413
    assert http.get("/v1/jobs?limit=0").json()["problems"][0]["field"] == "query.limit"
    assert [job.id for job in client.jobs.list()][:1] == newest


def test_idempotency_keys(client):
    first, again = client.submit(TINY, "key"), client.submit(TINY, "key")
    assert first.id == again.id != client.submit(TINY).id
    with pytest.raises(watchlearn.Conflict, match="another spec"):
        client.submit(TINY | {"seeds": 2}, "key")
    first.wait()
    first.delete()
    assert client.submit(TINY, "key").id != first.id


def test_lists_are_paged_newest_first(client):
    submitted = [client.submit(TINY) for _ in range(5)]
    listed = [job.id for job in client.jobs.list(page_size=2)]
    assert listed[:5] == [job.id for job in reversed(submitted)]
    assert len(set(listed)) == len(listed)


def test_long_jobs_show_progress_share_the_workers_and_can_be_cancelled(client):
    long = client.submit(ENDLESS | {"steps": 10**8, "seeds": 2})
    running = next(info for info in long.events() if info.progress > 0)
    assert (running.state, running.seconds_left > 10) == ("running", True)
    assert client.submit(TINY).wait(timeout=60).agents["dqn"].runs[0].total_steps == 100
    with pytest.raises(watchlearn.Timeout):
        long.wait(timeout=0.3)
    for premature_call in long.result, long.delete:
        with pytest.raises(watchlearn.Conflict):
            premature_call()
    assert long.cancel().state == "cancelled"
    with pytest.raises(watchlearn.JobCancelled):
        long.wait()
    long.delete()


def test_a_failing_environment_fails_its_job(client):
    job = client.submit(TINY | {"env": {"id": "Match-v0", "options": {"fault": "raise"}}})
    with pytest.raises(watchlearn.JobFailed, match="the motor is on fire"):
        job.wait()
    assert "Match-v0" in client.environments()


def test_agents_are_kept_evaluated_trained_further_and_deleted_with_their_job(client):
    name = "a b?%#|=é"
    job = client.submit(SMALL | {"agents": {name: {"algorithm": "bc"}}})
    agent = job.wait().saved(name, 1)
    assert agent == f"{job.id}/{name}/1"
    assert len(list(client.agents.list(job.id, page_size=2))) == 3
    assert client.submit({"kind": "evaluate", "agent": agent}).wait().score.value == 10
    further = client.submit(SMALL | {"agents": {"more": {"start_from": f"{job.id}/{name}"}}})
    job.delete()  # The new job has its own copies.
    assert client.agents.get(further.wait().saved("more", 1)).info.steps == 3000
    with pytest.raises(watchlearn.NotFound):
        client.agents.get(agent)


def test_agent_files_pass_between_the_service_and_the_disk(client):
    local = watchlearn.run(SMALL | {"agents": ["bc"]}).saved("bc", 2)
    result = client.submit({"kind": "evaluate", "agent": local}).wait()
    assert result.score.value == 11
    assert (
        client.agents.get(result.spec.agent).download("copy").read_bytes()
        == Path(local).read_bytes()
    )


def test_the_service_never_reads_a_path_that_a_request_names(http):
    local = watchlearn.run(TINY).saved("dqn", 0)
    rejected = http.post("/v1/jobs", json={"kind": "evaluate", "agent": local})
    assert (rejected.status_code, rejected.json()["problems"][0]["field"]) == (422, "agent")
