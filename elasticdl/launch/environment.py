"""The environment of a job's processes. Libraries read it once, when they are imported."""

import os
import platform

from elasticdl.job.spec import JobSpec

# A user's own setting wins over these.
DEFAULTS = {
    # Or each batch's buffers go back to the system, and are faulted in again for the next.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "GRPC_VERBOSITY": "ERROR",
    "OPENBLAS_NUM_THREADS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONUNBUFFERED": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
if platform.machine() == "x86_64":  # TensorFlow leaves it off on some CPUs that gain by it
    DEFAULTS["TF_ENABLE_ONEDNN_OPTS"] = "1"


def required_environment(spec: JobSpec) -> dict[str, str]:
    required = {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0"}
    if spec.onednn is not None:
        required["TF_ENABLE_ONEDNN_OPTS"] = str(int(spec.onednn))
    return required


def local_environment(spec: JobSpec) -> dict[str, str]:
    """The whole environment of a process that this one starts for the job."""
    return DEFAULTS | dict(os.environ) | required_environment(spec)
