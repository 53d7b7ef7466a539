"""What each worker asks of the cluster."""

from pydantic import Field

from mitoray.common.settings import Settings


class Resources(Settings):
    """Whatever is left open is fitted to the cluster."""

    workers: int | None = Field(None, ge=1)
    cpus: int | None = Field(None, ge=1)
    gpus: float | None = Field(None, ge=0, le=1)
