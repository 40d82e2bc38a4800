# docker build -t lozenge .
# docker build -t lozenge:cuda --build-arg DEVICE=cuda .
ARG BASE=python:3.12-slim-bookworm
ARG DEVICE=cpu

FROM ${BASE} AS build
ARG DEVICE
ARG TORCH_VERSION=2.13.0
ENV PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/lozenge
# PyPI's torch carries the CUDA libraries, and PyTorch's own index has the small build without them.
ARG TORCH_CPU_SOURCE="--index-url=https://download.pytorch.org/whl/cpu"
RUN if [ "${DEVICE}" = cpu ]; then set -- "${TORCH_CPU_SOURCE}"; fi \
    && /opt/lozenge/bin/pip install "$@" "torch==${TORCH_VERSION}"
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY model model
COPY server server
RUN /opt/lozenge/bin/pip install .

FROM ${BASE}
ARG DEVICE
# With libgomp, numba shares torch's threads. Triton compiles a small C launcher at run time.
# hadolint ignore=DL3008
RUN if [ "${DEVICE}" = cuda ]; then set -- gcc libc6-dev; fi \
    && apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 "$@" \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /data lozenge \
    && install -d -o lozenge -g root -m 775 /data
COPY --from=build /opt/lozenge /opt/lozenge
# All that is written goes under /data, so the root can be read-only.
ENV PATH=/opt/lozenge/bin:$PATH \
    XDG_DATA_HOME=/data \
    NUMBA_CACHE_DIR=/data/cache/numba \
    TORCHINDUCTOR_CACHE_DIR=/data/cache/inductor \
    TRITON_CACHE_DIR=/data/cache/triton \
    HF_HOME=/data/cache/huggingface \
    MPLCONFIGDIR=/data/cache/matplotlib \
    LOZENGE_HOST=0.0.0.0 \
    LOZENGE_PORT=8000
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=5m --timeout=10s CMD ["python3", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['LOZENGE_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["lozenge"]
CMD ["serve"]
