"""The `dashboard` command."""

import contextlib
import sys
from typing import Annotated, Any

import typer

from elasticdl.cli.flags import JobArgument, with_flags
from elasticdl.client.finding import find_job
from elasticdl.client.kubernetes.options import ClusterOptions
from elasticdl.client.outputs import output_file
from elasticdl.job.addresses import LOOPBACK
from elasticdl.storage import open_store, split_url

app = typer.Typer()


@app.command()
@with_flags(ClusterOptions)
def dashboard(
    job: JobArgument,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help=f"On {LOOPBACK}.", show_default="any free one")
    ] = 0,
    output: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Save the page, and serve nothing.")
    ] = None,
    **cluster: Any,
) -> None:
    """Serve a page with a job's curves, processes and bottleneck, during the job or after it."""
    from elasticdl.client.dashboard import Dashboard
    from elasticdl.monitor.server import PageServer

    board = Dashboard(find_job(job, cluster), is_served=output is None)
    if output is not None:
        folder, name = split_url(output_file(output, ".html"))
        open_store(folder).write(name, board.page())
        print(f"Wrote {output}.", file=sys.stderr)
        return
    board.page()  # a job that cannot be read is an error here, and not in the browser
    with PageServer(port, board.page) as server, contextlib.suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        print("Open that in a browser. Ctrl-C ends the dashboard, not the job.", file=sys.stderr)
        server.serve_forever()
