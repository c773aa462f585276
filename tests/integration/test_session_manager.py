"""Sessions, their limits and the workers, without HTTP, on a tiny model."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import create_tiny_backend
from ui_client import connect_in_process

from foolscope import FoolscopeError
from foolscope.attacks.gaker.checkpoint import CheckpointMetadata, GeneratorCheckpoint
from foolscope.attacks.gaker.gates import GatedExtractor
from foolscope.attacks.gaker.guided import GuidedArchitecture, GuidedGenerator
from foolscope.data.images import encode_data_url, encode_png
from foolscope.runs.recorder import Progress
from foolscope.runs.request import AttackRequest
from foolscope.ui import app, camera, session_manager, uploads, workers
from foolscope.ui.backend import Job
from foolscope.ui.session import Session, Task
from foolscope.ui.session_manager import SessionManager
from foolscope.utils.progress import ProgressEvent

ENDLESS_STEPS = 100_000
PHOTO_SIDE = 1000
PHOTO_BYTES = 3 * PHOTO_SIDE**2


@pytest.fixture(autouse=True)
def upload_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))


@pytest.fixture
def manager(model):
    created = SessionManager(create_tiny_backend(model))
    yield created
    created.close_workers()


@pytest.fixture
def connect(manager):
    """Returns a new visitor on the Any target tab."""

    def connect_visitor():
        client = connect_in_process(manager)
        client.do("tab", value="target")
        return client

    return connect_visitor


def upload_photo(client, value=0):
    photo = torch.full((3, PHOTO_SIDE, PHOTO_SIDE), value, dtype=torch.uint8)
    return client.do("pick", "source", "photo.png", file=client.upload(encode_png(photo)))


def run_job_steps(manager, step_count):
    for _ in range(step_count):
        manager.jobs.run_step()


def make_absent(client, seconds):
    client.session.seen_at -= seconds


def test_an_action_that_is_sent_twice_is_applied_once(connect):
    client = connect()
    client.set(eps=5)
    for _ in range(2):
        client.do("nudge", value="up", id="resent")
    assert set(client.controls.values["eps"]) == {"6"}


def test_only_changed_panels_are_sent(connect):
    client = connect()
    assert client.poll()["panels"] == {}
    assert "top" not in client.do("set", "eps", 3)["panels"]


def test_a_job_waits_for_its_queued_call_and_starts_once(manager, connect, monkeypatch):
    client = connect()
    with monkeypatch.context() as patch:
        patch.setattr(client, "poll", lambda action: client.request_update(client.identity | {"action": action}))
        assert client.do("start")["job_endpoint"] == "/craft_target"
    assert not manager.jobs.run_step()
    client.reload()
    manager.jobs.enqueue(client.session)
    assert client.poll()["job_endpoint"] is None
    assert "Done." in client.wait_until_idle().text("start")


def test_every_live_image_of_a_per_image_attack_has_its_own_label(manager, model, photos):
    request = AttackRequest.from_run(connect_in_process(manager).session.get_attack_tab("target").view.run)
    request = AttackRequest(type(request.attack)(steps=6), ["resnet50"], photos[0], request.target)
    runs = [progress.run for progress in manager.backend.attack(request) if progress.run]
    assert len(runs) >= 6
    for run in runs:
        assert run.record.top("adversarial") == model.predict(run.picture("adversarial"))[0]


def test_a_job_outlasts_a_network_cut_while_another_visitor_waits(manager, connect):
    absent, waiting = connect(), connect()
    absent.set(steps=ENDLESS_STEPS).do("start")
    waiting.do("start")
    make_absent(absent, 100)
    run_job_steps(manager, 3)
    assert absent.session.task.status == "running"
    make_absent(absent, workers.ABSENCE_TIMEOUT_SECONDS)
    assert "Done." in waiting.wait_until_idle().text("start")
    assert "page was unreachable" in absent.wait_until_idle().text("start")


def test_the_time_limit_applies_only_while_another_job_waits(manager, connect):
    first, second = connect(), connect()
    first.set(steps=ENDLESS_STEPS).do("start")
    run_job_steps(manager, 3)
    first.session.task.started_at -= workers.TIME_LIMIT_SECONDS
    run_job_steps(manager, 3)
    assert first.session.task
    second.do("start")
    run_job_steps(manager, 1)
    assert "limit of 300 s" in first.wait_until_idle().text("start")


def test_stop_frees_the_worker_at_the_next_step(manager, connect):
    first, second = connect(), connect()
    first.set(steps=ENDLESS_STEPS).do("start")
    second.do("start")
    run_job_steps(manager, 3)
    assert manager.jobs.count_jobs_ahead(second.session) == 1
    first.do("stop")
    run_job_steps(manager, 1)
    assert manager.jobs.count_jobs_ahead(second.session) == 0


@pytest.mark.parametrize("stopped_pass", ["forward", "backward"])
def test_stop_interrupts_a_step_between_layers(manager, stopped_pass):
    session = Session()
    completed_passes = []

    def stop_during(name):
        if name == stopped_pass:
            manager.jobs.stop(session)

    def generate_steps():
        yield Progress(ProgressEvent("Refining", 1, 2), None)
        inputs = torch.ones(1, requires_grad=True)
        hidden = inputs.sin()
        hidden.register_hook(lambda _: stop_during("backward"))
        stop_during("forward")
        loss = hidden.sin()
        completed_passes.append("forward")
        loss.backward()
        completed_passes.append("backward")
        yield Progress(ProgressEvent("Refining", 2, 2), None)

    task = Task("target", Job("/craft_target", lambda: None, generate_steps()), finish=lambda _: None)
    manager.jobs.submit(session, task)
    manager.jobs.enqueue(session)
    run_job_steps(manager, 2)
    assert stopped_pass not in completed_passes
    assert (task.status, task.error, task.progress.step.done) == ("finished", "", 1)


def test_a_full_queue_refuses_immediately(connect, monkeypatch):
    monkeypatch.setattr(workers, "MAX_JOBS", 1)
    connect().do("start")
    client = connect()
    assert client.do("start")["refused"]
    assert "queue is full" in client.text("notice")
    assert client.session.task is None


def test_a_download_delays_no_other_visitor_and_can_be_stopped(manager, connect):
    get_classifier = manager.backend.cache.get_classifier
    download_requests = threading.Semaphore(0)
    download_finished = threading.Event()

    def download_slowly(name):
        if name == "resnet152":
            download_requests.release()
            download_finished.wait()
        return get_classifier(name)

    def connect_to_threads():
        client = connect()
        client.idle = lambda: time.sleep(0.01)
        return client

    manager.backend.cache.get_classifier = download_slowly
    manager.start_workers()
    running, scoring, other = connect_to_threads(), connect_to_threads(), connect_to_threads()
    running.start_job = lambda _: threading.Thread(target=manager.jobs.enqueue, args=[running.session]).start()
    try:
        running.set(surrogate="resnet152").do("start")
        scoring.set(other="resnet152")
        assert download_requests.acquire(timeout=60)
        assert download_requests.acquire(timeout=60)
        assert "Done." in other.run().text("start")
        running.do("stop")
        assert running.session.task is None
    finally:
        download_finished.set()
    assert scoring.wait_until_idle().session.get_attack_tab("target").view.run.record.top("adversarial", "resnet152")


def test_a_failed_download_ends_the_job_with_its_message(manager, connect):
    def fail_download(name):
        raise FoolscopeError(f"{name}: could not be downloaded.")

    client = connect()
    manager.backend.cache.get_classifier = fail_download
    assert "resnet50: could not be downloaded" in client.run().text("notice")


def test_at_most_two_uploads_are_decoded_at_once(connect):
    paths = [connect().upload(b"content") for _ in range(6)]
    open_paths = []

    def count_while_open(path):
        with uploads.open_upload(path):
            open_paths.append(path)
            time.sleep(0.05)
            open_count = len(open_paths)
            open_paths.remove(path)
        return open_count

    with ThreadPoolExecutor(len(paths)) as pool:
        assert max(pool.map(count_while_open, paths)) <= 2


def test_a_visitor_over_their_memory_limit_loses_only_their_oldest_run(connect, monkeypatch):
    client = connect()
    for value in (1, 2):
        upload_photo(client, value)
        client.run(steps=1)
    history = client.session.get_attack_tab("target").history
    newest = history[0]
    monkeypatch.setattr(session_manager, "MAX_SESSION_BYTES", client.session.measure_tensors() + PHOTO_BYTES / 2)
    upload_photo(client, 3)
    assert history == [newest]
    assert "oldest run was removed" in client.text("notice")


def test_full_memory_refuses_uploads_and_evicts_only_absent_visitors(connect, monkeypatch):
    present, absent, newcomer = connect(), connect(), connect()
    upload_photo(present)
    upload_photo(absent)
    limit = sum((present.session.tensor_sizes | absent.session.tensor_sizes).values())
    monkeypatch.setattr(session_manager, "MAX_TOTAL_BYTES", limit)
    assert upload_photo(newcomer)["refused"]
    assert "accepts no upload" in newcomer.text("notice")
    make_absent(absent, session_manager.EVICTION_GRACE_SECONDS)
    assert not upload_photo(newcomer)["refused"]
    present.poll()
    assert not present.session.lost
    absent.poll()
    assert (absent.session.lost, absent.session.lost_reason) == (True, "memory")


def test_a_lost_session_knows_whether_it_expired_or_the_server_restarted(manager, connect):
    expired, restarted = connect().set(eps=3), connect().set(eps=3)
    make_absent(expired, session_manager.IDLE_TIMEOUT_SECONDS + 1)
    connect()
    restarted.manager = SessionManager(manager.backend)
    for client, reason in ((expired, "idle"), (restarted, "restart")):
        assert client.do("start")["refused"]
        assert (client.session.lost, client.session.lost_reason) == (True, reason)


def test_a_full_server_refuses_newcomers_and_keeps_those_with_work(connect, monkeypatch):
    monkeypatch.setattr(session_manager, "MAX_SESSIONS", 2)
    working, browsing = connect().set(eps=3), connect()
    with pytest.raises(FoolscopeError, match="server is full"):
        connect()
    make_absent(working, session_manager.CONNECTED_SECONDS + 2)
    make_absent(browsing, session_manager.CONNECTED_SECONDS + 1)
    connect()
    working.poll()
    assert not working.session.lost


def test_a_requests_generator_is_kept_only_if_it_ships(manager, photos):
    requested = []
    manager.backend.cache.get_generator = lambda _, source: requested.append(source)
    manager.backend.generators = {"resnet50": "operators.safetensors"}
    template = AttackRequest.from_run(connect_in_process(manager).session.get_attack_tab("target").view.run)
    for generator in ("vgg16", None, "someone/else"):
        manager.backend.load_inputs(AttackRequest(template.attack, ["resnet50"], photos[0], template.target, generator))
    assert requested == ["vgg16", "operators.safetensors", "operators.safetensors"]


def test_a_camera_frame_is_labelled_as_the_model_labels_it(manager, model, photos):
    session = connect_in_process(manager).session
    reply = camera.attack_frame(manager.backend, session, encode_data_url(encode_png(photos[0])))
    adversarial = session.get_attack_tab("universal").view.run.perturbation.apply(photos[0])
    assert torch.equal(camera.decode_frame(reply["image"]), adversarial)
    for label, image in zip(reply["labels"], (photos[0], adversarial), strict=True):
        assert label.startswith(model.predict(image)[0][0].label)


def test_the_generator_continues_from_frame_to_frame_until_its_settings_change(manager, model, photos):
    extractor = GatedExtractor(model)
    feature_count = extractor.read(photos[0]).features.shape[1]
    architecture = GuidedArchitecture(features=feature_count, channels=8, gates=extractor.widths)
    metadata = CheckpointMetadata(
        preset="guided",
        architecture=architecture,
        extractor="resnet50",
        extractor_weights="tiny resnet50",
        eps=16,
        known_classes={},
    )
    checkpoint = GeneratorCheckpoint(GuidedGenerator(architecture).requires_grad_(False), metadata)
    manager.backend.cache.get_generator = lambda *_: checkpoint
    client = connect_in_process(manager)
    client.do("tab", value="target")
    client.do("camera", value="target")
    session = client.session

    def attack_frame(frame):
        reply = camera.attack_frame(manager.backend, session, encode_data_url(encode_png(frame)))
        return int((camera.decode_frame(reply["image"]).int() - frame).abs().max())

    assert attack_frame(photos[0]) == 16
    first = session.camera_stream
    assert attack_frame(photos[0].roll(3, 2)) == 16
    assert session.camera_stream.state.target_batch is first.state.target_batch
    assert not torch.equal(session.camera_stream.state.perturbation.values, first.state.perturbation.values)
    assert attack_frame(photos[0][:, :100, :120]) == 16
    client.set(eps="4")
    assert attack_frame(photos[0][:, :100, :120]) == 4


def test_the_camera_names_a_surrogate_that_has_no_generator(manager, photos):
    client = connect_in_process(manager)
    client.do("camera", value="target")
    with pytest.raises(FoolscopeError, match="ResNet-50 has no generator"):
        camera.attack_frame(manager.backend, client.session, encode_data_url(encode_png(photos[0])))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ("data:image/png;base64,AAAA", "could not be read"),
        (encode_data_url(encode_png(torch.zeros(3, 8, 513, dtype=torch.uint8))), "too large"),
    ],
    ids=["damaged", "oversized"],
)
def test_an_invalid_camera_frame_is_refused(frame, message):
    with pytest.raises(FoolscopeError, match=message):
        camera.decode_frame(frame)


def test_warming_the_caches_downloads_no_judge(manager, monkeypatch):
    download_flags = []

    def fail_to_find(_, download=True):
        download_flags.append(download)
        raise FoolscopeError("not on disk")

    manager.backend.cache.get_vlm = fail_to_find
    monkeypatch.setattr(app, "render_page", lambda *_: None)
    app.warm_caches(manager.backend)
    assert download_flags == [False]
