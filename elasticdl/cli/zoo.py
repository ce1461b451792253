"""Commands that build images for Kubernetes."""

from pathlib import Path
from typing import Annotated, Any

import typer

import elasticdl
from elasticdl.cli.flags import with_flags
from elasticdl.client.display import say
from elasticdl.client.flags import given
from elasticdl.client.kubernetes.backend import open_docker
from elasticdl.client.kubernetes.options import BuildOptions, DockerOptions
from elasticdl.errors import InputError
from elasticdl.launch.images import init_zoo

app = typer.Typer()
zoo = typer.Typer(help="Build an image for a model that needs more packages.", no_args_is_help=True)
app.add_typer(zoo, name="zoo")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The model zoo.")]


@zoo.command()
def init(
    folder: Folder = Path("."),
    base_image: Annotated[
        str, typer.Option(help="An image that holds ElasticDL.", metavar="IMAGE")
    ] = f"elasticdl:{elasticdl.__version__}",
) -> None:
    """Write a Dockerfile that adds the folder and its requirements.txt to a base image."""
    say(f"Wrote {init_zoo(folder, base_image)}.")


@zoo.command()
@with_flags(BuildOptions)
def build(
    image: Annotated[str, typer.Option("--image", help="What to call it.", metavar="IMAGE")],
    folder: Folder = Path("."),
    **options: Any,
) -> None:
    """Build the folder's Dockerfile."""
    chosen = given(options, BuildOptions)
    open_docker(chosen).build(folder, image, extra_index=chosen.get("extra_pypi_index"))


@zoo.command()
@with_flags(DockerOptions)
def push(image: Annotated[str, typer.Argument(metavar="IMAGE")], **options: Any) -> None:
    """Push an image to its registry, with the credentials of `docker login`."""
    open_docker(given(options, DockerOptions)).push(image)


@app.command()
@with_flags(DockerOptions)
def clean(
    docker_image_repository: Annotated[
        str | None, typer.Option(help="Only those named for this.", metavar="REPOSITORY")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="All of them.")] = False,
    **options: Any,
) -> None:
    """Remove from this machine the images that ElasticDL has built."""
    if everything == bool(docker_image_repository):
        raise InputError("Give either --docker-image-repository or --all.")
    open_docker(given(options, DockerOptions)).remove_built(docker_image_repository)
