"""What differs inside a Ray job."""

from pathlib import Path

from mitoray.common.errors import UsageError


def lasting(out: Path) -> Path:
    """Refuses a place in a job's copy of its working directory, which Ray deletes."""
    if {"runtime_resources", "working_dir_files"} <= set(out.resolve().parts):
        raise UsageError(
            f"{out}: is in the job's working directory, which Ray deletes after the job."
            " Give a storage URI (s3://), or an absolute path on a disk that lasts."
        )
    return out
