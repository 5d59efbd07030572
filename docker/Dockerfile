# From the repository's root:
#   docker build -f docker/Dockerfile --target remote .    remote models alone
#   docker build -f docker/Dockerfile --target cpu .
#   docker build -f docker/Dockerfile --target cuda .      run with --gpus all
ARG PYTHON=python:3.12-slim

FROM ${PYTHON} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM ${PYTHON} AS remote
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(echo /wheel/*.whl)[mcp]"
# State and downloaded models both go under ~/.cache, so one volume keeps them.
RUN useradd --create-home --uid 1000 agentspec && install -d -o agentspec -m 700 /home/agentspec/.cache
USER 1000
WORKDIR /home/agentspec
VOLUME /home/agentspec/.cache
EXPOSE 8000
HEALTHCHECK --start-period=15m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["agentspec"]
CMD ["serve", "--host", "0.0.0.0"]

# torch's wheel brings CUDA's libraries. Triton compiles its launchers when they are first used.
FROM remote AS cuda
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(echo /wheel/*.whl)[local]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM remote AS cpu
USER root
# pip would take the CUDA build, of several GB.
RUN pip install --no-cache-dir uv && uv pip install --system --no-cache --torch-backend cpu torch && pip uninstall --yes uv
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(echo /wheel/*.whl)[local]"
USER 1000
