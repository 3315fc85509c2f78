"""``trtgraft triton``."""

from pathlib import Path
from typing import Annotated

import typer

from trtgraft.cli.console import say_aside
from trtgraft.cli.options import AllowHostCode
from trtgraft.cli.serve import BatchingOption, MaxBatch
from trtgraft.errors import InputError


def triton(
    engine: Annotated[
        Path, typer.Argument(metavar="ENGINE", help="Built by the TensorRT that Triton has.")
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="The model repository to add it to."),
    ],
    name: Annotated[str | None, typer.Option(help="The model's name, if not the file's.")] = None,
    instances: Annotated[int, typer.Option(min=1, help="Execution contexts on each GPU.")] = 2,
    batching: BatchingOption = "auto",
    max_batch: MaxBatch = None,
    allow_host_code: AllowHostCode = False,
) -> None:
    """Write a Triton model repository with the plugins, and print the command that starts it."""
    from trtgraft.api.session import Session
    from trtgraft.integrations.triton import (
        engine_signature,
        start_command,
        triton_config,
        write_repository,
    )
    from trtgraft.runtime import is_engine_file
    from trtgraft.runtime.engine import holds_host_code
    from trtgraft.runtime.header import split_header
    from trtgraft.serving.batching import plan_batching

    if not is_engine_file(engine):
        raise InputError(f"{engine} is not an engine: make one with `trtgraft build`")
    name = engine.stem if name is None else name
    with Session(engine, allow_host_code=allow_host_code) as session:
        plan = plan_batching(session, batching, max_batch)
    _, content = split_header(engine.read_bytes())
    inputs, outputs = engine_signature(content, allow_host_code)
    config = triton_config(name, inputs, outputs, max_batch=plan.max_rows, instances=instances)
    write_repository(output, name, content, config)
    say_aside(f"{name}: {plan.summary}. Start Triton with:")
    print(start_command(output, embedded_plugins=holds_host_code(content)))
