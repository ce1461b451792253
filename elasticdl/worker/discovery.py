"""A job's first task: index the data, build the model, and write down what the others need.

Several workers may do it at once, so each names its files afresh. The master picks one result.
"""

import secrets

from elasticdl.checkpoint.directory import DISCOVERY_FOLDER, JobDirectory
from elasticdl.checkpoint.initial import write_initial
from elasticdl.compat.readers import index_custom
from elasticdl.data.index import build_manifest
from elasticdl.data.manifest import Manifest
from elasticdl.data.options import DataOptions
from elasticdl.errors import InputError
from elasticdl.job.discovery import Discovery
from elasticdl.job.layout import PARTITIONS
from elasticdl.job.mode import Mode
from elasticdl.job.record import Facts
from elasticdl.job.snapshot_name import SnapshotName
from elasticdl.job.spec import JobSpec
from elasticdl.model.module import UserModule
from elasticdl.model.prediction_files import require_columns
from elasticdl.model.replica import Replica
from elasticdl.worker.batches import Batches, side_of
from elasticdl.worker.mixing import mix_if_sorted
from elasticdl.worker.sample import encode_sample
from elasticdl.worker.warm_start import open_warm_start
from elasticdl.worker.workshop import Workshop, model_settings, naming


def discover(spec: JobSpec, directory: JobDirectory, module: UserModule) -> tuple[Facts, Workshop]:
    number = secrets.randbelow(10**10)
    stem = f"{DISCOVERY_FOLDER}{number:010}"
    if spec.scoring:
        return _for_scoring(spec, directory, module, stem)

    settings, store = spec.settings, directory.store
    assert settings.training_data
    options = settings.data_options
    if module.wants_raw_records:
        options = options.model_copy(update={"raw_records": True})
    training = _index(directory, module, settings.training_data, options)
    batches = Batches.for_training(spec, training)
    sample, steps = batches.read(0, 1), batches.plan.steps
    replica = Replica(module, model_settings(spec, steps), sample.columns)
    takes_columns = not (module.transform or module.feed)
    if takes_columns and (as_text := training.options_to_keep_text(replica.signature.text_names)):
        training = _index(directory, module, settings.training_data, as_text)
        batches = Batches.for_training(spec, training)
        sample = batches.read(0, 1)
        replica = Replica(module, model_settings(spec, steps), sample.columns)
    validation = None
    if settings.validation_data:
        validation = _index(directory, module, settings.validation_data, options, like=training)
    replica.adapt(batches.first_epoch, open_warm_start(settings, replica.model))
    discovery = Discovery(
        model=replica.info,
        training=training,
        validation=validation,
        total_steps=steps,
        constants_file=f"{stem}.constants",
        sample_file=f"{stem}.arrow",
    )
    workshop = Workshop(spec, directory, discovery, module, replica, batches)
    with naming("Batch 0"):
        replica.prepare(sample.columns, Mode.TRAINING, 0, sample.locate)
    validates = bool(validation or settings.validation_split)
    if validates:
        _try_first_batch(workshop, Mode.EVALUATION)

    # After the checks, since it can take long.
    trained_on = side_of(spec, training, held_out=False)
    mixed, remarks = mix_if_sorted(trained_on, training, settings.seed, directory.cache_url)
    if mixed:
        discovery = workshop.discovery = discovery.replace(mixed=mixed)
        workshop.training = Batches.for_training(spec, training, mixed)

    initial = str(SnapshotName(0, 0, 0, number))
    dense, state = replica.initial_weights()
    rows, slots = replica.initial_rows(), replica.initial_slots()
    write_initial(store, initial, replica.info, PARTITIONS, dense, state, rows, slots)
    store.write(discovery.constants_file, replica.constants())
    store.write(discovery.sample_file, encode_sample(sample.table()))
    directory.write_discovery(f"{stem}.json", discovery)
    facts = Facts(
        discovery_file=f"{stem}.json",
        initial_files=(initial,),
        records=batches.plan.records,
        window_batches=batches.window_batches,
        validation_records=workshop.scored.plan.records if validates else 0,
        has_callbacks=replica.info.has_callbacks,
        has_tables=bool(replica.info.tables),
        has_general_optimizer=replica.info.optimizer.general is not None,
        learning_rate=replica.first_learning_rate(),
        notices=(*training.notes, *remarks, *replica.notices),
    )
    return facts, workshop


def _for_scoring(
    spec: JobSpec, directory: JobDirectory, module: UserModule, stem: str
) -> tuple[Facts, Workshop]:
    scoring, store = spec.scoring, directory.store
    assert scoring
    if spec.kind == "predict" and not (spec.output or module.prediction_outputs_processor):
        raise InputError("--output is missing. Name a .csv or .parquet file.")
    trained_job = JobDirectory(scoring.trained_job_dir)
    trained = trained_job.discovery(scoring.discovery_file)
    options = spec.settings.data_options.model_copy(
        update={"raw_records": trained.training.options.raw_records}
    )
    manifest = _index(directory, module, scoring.data, options, like=trained.training)
    require_columns(manifest, scoring.keep_columns)
    for name in (trained.constants_file, trained.sample_file):
        store.write(name, trained_job.store.read(name))
    discovery = trained.replace(validation=manifest, mixed=None)
    workshop = Workshop.open(spec, directory, discovery, module)
    _try_first_batch(workshop, Mode.PREDICTION if spec.kind == "predict" else Mode.EVALUATION)
    directory.write_discovery(f"{stem}.json", discovery)
    facts = Facts(
        discovery_file=f"{stem}.json",
        initial_files=scoring.checkpoint_files,
        records=manifest.records,
        has_tables=bool(discovery.model.tables),
        notices=manifest.notes,
    )
    return facts, workshop


def _index(
    directory: JobDirectory,
    module: UserModule,
    source: str,
    options: DataOptions,
    like: Manifest | None = None,
) -> Manifest:
    cache = directory.cache_url
    if module.custom_data_reader:
        return index_custom(module.custom_data_reader, source, options, cache, like)
    return build_manifest(source, options, cache, like=like)


def _try_first_batch(workshop: Workshop, mode: Mode) -> None:
    """A column that is missing should be found now, and not after an epoch."""
    batches = workshop.scored
    if not batches.plan.records:
        raise InputError("--validation-split holds out no record. Raise it, or add data.")
    records = batches.read(0, 1)
    with naming(f"The first batch of {batches.manifest.source}"):
        workshop.replica.prepare(records.columns, mode, 0, records.locate)
