# From the top of the repository: docker build -f deploy/Dockerfile -t feedline:0.1.0 .
# Build your trainer's image FROM this one, and run the daemon from that too: workers import your code.
ARG PYTHON=3.12

FROM python:${PYTHON}-slim AS build
COPY README.md pyproject.toml /source/
COPY protocol /source/protocol
COPY client /source/client
COPY server /source/server
ARG EXTRAS=vision
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM python:${PYTHON}-slim
# socat can forward the metrics, which the daemon serves on loopback only.
RUN apt-get update && apt-get install --yes --no-install-recommends socat && rm -rf /var/lib/apt/lists/*
ARG USER_ID=1000
RUN useradd --uid "${USER_ID}" --create-home feedline && install -d -o feedline -m 700 /run/feedline
COPY --from=build /opt/venv /opt/venv
COPY examples /app
# The daemon makes private/ itself: the top of a volume may be open to other users.
ENV PATH=/opt/venv/bin:$PATH FEEDLINE_ADDRESS=/run/feedline/private/daemon.sock
USER ${USER_ID}
WORKDIR /app
CMD ["feedline", "serve"]
