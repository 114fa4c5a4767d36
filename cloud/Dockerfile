# The image of every pod in cloud/rayjob.yaml. From the checkout: docker build -f cloud/Dockerfile -t IMAGE .
# torch brings its own CUDA libraries, so a node needs only NVIDIA's driver, 580 or later.
FROM python:3.14-slim-trixie

# Triton compiles C at its first launch, against the Python headers that this image has. KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 raybat

WORKDIR /opt/raybat
COPY pyproject.toml README.md LICENSE ./
COPY cloud cloud
COPY search_spaces search_spaces
COPY examples examples
COPY jobs jobs
COPY raybat raybat
# KubeRay can start Ray from a login shell, which resets PATH.
RUN sh cloud/install.sh && echo 'PATH=/opt/raybat/.venv/bin:$PATH' > /etc/profile.d/raybat.sh

# GKE mounts the driver's libraries in /usr/local/nvidia. Numba cannot keep its cache beside root's files.
ENV PATH=/opt/raybat/.venv/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NUMBA_CACHE_DIR=/home/raybat/.cache/numba \
    RAY_USAGE_STATS_ENABLED=0
USER 1000
