"""scripts/deploy_space.py, against a mock of the Hub client."""

import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
from huggingface_hub import HfApi, SpaceHardware

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "deploy_space.py")))


def record_deployment(*, exists, **options):
    api = create_autospec(HfApi, instance=True)
    api.repo_exists.return_value = exists
    script.deploy_space(api, "owner/name", Path("files"), **options)
    return api, [call[0] for call in api.method_calls[1:]]


def test_only_tracked_product_files_are_assembled(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("core/café.py", "core/deleted.py", "tests/test.py", "README.md", "requirements.txt", "assets/own.png"):
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text("")
    subprocess.run(["git", "init", "-q"], cwd=checkout, check=True)
    subprocess.run(["git", "add", "core", "tests"], cwd=checkout, check=True)
    (checkout / "core/deleted.py").unlink()
    space = tmp_path / "space"
    script.assemble_space(space, checkout)
    names = {path.relative_to(space).as_posix() for path in space.rglob("*") if path.is_file()}
    assert names == {"core/café.py", "README.md", "requirements.txt"}
    assert "python_version: '3.12'" in (space / "README.md").read_text("utf-8")


def test_requirements_fit_zero_gpu():
    requirements = "gradio>=6\npydantic>=2.14\ntimm>=1.1,<2\ntorch>=2.16\ntorchvision>=0.29\n"
    assert script.generate_requirements(requirements) == "timm>=1.1,<2\ntorch==2.11.0\ntorchvision==0.26.0\n"


def test_new_space_is_private_and_has_its_password_from_creation():
    api, calls = record_deployment(exists=False, password="word")
    assert calls == ["create_repo", "upload_folder"]
    assert api.create_repo.call_args.kwargs["private"]
    assert api.create_repo.call_args.kwargs["space_secrets"] == [{"key": "FOOLSCOPE_PASSWORD", "value": "word"}]


def test_redeployment_applies_its_options_and_becomes_public_last():
    api, calls = record_deployment(exists=True, password="word", hardware=SpaceHardware.CPU_BASIC, public=True)
    assert calls == ["add_space_secret", "request_space_hardware", "upload_folder", "update_repo_settings"]
    api.request_space_hardware.assert_called_with("owner/name", "cpu-basic")
    assert api.update_repo_settings.call_args.kwargs["private"] is False


@pytest.mark.parametrize(
    ("public", "expected"), [(None, ["upload_folder"]), (False, ["update_repo_settings", "upload_folder"])]
)
def test_redeployment_deletes_removed_files_and_changes_only_what_was_asked(public, expected):
    api, calls = record_deployment(exists=True, public=public)
    assert calls == expected
    assert api.upload_folder.call_args.kwargs["delete_patterns"] == "*"
