FROM python:3.15-slim-trixie AS build
RUN pip install --no-cache-dir uv==0.14.0
ENV UV_PROJECT_ENVIRONMENT=/opt/evalworks UV_PYTHON_DOWNLOADS=never UV_NO_CACHE=1
WORKDIR /source
# Dependencies first, so that a change to the code reuses their layer.
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --all-extras --no-install-project
COPY . .
RUN uv sync --frozen --no-dev --all-extras --no-editable

FROM python:3.15-slim-trixie
# For `evalworks backup` and `restore`. Debian 13's version is 17, that of docker-compose.yml.
RUN apt-get update && apt-get install -y --no-install-recommends postgresql-client-17 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home evalworks && install -d -o evalworks -m 700 /data
COPY --from=build /opt/evalworks /opt/evalworks
ENV PATH=/opt/evalworks/bin:$PATH EVALWORKS_HOME=/data PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
EXPOSE 8000
CMD ["evalworks", "serve", "--host", "0.0.0.0", "--port", "8000"]
