# docker build -t llmserve . && docker run -p 127.0.0.1:8000:8000 -v llmserve:/cache llmserve
# See docs/deploy.md. The kernels choose their instruction set at run time, so any host may build it.

FROM debian:bookworm-slim AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates cmake g++ ninja-build python3-dev python3-venv
COPY . /src
RUN python3 -m venv /opt/llmserve \
    && /opt/llmserve/bin/pip install --no-cache-dir /src \
    && /opt/llmserve/bin/pip uninstall -y pip setuptools

FROM debian:bookworm-slim
# /cache is open to all, like /tmp, so that the image runs under any uid.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libnuma1 python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-log-init llmserve \
    && install -d -m 1777 /cache
COPY --from=build /opt/llmserve /opt/llmserve
ENV PATH=/opt/llmserve/bin:$PATH \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    LLMSERVE_CACHE=/cache/llmserve \
    LLMSERVE_HOST=0.0.0.0 \
    PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8000
# The first start downloads and converts the model. Bash asks, as starting Python would hold up
# the instance whose core it borrows.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET /health HTTP/1.0\\r\\n\\r\\n' >&3 && read -r _ status _ <&3 && [[ $status == 200 ]]"]
# As process 1, llmserve would ignore SIGTERM while it plans, and nobody would reap the children
# of a killed instance. tini passes signals to llmserve alone, which drains.
ENTRYPOINT ["tini", "--", "llmserve"]
CMD ["up"]
