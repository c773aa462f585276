"""`foolscope serve` and `foolscope prefetch`."""

import ipaddress
import secrets
import sys
from typing import Annotated

import typer

from foolscope.cli.console import MODEL_HELP, Device, Json, print_json, print_warning
from foolscope.errors import require
from foolscope.models.registry import DEFAULT_MODELS
from foolscope.vlm.sources import JUDGE_HELP, get_judge_name, validate_judge_sources

Judges = Annotated[list[str] | None, typer.Option(help=f"{JUDGE_HELP} Default: smolvlm and blip.")]
_GIL_SWITCH_SECONDS = 0.0005  # Python's 5 ms would make a request wait for a running job at every hand-over


def is_loopback_host(host: str) -> bool:
    """Return whether only this machine can reach a server that listens on `host`."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def serve(
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: the first free from 7860.")] = None,
    host: Annotated[str, typer.Option(help="Any other address lets other machines in.")] = "127.0.0.1",
    password: Annotated[
        str | None,
        typer.Option(
            envvar="FOOLSCOPE_PASSWORD",
            help="Visitors sign in with it, under any name. Default: generated if other machines can connect.",
        ),
    ] = None,
    no_password: Annotated[bool, typer.Option("--no-password", help="Let other machines in without one.")] = False,
    root_path: Annotated[
        str | None, typer.Option(help="Behind a reverse proxy: the public path prefix or URL, such as /demo.")
    ] = None,
    mcp: Annotated[bool, typer.Option("--mcp", help="Also offer the endpoints as MCP tools.")] = False,
    model: Annotated[list[str] | None, typer.Option(help=f"Add a classifier. {MODEL_HELP}")] = None,
    generator: Annotated[str | None, typer.Option(help="Your own generator: a checkpoint or a Hub id.")] = None,
    judge: Judges = None,
    open_browser: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    device: Device = "auto",
) -> None:
    """Open the app."""
    require(not (password and no_password), "--no-password conflicts with --password or FOOLSCOPE_PASSWORD.")

    from foolscope.ui.app import launch_app
    from foolscope.ui.backend import InferenceBackend

    backend = InferenceBackend(device, extra_models=model or (), generator=generator, judges=judge or ())
    if not password and (root_path or not is_loopback_host(host)):
        if no_password:
            print_warning("There is no password: anyone who can reach this server can run jobs on this machine.")
        else:
            password = secrets.token_urlsafe(12)
            print(f"Password: {password} (any user name). Set --password, or --no-password for none.", flush=True)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    app = launch_app(
        backend, host=host, port=port, password=password, root_path=root_path, mcp=mcp, open_browser=open_browser
    )
    app.block_thread()


def prefetch(
    model: Annotated[list[str] | None, typer.Option(help=f"{MODEL_HELP} Default: those the page opens with.")] = None,
    judge: Judges = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Download and check what a talk needs, so that the app works with no network."""
    from foolscope.models.factory import load_classifier
    from foolscope.ui.backend import DEFAULT_JUDGES
    from foolscope.vlm.factory import load_judge

    # A phrase also fetches the tokenizer of a model that reads text.
    ready = {
        name: load_classifier(name, device).with_text_class("a phrase").weights for name in model or DEFAULT_MODELS
    }
    for source in validate_judge_sources(judge or DEFAULT_JUDGES):
        ready[get_judge_name(source)] = load_judge(source, device).weights
    if as_json:
        return print_json(ready)
    for name, weights in ready.items():
        print(f"Ready: {name} ({weights})")
