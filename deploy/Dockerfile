# docker build -f deploy/Dockerfile -t baton:0.1.0 .
# One image for `baton serve` and for every Ray node. PyTorch's wheels bring CUDA, NCCL and Triton with them.
FROM python:3.12-slim-bookworm

# Triton needs the compiler at run time, NCCL needs the verbs libraries for InfiniBand, and Ray's cluster
# launcher needs rsync and ssh. Debian drops old versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc ibverbs-providers libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Every node of a cluster must have the same Ray. The other versions come from pyproject.toml.
ARG RAY_VERSION=2.61.0
# PyPI's torch needs NVIDIA driver 580. For an older one, name the index of the wheel that `baton serve` asks for.
ARG PIP_EXTRA_INDEX_URL=""
COPY . /src
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c /src/constraints.txt /src "ray[serve]==${RAY_VERSION}" \
    && python -P -c "import workers.kernels.cpu._native" \
    && rm -rf /src

# The bootstrap file stops Ray calling cloud metadata addresses, and the empty URL stops its usage report.
RUN useradd --create-home --uid 1000 baton \
    && echo 'provider: {type: local}' > /home/baton/ray_bootstrap_config.yaml \
    && mkdir /models /home/baton/.ray \
    && chown -R baton /models /home/baton
# Ray's launcher reads HOME from the image's settings, to learn where to mount its token.
# Serve's gRPC proxy would take messages of 2 GiB, before the router can check their API key.
ENV HOME=/home/baton \
    RAY_SERVE_GRPC_MAX_MESSAGE_SIZE=8388608 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    RAY_worker_niceness=0 \
    HF_HOME=/models
# GKE mounts the NVIDIA driver here, and does not tell the dynamic loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=${PATH}:/usr/local/nvidia/bin

USER 1000
WORKDIR /home/baton
EXPOSE 8000 9000
CMD ["baton", "serve", "--host", "0.0.0.0"]
