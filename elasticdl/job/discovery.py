"""What a worker finds out about the model and the data in a job's first task."""

from elasticdl.data.manifest import Manifest
from elasticdl.job.layout import PARTITIONS
from elasticdl.job.model_info import ModelInfo
from elasticdl.job.value import Document


class Discovery(Document):
    model: ModelInfo
    partitions: int = PARTITIONS
    training: Manifest
    mixed: Manifest | None = None  # the records that are trained on, if they needed mixing
    validation: Manifest | None = None  # in a job that evaluates or predicts: its data
    total_steps: int
    constants_file: str  # frozen weights, adapted statistics and vocabularies
    sample_file: str  # the batch that the model is built from
