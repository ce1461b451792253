"""The model and the data, as a worker needs them for every task after the first."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from elasticdl.checkpoint.directory import JobDirectory
from elasticdl.data.listing import describe_change
from elasticdl.errors import ElasticDLError, InputError, StorageError
from elasticdl.job.discovery import Discovery
from elasticdl.job.spec import JobSpec
from elasticdl.model.module import UserModule
from elasticdl.model.replica import Replica
from elasticdl.model.settings import ModelSettings
from elasticdl.worker.batches import Batches
from elasticdl.worker.sample import read_sample


@dataclass
class Workshop:
    spec: JobSpec
    directory: JobDirectory
    discovery: Discovery
    module: UserModule
    replica: Replica
    training: Batches | None  # None in a job that only evaluates or predicts

    @classmethod
    def open(
        cls, spec: JobSpec, directory: JobDirectory, discovery: Discovery, module: UserModule
    ) -> "Workshop":
        for manifest in (None if spec.scoring else discovery.training, discovery.validation):
            if manifest and (change := describe_change(manifest)):
                raise InputError(change)
        training = None
        if not spec.scoring:
            training = Batches.for_training(spec, discovery.training, discovery.mixed)
        replica = build_replica(spec, directory, discovery, module)
        return cls(spec, directory, discovery, module, replica, training)

    @cached_property
    def scored(self) -> Batches:
        """The data that is evaluated or predicted."""
        if self.discovery.validation:
            return Batches.in_order(self.spec, self.discovery.validation)
        return Batches.held_out(self.spec, self.discovery.training)


def build_replica(
    spec: JobSpec, directory: JobDirectory, discovery: Discovery, module: UserModule
) -> Replica:
    replica = Replica(
        module,
        model_settings(spec, discovery.total_steps),
        read_sample(directory, discovery),
        directory.store.read(discovery.constants_file),
    )
    if replica.info != discovery.model:
        raise InputError(
            "The model's code now builds other weights, or another optimizer, than the job "
            "was trained with. Undo that change, or start a new job from these weights with "
            "--checkpoint-dir-for-init and --init-partial."
        )
    return replica


def model_settings(spec: JobSpec, total_steps: int) -> ModelSettings:
    settings = spec.settings
    return ModelSettings(
        seed=settings.seed,
        label_column=settings.label_column,
        total_steps=total_steps,
        class_weight=settings.class_weight,
        distribute_embeddings=settings.distribute_embeddings,
        epochs=settings.num_epochs,
        validates=bool(settings.validation_data or settings.validation_split),
    )


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts the place, such as "Batch 7", in front of an error in the user's code or data."""
    try:
        yield
    except StorageError:
        raise
    except ElasticDLError as error:
        raise type(error)(f"{place}: {error}") from None
