# From the repository's root: docker build -f docker/Dockerfile -t rollserve .
# docs/sagemaker.md explains the arguments.

# Debian 12, Ubuntu 24.04, or anything later that is built on them.
ARG BASE=debian:bookworm-slim

# Empty, unless `--build-context site=DIR` gives settings for apt and pip. No layer keeps them.
FROM scratch AS site
WORKDIR /empty

FROM ${BASE}
COPY --chmod=755 docker/with-site.sh /opt/rollserve/

ARG PACKAGES=""
RUN --mount=type=bind,from=site,target=/site /opt/rollserve/with-site.sh ' \
    apt-get update -q; \
    apt-get install -qy --no-install-recommends ca-certificates python3 python3-venv tini $PACKAGES; \
    apt-get clean; \
    rm -rf /var/lib/apt/lists/*; \
    python3 -m venv /opt/rollserve/venv; \
    mkdir -p /opt/ml/model'
ENV PATH=/opt/rollserve/venv/bin:$PATH

# An empty TORCH_INDEX means pip's own. The C++ tests that come with torch take over 100 MB.
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=bind,from=site,target=/site /opt/rollserve/with-site.sh ' \
    pip install --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"; \
    cd /opt/rollserve/venv/lib/python*/site-packages/torch; \
    rm -rf test bin/test_*'

# The dependencies go in by way of a project with no code, so that a change of code leaves their layer as it is.
# pip would only warn of a misspelt extra.
ARG EXTRAS=s3
RUN --mount=type=bind,from=site,target=/site \
    --mount=type=bind,source=pyproject.toml,target=/pyproject.toml /opt/rollserve/with-site.sh ' \
    cp /pyproject.toml .; \
    touch README.md; \
    for extra in $(echo "$EXTRAS" | tr , " "); do \
        grep -q "^$extra = \[" pyproject.toml || { echo "EXTRAS: there is no extra $extra" >&2; exit 1; }; \
    done; \
    pip install "$TORCH" ".${EXTRAS:+[$EXTRAS]}"'

RUN --mount=type=bind,from=site,target=/site \
    --mount=type=bind,target=/source /opt/rollserve/with-site.sh 'pip install --no-deps --force-reinstall /source'
COPY --chmod=644 docker/config.properties docker/healthcheck.py /opt/rollserve/
COPY --chmod=755 docker/entrypoint.sh /opt/rollserve/

LABEL org.opencontainers.image.title=rollserve \
      com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
      com.amazonaws.sagemaker.capabilities.multi-models=true
ENV MODEL_SERVER_HOME=/opt/rollserve
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=15s --start-period=10m CMD ["python", "/opt/rollserve/healthcheck.py"]

# There is no USER, since SageMaker wants root. Any other user works too.
ENTRYPOINT ["tini", "-s", "--", "/opt/rollserve/entrypoint.sh"]
CMD ["serve"]
