"""Deploy this checkout's tracked files as a Hugging Face Space, after `hf auth login`.

    python scripts/deploy_space.py YOU/foolscope [--public] [--hardware cpu-basic]

A new Space is private unless --public is given. If FOOLSCOPE_PASSWORD is set, it becomes the Space's secret.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import HfApi, SpaceCard, SpaceCardData, SpaceHardware

from foolscope.models.registry import DEFAULT_MODELS, JUDGES, MODELS

ROOT = Path(__file__).resolve().parents[1]
PASSWORD_VARIABLE = "FOOLSCOPE_PASSWORD"
_UPLOADED_PATHS = ("core", "assets", "checkpoints", "docs", "app.py", "LICENSE")

# ZeroGPU offers no newer Python or torch.
_PYTHON_VERSION = "3.12"
_TORCH_REQUIREMENTS = ("torch==2.11.0", "torchvision==0.26.0")
# The Space's build installs gradio[mcp], which caps pydantic below this project's own minimum.
_REPLACED_PACKAGES = ("gradio", "mcp", "pydantic", "torch", "torchvision")

_MODEL_FILES = ("config.json", "model.safetensors")
_PROCESSOR_FILES = ("preprocessor_config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json")
_JUDGE_FILES = {
    "smolvlm": (
        *("added_tokens.json", "chat_template.json", "generation_config.json"),
        *("merges.txt", "processor_config.json", "vocab.json"),
    ),
    "blip": ("vocab.txt",),
}


def list_preloaded_files() -> list[str]:
    """Return the Space's `preload_from_hub` entries: the default classifiers and judges, at their pinned revisions."""
    entries = []
    files: tuple[str, ...]
    for name in DEFAULT_MODELS:
        model = MODELS[name]
        files = (*_MODEL_FILES, "tokenizer.json") if model.library == "zero-shot" else _MODEL_FILES
        entries.append(f"{model.source} {','.join(files)} {model.revision}")
    for name, extra_files in _JUDGE_FILES.items():
        files = (*_MODEL_FILES, *_PROCESSOR_FILES, *extra_files)
        entries.append(f"{JUDGES[name].source} {','.join(files)} {JUDGES[name].revision}")
    return entries


def generate_requirements(project_requirements: str) -> str:
    """Convert the text of the project's requirements.txt into the Space's."""
    lines = [
        line for line in project_requirements.splitlines() if re.split(r"[^\w-]", line)[0] not in _REPLACED_PACKAGES
    ]
    return "\n".join([*lines, *_TORCH_REQUIREMENTS, ""])


def assemble_space(output_directory: Path, checkout: Path = ROOT) -> None:
    """Write the Space's files to `output_directory`. Only files that git tracks in `checkout` are copied."""
    listing = subprocess.run(
        ["git", "ls-files", "-z", "--", *_UPLOADED_PATHS], cwd=checkout, stdout=subprocess.PIPE, check=True
    )
    for name in map(os.fsdecode, listing.stdout.split(b"\0")):
        if (checkout / name).is_file():  # a tracked file may have been deleted since the last commit
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkout / name, output_directory / name)
    requirements = generate_requirements((checkout / "requirements.txt").read_text("utf-8"))
    (output_directory / "requirements.txt").write_text(requirements, "utf-8")
    front_matter = SpaceCardData(
        title="foolscope",
        emoji="🔬",
        sdk="gradio",
        sdk_version=version("gradio"),
        python_version=_PYTHON_VERSION,
        app_file="app.py",
        license="mit",
        short_description="See, live, how image models are fooled",
        preload_from_hub=list_preloaded_files(),
    )
    readme = (checkout / "README.md").read_text("utf-8")
    SpaceCard(f"---\n{front_matter.to_yaml()}\n---\n{readme}").save(output_directory / "README.md")


def deploy_space(
    api: HfApi,
    space_id: str,
    directory: Path,
    *,
    hardware: SpaceHardware | None = None,
    public: bool | None = None,
    password: str | None = None,
) -> None:
    """Create or update a Space, so that it holds exactly the files in `directory`.

    Args:
        api: An authenticated Hub client.
        space_id: OWNER/NAME.
        directory: The output of `assemble_space`.
        hardware: If None, ZeroGPU for a new Space, and unchanged for an existing one.
        public: If None, private for a new Space, and unchanged for an existing one.
        password: Stored as a secret before any file is uploaded. If None, an existing secret is kept.
    """
    if api.repo_exists(space_id, repo_type="space"):
        if public is False:
            api.update_repo_settings(space_id, repo_type="space", private=True)
        if password:
            api.add_space_secret(space_id, PASSWORD_VARIABLE, password)
        if hardware:
            api.request_space_hardware(space_id, hardware)
    else:
        api.create_repo(
            space_id,
            repo_type="space",
            private=True,
            space_sdk="gradio",
            space_hardware=hardware or SpaceHardware.ZERO_A10G,
            space_secrets=[{"key": PASSWORD_VARIABLE, "value": password}] if password else None,
        )
    api.upload_folder(repo_id=space_id, repo_type="space", folder_path=directory, delete_patterns="*")
    if public:
        api.update_repo_settings(space_id, repo_type="space", private=False)


def main() -> None:
    """Parse the command line, and assemble or deploy the Space."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    destination = parser.add_mutually_exclusive_group(required=True)
    destination.add_argument("space", nargs="?", help="the Space's id on the Hub, as OWNER/NAME")
    destination.add_argument("--into", type=Path, help="only assemble the files, in this new or empty directory")
    parser.add_argument("--hardware", type=SpaceHardware, help="default: ZeroGPU, or what an existing Space has")
    parser.add_argument(
        "--public", action=argparse.BooleanOptionalAction, help="default: private, or what an existing Space is"
    )
    arguments = parser.parse_args()
    if arguments.into:
        if any(arguments.into.glob("*")):
            parser.error(f"--into {arguments.into} is not empty")
        assemble_space(arguments.into)
        return
    if arguments.space.count("/") != 1:
        parser.error(f"space must be OWNER/NAME; got {arguments.space!r}")
    api = HfApi()
    with tempfile.TemporaryDirectory() as directory:
        assemble_space(Path(directory))
        deploy_space(
            api,
            arguments.space,
            Path(directory),
            hardware=arguments.hardware,
            public=arguments.public,
            password=os.environ.get(PASSWORD_VARIABLE),
        )
    print(f"{api.endpoint}/spaces/{arguments.space}")


if __name__ == "__main__":
    main()
