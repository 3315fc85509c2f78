"""``trtgraft serve``."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from trtgraft.cli.console import show_log
from trtgraft.cli.options import BUILDING, AllowHostCode, Device, takes
from trtgraft.errors import InputError, MissingError
from trtgraft.serving.settings import Batching, Settings

_TOKEN_VARIABLE = "TRTGRAFT_TOKEN"
_EXTRA_MODULES = ("aiohttp", "orjson", "prometheus_client", "uvloop")


BatchingOption = Annotated[
    Batching,
    typer.Option(
        help="Merge requests if a trial shows that the model's rows are independent (auto), "
        "without that trial (on), or never (off)."
    ),
]
MaxBatch = Annotated[
    int | None,
    typer.Option(min=1, metavar="ROWS", help="The largest batch, if less than the profile's."),
]


@takes(*BUILDING, "Checking")
def serve(
    models: Annotated[
        list[Path],
        typer.Argument(
            metavar="MODEL_OR_ENGINE...",
            help="Each is served under its file's name, less the suffix.",
        ),
    ],
    options: dict[str, Any],
    device: Annotated[Device, typer.Option(help="Where the models run.")] = "cuda",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes a free port.")
    ] = Settings.port,
    token: Annotated[
        str | None,
        typer.Option(help=f"Require this bearer token. {_TOKEN_VARIABLE} sets it out of sight."),
    ] = None,
    contexts: Annotated[
        int, typer.Option(min=1, max=64, help="Execution contexts for each model.")
    ] = Settings.contexts,
    batching: BatchingOption = "auto",
    max_batch: MaxBatch = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Requests that a model holds before it answers 429.")
    ] = Settings.max_queue,
    max_body_mib: Annotated[
        int, typer.Option(min=1, max=1 << 20, help="The largest request, once inflated.")
    ] = Settings.max_body_bytes >> 20,
    max_idle_connections: Annotated[
        int, typer.Option(min=1, help="Beyond this many, the longest idle one is closed.")
    ] = Settings.max_idle_connections,
    allow_host_code: AllowHostCode = False,
) -> None:
    """Serve models over HTTP, in the KServe V2 protocol that Triton's clients speak."""
    try:
        from trtgraft.serving.server import Server
        from trtgraft.serving.sources import openers
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_MODULES:
            raise
        raise MissingError(f"{error.name} is missing: pip install 'trtgraft[serve]'") from None

    token = os.environ.get(_TOKEN_VARIABLE) if token is None else token
    # An unset secret must not leave the server open.
    if token is not None and not token.strip():
        raise InputError(f"the token is empty (--token or {_TOKEN_VARIABLE})")
    settings = Settings(
        host=host,
        port=port,
        device=device,
        contexts=contexts,
        batching=batching,
        max_batch=max_batch,
        max_queue=max_queue,
        max_body_bytes=max_body_mib << 20,
        max_idle_connections=max_idle_connections,
        token=token and token.strip(),
    )
    show_log("trtgraft.serve", "trtgraft.build")

    server = Server(openers(models, device, options, allow_host_code), settings)
    print(f"http://{server.address}", flush=True)
    server.run_as_process()
