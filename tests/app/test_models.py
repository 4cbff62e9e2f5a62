"""Downloading and switching models. The real hub client talks to a local hub that serves the starter as Vevo2."""

import filecmp
import json
import shutil
import threading
import weakref
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, try_to_load_from_cache

from support.cli import run_main
from support.hub import HubServer
from support.window import LEFT_BUTTON, TEXT
from timbrel import Engine, History, Refused, Stopped, TimbrelError
from timbrel.library import models
from timbrel.library.catalog.vevo2 import AR_DIRECTORY, FLOW_DIRECTORY, VEVO2
from timbrel.library.hub import fetch_whisper
from timbrel.types.stack import StackEntry
from timbrel.utils import download
from timbrel.utils.progress import NULL_MONITOR, ProgressMonitor
from timbrel_app.gui.state import WindowState, load_state

FLOW_WEIGHTS = f"{FLOW_DIRECTORY}/model.safetensors"

pytestmark = pytest.mark.network


@pytest.fixture
def hub(tmp_path, monkeypatch):
    stub_whisper_directory = tmp_path / "whisper"
    stub_whisper_directory.mkdir()
    for filename in ("config.json", "tokenizer.json", "model.safetensors"):
        (stub_whisper_directory / filename).write_text("{}")
    repositories = {
        VEVO2.name: models.STARTER_DIRECTORY,
        "openai/whisper-medium": stub_whisper_directory,
        "openai/whisper-tiny": fetch_whisper(384, NULL_MONITOR),
    }
    with HubServer(repositories) as server:
        # huggingface_hub reads HF_ENDPOINT only at import, so patch the constants that it derives.
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)  # some mirrors recommend this
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**16)
        assert VEVO2.list_missing_downloads()[0].url.startswith(server.url)
        yield server
        server.shutdown()


def assert_download_matches_source():
    cache_directory = VEVO2.find_cached_directory()
    matching_files, _, _ = filecmp.cmpfiles(models.STARTER_DIRECTORY, cache_directory, VEVO2.files, shallow=False)
    assert matching_files == list(VEVO2.files)


def list_start_offsets(hub, filename):
    return [start_offset for name, start_offset in hub.requests if name == filename]


def test_download_retries_truncated_and_corrupt_responses(hub):
    hub.truncation_counts[FLOW_WEIGHTS] = 1
    hub.corruption_counts[f"{AR_DIRECTORY}/config.json"] = 1
    hub.corruption_counts[f"{AR_DIRECTORY}/model.safetensors"] = 1
    models.download_vevo2()
    assert_download_matches_source()
    first_offset, retry_offset = list_start_offsets(hub, FLOW_WEIGHTS)
    assert first_offset == 0
    assert retry_offset > 0


@pytest.mark.parametrize(("status", "cause"), [(401, "token"), (403, "denied"), (404, "does not have")])
def test_download_error_names_http_status(hub, status, cause):
    hub.error_statuses = [status] * 10
    with pytest.raises(TimbrelError, match=f"{cause}.*HTTP {status}"):
        models.download_vevo2()


def test_download_retries_rate_limit_and_unavailable_server(hub, monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
    hub.error_statuses = [429, 503]
    models.download_vevo2()
    assert_download_matches_source()


def test_download_stores_only_listed_files_in_hub_cache(hub):
    models.download_vevo2()
    cache_directory = VEVO2.find_cached_directory()
    assert len([path for path in cache_directory.rglob("*") if path.is_file()]) == 12
    cached_path = try_to_load_from_cache(VEVO2.name, FLOW_WEIGHTS, revision=VEVO2.revision)
    assert cached_path == str(cache_directory / FLOW_WEIGHTS)


def test_download_skips_cached_files(hub):
    models.download_vevo2()
    hub.requests.clear()
    models.download_vevo2()
    assert hub.requests == []


def test_cancelled_download_is_not_loaded_and_resumes_mid_file(hub):
    [spec] = [spec for spec in VEVO2.list_missing_downloads() if spec.url.endswith(FLOW_WEIGHTS)]
    cancel_event = threading.Event()

    def cancel_once_started(_progress):
        if spec.downloaded_bytes:
            cancel_event.set()

    hub.truncation_counts[FLOW_WEIGHTS] = 1  # the client then waits a second before it retries
    with pytest.raises(Stopped):
        models.download_vevo2(ProgressMonitor(cancel_once_started, cancel_event))
    with pytest.raises(Refused, match="has not been downloaded"):
        Engine("vevo2")
    models.download_vevo2()
    assert_download_matches_source()
    assert list_start_offsets(hub, FLOW_WEIGHTS).count(0) == 1


def test_download_reports_persistent_corruption(hub):
    hub.corruption_counts[FLOW_WEIGHTS] = 9
    with pytest.raises(TimbrelError, match=r"model\.safetensors keeps arriving damaged"):
        models.download_vevo2()
    assert not models.is_model_available("vevo2")


def test_download_reports_insufficient_disk_space(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=download.DISK_HEADROOM_BYTES))
    with pytest.raises(TimbrelError, match=r"needs 0\.2 GB free"):
        models.download_vevo2()
    assert not models.is_model_available("vevo2")


def test_download_reports_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TimbrelError, match="HF_HUB_OFFLINE is set"):
        models.download_vevo2()
    assert not models.is_model_available("vevo2")


def test_models_get_requires_license_acceptance(hub, capsys):
    assert run_main("models", "get", "vevo2") == 2
    assert hub.requests == []
    assert "CC BY-NC-ND 4.0" in capsys.readouterr().err


def test_models_get_downloads_and_checks_model(hub, capsys):
    assert run_main("models", "get", "vevo2", "--yes", "--json") == 0
    assert "station" in json.loads(capsys.readouterr().out)["heard"]
    run_main("models", "--json")
    assert [model["ready"] for model in json.loads(capsys.readouterr().out)] == [True, True]


def test_models_get_keeps_download_that_fails_self_check(hub, capsys, tiny_model_directory):
    hub.directories[VEVO2.name] = tiny_model_directory
    assert run_main("models", "get", "vevo2", "--yes") != 0
    assert models.is_model_available("vevo2")
    assert "The model works" not in capsys.readouterr().out


def test_models_check_fails_on_random_weights(hub, capsys, tiny_model_directory):
    assert run_main("models", "check", tiny_model_directory) == 1
    assert "does not work here" in capsys.readouterr().err


def test_sing_page_downloads_vevo2_and_frees_starter(hub, open_window, qtbot, qt_wait_until, generate_take):
    window = open_window(state=WindowState(TEXT, page="sing", stack=[StackEntry("built-in:deeper")]))
    qt_wait_until(lambda: window.controller.active_stack)
    starter_flow_ref = weakref.ref(window.controller.worker.engine.model.flow)

    qtbot.mouseClick(window.synthesis_form.singing_model_button, LEFT_BUTTON)
    dialog = window.models_dialog
    assert dialog.license_label.isVisible()
    assert not dialog.download_button.isEnabled()
    qtbot.mouseClick(dialog.license_switch, LEFT_BUTTON)
    qtbot.mouseClick(dialog.download_button, LEFT_BUTTON)
    qt_wait_until(lambda: dialog.status_label.text().startswith("The model"))
    assert dialog.status_label.text().startswith("The model works")
    assert starter_flow_ref() is None
    assert not window.synthesis_form.singing_model_button.isVisible()

    window.show_page("say")
    window.synthesis_form.quality_combo_box.setCurrentText("Draft")
    generate_take(window)
    window.close()
    assert History().recipe(1).model == "vevo2"
    assert load_state(WindowState()).model == "vevo2"


def test_window_loads_dropped_models_and_keeps_stack_per_model(
    open_window, qt_wait_until, generate_take, tmp_path, tiny_model_directory
):
    assert run_main("quantize", "starter", "--to", "int4", "-o", tmp_path / "quantized") == 0
    starter_stack = [StackEntry("built-in:deeper", 0.5)]
    window = open_window(state=WindowState(TEXT, stack=starter_stack))
    window.open_path(tmp_path / "quantized" / AR_DIRECTORY)
    qt_wait_until(lambda: "int4 weights" in window.status_bar.device_label.text() and window.controller.active_stack)
    assert len(generate_take(window)) > 24_000

    window.open_path(tiny_model_directory)
    qt_wait_until(lambda: not window.stack_panel.entries)
    window.close()
    window = open_window(tiny_model_directory, load_state(WindowState()))
    window.controller.load_model("starter")
    assert list(window.stack_panel.entries) == starter_stack
