# mitoray with its libraries and the presets' weights, for cluster.yaml and rayjob.yaml.
# torch and XGBoost bring their own CUDA libraries, so a node needs only NVIDIA's driver.
FROM python:3.14-slim-trixie

# Ray's launcher needs ssh and rsync, and KubeRay's health checks wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/mitoray
COPY pyproject.toml README.md ./
COPY mitoray mitoray
COPY jobs jobs
RUN pip install --no-cache-dir '.[aws]' \
    && python jobs/fetch_weights.py weights --preset default thorough ahbatl mnsc

# torch would compile some kernels with Triton, which needs the C compiler that this image lacks.
ENV TORCH_DISABLE_NATIVE_JIT=1 \
    HF_HUB_CACHE=/opt/mitoray/weights \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0
