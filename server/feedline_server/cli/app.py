"""The commands and their arguments."""

import faulthandler
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from feedline_protocol import __version__
from feedline_protocol.sizes import parse_size
from feedline_server.cli.terminal import count, one_line, say, say_json, stdout_to_stderr

app = typer.Typer(
    help="Feedline loads training data in worker processes and hands it over in shared memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[str, typer.Argument(metavar="FILE", help="A pipeline file.")]
Address = Annotated[
    str | None,
    typer.Option(metavar="SOCKET", help="The daemon's socket. Default: FEEDLINE_ADDRESS, else this user's."),
]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="K=V", help="Set a parameter. Repeatable.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"Feedline {__version__}")
        raise typer.Exit


@app.callback()
def common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def serve(
    files: Annotated[list[str] | None, typer.Argument(metavar="FILE", help="Files to publish.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Worker processes.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The budget, such as 4GiB.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the daemon is ready.")] = False,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="P", help="Serve Prometheus metrics on 127.0.0.1.")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run tasks in this running Ray.")] = None,
    sets: Sets = None,
    address: Address = None,
) -> None:
    """Run the daemon and publish pipeline files."""
    from feedline.session.addresses import serving_address
    from feedline_server.settings import Settings

    budget = None if memory is None else parse_size(memory)
    if memory is not None and not budget:
        raise typer.BadParameter(f"{memory!r} is not a size such as 512MiB or 4GiB.", param_hint="--memory")
    if sets and not files:
        raise typer.BadParameter("there is no pipeline file to apply it to.", param_hint="--set")
    settings = Settings(serving_address(address), workers, budget, metrics_port=metrics_port, ray=ray)
    if detach:
        from feedline_server.cli.loading import serve_detached

        return serve_detached(settings, files or [], sets or [])
    from feedline_server.daemon.serving import serve as run_daemon

    # Another process publishes the files, since the daemon runs no user code. -P keeps the current folder off
    # its import path, as it is for the `feedline` command.
    command = [sys.executable, "-P", "-m", "feedline_server.cli", "publish", "--address", settings.address]
    startup = [*command, *(f"--set={setting}" for setting in sets or []), "--", *files] if files else None
    ready = f"Serving at {settings.address} (Ctrl-C stops it)"
    raise typer.Exit(run_daemon(settings, startup=startup, on_ready=lambda: say(ready)))


@app.command()
def publish(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Pipeline files.")],
    sets: Sets = None,
    address: Address = None,
) -> None:
    """Add pipelines to a running daemon, or replace them."""
    from feedline_server.cli import loading

    loading.publish(loading.load_all(files, sets or []), address)


@app.command()
def stop(address: Address = None) -> None:
    """End the daemon."""
    import feedline as fl

    client = fl.connect(address, start=False)
    client.stop()
    say(f"Stopped the daemon at {client.address}")


@app.command()
def status(as_json: Json = False, address: Address = None) -> None:
    """Show the daemon's workers, jobs, pipelines and memory."""
    import feedline as fl
    from feedline_server.cli.top import show_status

    found = fl.connect(address, start=False).status()
    if as_json:
        say_json(found)
    else:
        show_status(found)


@app.command()
def top(address: Address = None) -> None:
    """Watch jobs, stages, workers and memory live."""
    from feedline_server.cli.top import watch

    watch(address)


@app.command()
def run(
    file: File,
    take: Annotated[int | None, typer.Option(min=0, metavar="N", help="Stop after N elements.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="OUT", help="Write a timeline for Perfetto.")] = None,
    sets: Sets = None,
    address: Address = None,
) -> None:
    """Read a pipeline through; print its rate and bottleneck."""
    from feedline_server.cli.loading import load
    from feedline_server.cli.running import read_through
    from feedline_server.cli.tracing import TraceFile

    name, dataset = load(file, sets, address)
    with nullcontext() if trace is None else TraceFile(trace) as timeline:
        read_through(name, dataset, take, timeline.timing if timeline else iter)


@app.command()
def peek(
    file: File,
    n: Annotated[int, typer.Option("-n", min=1, metavar="N", help="How many elements.")] = 3,
    as_json: Json = False,
    save: Annotated[str | None, typer.Option(metavar="OUT.png", help="Draw a contact sheet.")] = None,
    step: Annotated[int, typer.Option(min=0, metavar="N", help="Start at element N.")] = 0,
    origins: Annotated[bool, typer.Option("--origins", help="List the records behind that step.")] = False,
    sets: Sets = None,
    address: Address = None,
) -> None:
    """Print a pipeline's elements or their origins, or draw its images."""
    from feedline_server.cli.elements import peek_at, summary, to_json
    from feedline_server.cli.loading import load

    with stdout_to_stderr():
        _, dataset = load(file, sets, address)
        records = dataset.origins(step) if origins else []
        elements = [] if origins else peek_at(dataset, step, n)
    if origins and as_json:
        return say_json(list(map(vars, records)))
    if origins:
        return say("\n".join(one_line(str(each)) for each in records))
    if as_json:
        say_json([to_json(element) for element in elements], indent=None)
    elif save is None:
        lines = [f"{number}: {summary(each)}" for number, each in enumerate(elements, step)]
        say("\n".join(lines) or "The pipeline is empty.")
    if save is not None:
        from feedline_server.cli.contact_sheet import save_sheet

        drawn = save_sheet(elements, dataset.class_names, save)
        if not as_json:
            say(f"Saved {count(drawn, 'image')} to {save}")


@app.command()
def check(file: File, sets: Sets = None, address: Address = None) -> None:
    """Validate a pipeline file, and make one element."""
    import feedline as fl
    from feedline_server.cli.loading import load

    name, dataset = load(file, sets, address)
    dataset.explain()  # This raises the errors that only planning the whole pipeline can find.
    fl.enable_debug_mode()  # A file must be checkable with no daemon.
    faulthandler.enable()  # Otherwise a function that crashes would end this process with no message.
    with stdout_to_stderr():
        dataset.peek()  # This raises those that any element would meet.
        size = dataset.cardinality()
    unsized = {fl.INFINITE_CARDINALITY: "endless", fl.UNKNOWN_CARDINALITY: "length unknown"}
    say(f"{file}: ok ({name}, {unsized.get(size) or count(size, 'element')})")


@app.command()
def explain(file: File, sets: Sets = None, address: Address = None) -> None:
    """Show the stages that a pipeline runs as."""
    from feedline_server.cli.loading import load

    say(load(file, sets, address)[1].explain())


@app.command()
def cache(
    folders: Annotated[
        list[str] | None, typer.Argument(metavar="FOLDER", help="Folders given to cache(). Default: all.")
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Delete those that no job is reading.")] = False,
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Prune only those unused for so long.")
    ] = None,
    as_json: Json = False,
    address: Address = None,
) -> None:
    """List or prune caches and indexes on disk."""
    from feedline_server.cli import caches

    if older_than is not None and not prune:
        raise typer.BadParameter("it applies only to --prune.", param_hint="--older-than")
    if prune:
        caches.prune(folders or [], older_than or 0)
    else:
        caches.show(folders or [], as_json)


@app.command()
def schema(address: Address = None) -> None:
    """Print the JSON Schema of pipeline files."""
    from feedline.config.schema import json_schema

    say_json(json_schema())
