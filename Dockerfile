# Build it with scripts/build_image. The base needs apt, and a python3 package of 3.11 or newer.
ARG BASE_IMAGE=debian:bookworm-slim

# Empty, unless `--build-context wheels=DIR` replaces it with wheels that pip should consider.
FROM scratch AS wheels

FROM ${BASE_IMAGE} AS dependencies
ARG DEVICE=cpu
# Triton compiles a small launcher in C for its GPU kernels at run time. The CPU image has no compiler.
RUN case "$DEVICE" in \
      cpu) compiler="" ;; \
      cuda) compiler="gcc libc6-dev libpython3-dev" ;; \
      *) echo "DEVICE must be cpu or cuda" >&2; exit 1 ;; \
    esac \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates default-jre-headless python3-venv tini $compiler \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 10001 marula \
 && python3 -m venv /opt/marula

# GKE and Vertex AI mount the GPU driver under /usr/local/nvidia.
ENV PATH=/opt/marula/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1 \
    HOME=/home/marula \
    NUMBA_CACHE_DIR=/home/marula/kernels \
    MARULA_HOST=0.0.0.0

# An index for torch alone, such as PyTorch's own for a CPU build or for an older CUDA.
ARG TORCH_INDEX=""
ARG CUDA=13.0
COPY container/requirements.txt /opt/marula/
RUN --mount=type=bind,from=wheels,target=/wheels \
    pip install --find-links /wheels ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} --no-deps \
      --constraint /opt/marula/requirements.txt torch \
 && pip install --find-links /wheels --requirement /opt/marula/requirements.txt \
 && if [ "$DEVICE" = cuda ]; then \
      found=$(python -c "import torch; print(torch.version.cuda)") \
      && { [ "$found" = "$CUDA" ] || { echo "this torch has CUDA $found, not $CUDA; see --cuda" >&2; exit 1; }; }; \
    fi

FROM dependencies
ARG DEVICE=cpu
ARG CUDA=13.0
# `marula deploy` reads these, to refuse a CPU image for a GPU and to ask for a driver that is new enough.
LABEL marula.device=$DEVICE marula.cuda=$CUDA
# The server's user owns the compiled kernels, since Numba adds to them on another model of CPU.
RUN --mount=type=bind,target=/context \
    cp -r /context /tmp/source \
 && pip install --no-deps /tmp/source \
 && pip check \
 && install /tmp/source/container/entrypoint /usr/local/bin/ \
 && rm -r /tmp/source \
 && python -m marula.kernels.precompile \
 && chown -R marula: /home/marula
USER 10001
EXPOSE 7080
# tini passes signals on, and reaps the workers of a TorchServe that died.
ENTRYPOINT ["tini", "-s", "--", "entrypoint"]
CMD ["serve"]
